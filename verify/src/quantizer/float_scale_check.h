#pragma once

#include "fpemu/verify/quantizer_check.h"

namespace fpemu::quantizer {

// For FP8 or 8-bit integers under float scales. `x` is contiguous. None if no such recipe fits the
// dtypes and shapes.
std::optional<QuantizerReport> CheckFloatScales(const Case& input, const Tensor& x,
                                                const Progress& progress);

}  // namespace fpemu::quantizer
