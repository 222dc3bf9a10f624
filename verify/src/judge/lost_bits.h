// Two losses of precision that change what the right bits are, and so are found by verifying anew.
// The others are faults: see diagnosis/precision_faults.cc.
#pragma once

#include <optional>

#include "judge/comparison.h"

namespace fpemu {

// Each completes the report and returns true if it finds its loss.

// The output is right in 16 bits, and was widened to be saved.
bool FindWidenedOutput(const Case& input, Engine& engine, Report& report);
// A matrix unit's own f16 accumulator, which only its exact bits reveal.
bool FindHalfAccumulator(const Case& input, Comparison& comparison, Report& report);

}  // namespace fpemu
