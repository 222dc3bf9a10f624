// What the parts of ResolveLayer share.
#pragma once

#include "fpemu/ops/layer.h"

namespace fpemu::ops {

// The tensor as a row-major matrix with all its leading dimensions joined.
Tensor AsMatrix(const Tensor& tensor);

// That of a tensor of F32, BF16 or F16. Fails on any other.
Tensor FloatMatrix(const Case& input, const std::string& name);

// The positive numbers of a tensor that has one, or `count`. `each` is "row", say.
std::vector<float> PositiveNumbers(const Case& input, const std::string& name, int64_t count,
                                   std::string_view each);

// Fills in `x`, the sizes and the experts.
void ResolveExperts(const Case& input, Layer& layer);

}  // namespace fpemu::ops
