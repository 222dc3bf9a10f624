// A case with an a_recipe holds A in floats, and the kernel makes A's codes and scales.
#pragma once

#include "fpemu/emu/problem.h"

namespace fpemu::cases {

// A view of A with the batch first and K last. Fails unless the recipe can quantize that view.
Tensor RowsToQuantize(const Case& input);

// Puts codes and scales, each with the batch first, in the place of A.
void ReplaceA(Case& input, const Tensor& codes, const Tensor& scales);

// RowsToQuantize, then the quantizer, then ReplaceA.
void QuantizeA(Case& input);

}  // namespace fpemu::cases
