#pragma once

#include <vector>

#include "fpemu/emu/engine.h"

namespace fpemu {

// PromotedSum (reference.h) for each output of a bare product with row-major operands. `engine`
// computes the unit's partial sums, under an arithmetic that has no host steps.
std::vector<float> PromotedSums(const Problem& product, Arithmetic arithmetic,
                                const Promotion& promotion, Engine& engine);

}  // namespace fpemu
