// Scales that are floats: one for a tensor, for each row, or for each block along K. e8m0 scales
// for blocks of 128 count among them, since kernels apply those in the same ways.
#pragma once

#include "fpemu/emu/outline.h"

namespace fpemu::cases {

// Whether the tensor "sf" + `operand` holds such scales.
bool HasFloatScales(const Case& input, const std::string& operand);

// The case without those tensors and their layouts, which leaves a product of plain formats.
Case WithoutFloatScales(Case input);

// Reads no data. Fails, with the shapes that would fit, unless each has a tiling.
void CheckFloatScales(const Case& input, const Sizes& sizes);

// Scales that change along K go to the operands. Others become part of alpha.
void AddFloatScales(const Case& input, const Sizes& sizes, Problem& problem);

}  // namespace fpemu::cases
