#include "fpemu/formats/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "simd/simd_targets.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "fpemu/formats/names.h"

namespace fpemu::HWY_NAMESPACE {
namespace {

int64_t DispatchedTarget() { return HWY_TARGET; }

}  // namespace
}  // namespace fpemu::HWY_NAMESPACE

#if HWY_ONCE
namespace fpemu {
namespace {

HWY_EXPORT(DispatchedTarget);

struct Target {
  std::string name;
  int64_t bit;  // lower is better
};

std::vector<Target> TargetsIn(int64_t bits) {
  std::vector<Target> targets;
  for (; bits != 0; bits &= bits - 1)
    targets.push_back({CanonicalName(hwy::TargetName(bits & -bits)), bits & -bits});
  return targets;
}

}  // namespace

std::vector<std::string> SimdTargets() { return NamesOf(TargetsIn(HWY_TARGETS)); }

// Not from hwy::SupportedTargets, which in 1.0.3 undoes LimitSimdTarget without saying so.
std::string SimdTargetInUse() {
  return TargetsIn(HWY_DYNAMIC_DISPATCH(DispatchedTarget)()).front().name;
}

void LimitSimdTarget(std::string_view name) {
  hwy::DisableTargets(FindByName(TargetsIn(HWY_TARGETS), "SIMD target", name).bit - 1);
}

}  // namespace fpemu
#endif
