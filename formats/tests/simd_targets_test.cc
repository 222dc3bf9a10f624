#include "fpemu/formats/simd_targets.h"

#include <hwy/targets.h>

#include "testing.h"

namespace fpemu {
namespace {

TEST_CASE("asking for the SIMD target in use leaves a limit in force") {
  const std::string best = SimdTargetInUse();
  const std::string plainest = SimdTargets().back();
  if (best == plainest) return testing::Skip("there is only one target");
  hwy::ChosenTarget& chosen = hwy::GetChosenTarget();
  const size_t unlimited = chosen.GetIndex();
  LimitSimdTarget(plainest);
  CHECK(SimdTargetInUse() == plainest);
  CHECK(chosen.IsInitialized());
  CHECK(chosen.GetIndex() != unlimited);
  LimitSimdTarget(SimdTargets().front());
  CHECK(SimdTargetInUse() == best);
}

}  // namespace
}  // namespace fpemu
