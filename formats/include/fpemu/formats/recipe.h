// Quantizer recipes: how each library turns floats into codes and scales.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "fpemu/formats/block_format.h"
#include "fpemu/formats/tensor.h"

namespace fpemu {

struct Recipe {
  std::string_view name;
  std::string_view summary;
  BlockFormat format;
};

std::span<const Recipe> Recipes();
const Recipe& FindRecipe(std::string_view name);

// NVFP4's second level of scaling, in the form in which the recipe's library keeps it.
struct GlobalScale {
  float stored = 1;

  // What the values of codes and block scales are multiplied by.
  float Multiplier() const;
};

struct Quantized {
  BlockFormat format;
  Tensor codes;   // [..., K / 2] U8 for FP4, else [..., K]
  Tensor scales;  // [..., K / block], row-major
  std::optional<GlobalScale> global;
};

struct QuantizeOptions {
  std::optional<float> amax;  // stands in for the largest magnitude of the tensor
};

// `x` is F32, BF16 or F16. Blocks run along its last dimension.
Quantized Quantize(const Tensor& x, const Recipe& recipe, const QuantizeOptions& options = {});

}  // namespace fpemu
