// Splitting K moves a sum by little. So a unit is worth its hundreds of splits only if the kernel's
// outputs lie that near to what the unit gives with none.
#pragma once

#include <vector>

#include "judge/candidates.h"
#include "judge/comparison.h"

namespace fpemu::judge {

std::vector<Candidate> WithinReach(const Comparison& comparison, std::vector<Candidate> units);

}  // namespace fpemu::judge
