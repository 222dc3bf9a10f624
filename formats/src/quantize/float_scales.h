// Quantize and Dequantize for the recipes with float scales.
#pragma once

#include "fpemu/formats/recipe.h"

namespace fpemu {

// `x` is contiguous. The caller keeps a FloatEnvironment.
Quantized QuantizeUnderFloatScales(const Tensor& x, const Recipe& recipe,
                                   const QuantizeOptions& options);

void DequantizeUnderFloatScales(const Quantized& quantized, DType dtype, uint8_t* values);

}  // namespace fpemu
