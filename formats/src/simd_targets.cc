#include "fpemu/formats/simd_targets.h"

#include <hwy/targets.h>

#include "fpemu/formats/names.h"

namespace fpemu {
namespace {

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

std::string SimdTargetInUse() {
  return TargetsIn((hwy::SupportedTargets() & HWY_TARGETS) | HWY_STATIC_TARGET).front().name;
}

void LimitSimdTarget(std::string_view name) {
  hwy::DisableTargets(FindByName(TargetsIn(HWY_TARGETS), "SIMD target", name).bit - 1);
}

}  // namespace fpemu
