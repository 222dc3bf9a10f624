// Naming the fault behind an output.
#pragma once

#include <optional>
#include <vector>

#include "judge/bound.h"
#include "judge/comparison.h"

namespace fpemu {

struct Diagnosis {
  std::vector<Cause> causes;
  std::vector<Finding> findings;
  // Set if lost precision is all that is wrong: the settings that declare the loss.
  std::optional<Settings> loss;
};

// The comparison has been held to the bound. With no output outside it, or without `thorough`, this
// looks only for lost precision.
Diagnosis Diagnose(const Case& input, Comparison& comparison, const Bound& bound,
                   int64_t out_of_bound, bool thorough, Engine& engine, const Progress& progress);

}  // namespace fpemu
