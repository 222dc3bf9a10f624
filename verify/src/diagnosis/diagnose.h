// Naming the fault behind an output.
#pragma once

#include <optional>
#include <vector>

#include "diagnosis/stored.h"
#include "judge/comparison.h"
#include "judge/rounding/bound.h"

namespace fpemu::diagnosis {

struct Diagnosis {
  std::vector<Cause> causes;
  std::vector<Finding> findings;
  // Set if lost precision explains all that is wrong, confirmed or not: the settings that declare
  // the loss.
  std::optional<Settings> loss;
};

// `comparison` must have the bad outputs marked kOutOfBound. `widest_rate` is the error rate
// (judge::Bound) of the least accurate arithmetic that a correct kernel may use.
Diagnosis Diagnose(const Case& input, const Siblings& siblings, judge::Comparison& comparison,
                   double widest_rate, Engine& engine, const Progress& progress);

}  // namespace fpemu::diagnosis
