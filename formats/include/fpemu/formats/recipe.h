// Quantizer recipes: how each library turns floats into codes and scales.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "fpemu/formats/block_format.h"
#include "fpemu/formats/recipe_rules.h"
#include "fpemu/formats/tensor.h"

namespace fpemu {

struct Recipe {
  std::string_view name;
  std::string_view summary;
  BlockFormat format;
  ElementRules element;
  MxRules mx;  // where scales are e8m0
  NvRules nv;  // where they are e4m3
  FloatScaleRules floats = {};
  // For a GPU form, the recipe that it varies: a library's kernel may multiply where its reference
  // divides, or use approximate instructions.
  std::string_view of = {};

  bool has_float_scales() const { return floats.rows != 0; }
  // Whether a case that names this recipe admits `other`.
  bool Admits(const Recipe& other) const;
};

// The NVFP4 and MX recipes as their libraries define them, which checkpoints can hold.
std::span<const Recipe> Recipes();
const Recipe& FindRecipe(std::string_view name);

// Those, then their GPU forms, then the recipes with float scales.
std::span<const Recipe* const> AllRecipes();
const Recipe& FindAnyRecipe(std::string_view name);

// NVFP4's second level of scaling, in the form in which the recipe's library keeps it. A number and
// its reciprocal do not convert exactly, so the form is part of the value.
struct GlobalScale {
  float stored = 1;
  GlobalForm form = GlobalForm::kMultiplier;
  float range = kNvfp4Range;  // for kAmax
  // If not empty, these replace `stored`: one for each matrix of a stack of experts.
  std::vector<float> per_matrix;

  // What the values of codes and block scales are multiplied by.
  float Multiplier() const;
  std::vector<float> AllStored() const {
    return per_matrix.empty() ? std::vector{stored} : per_matrix;
  }
};

constexpr const char* FormName(GlobalForm form) {
  return form == GlobalForm::kAmax      ? "amax"
         : form == GlobalForm::kDivisor ? "divisor"
                                        : "multiplier";
}

// What follows a tensor's name in the name of its global scale.
constexpr const char* GlobalSuffix(GlobalForm form) {
  return form == GlobalForm::kAmax      ? "_amax"
         : form == GlobalForm::kDivisor ? "_global_scale"
                                        : "_scale_2";
}

// Where a library's dequantizer departs from the formats.
enum class Decoder : uint8_t {
  kStandard,
  kModelOpt,  // code 8 is +0
  kGgml,      // code 8 is +0, no scale is NaN, and the global scale is applied last
};

struct Quantized {
  BlockFormat format;
  Tensor codes;   // [..., K / 2] U8 for FP4, else [..., K]
  Tensor scales;  // [..., K / block], row-major
  std::optional<GlobalScale> global;
  int64_t nonfinite_blocks = 0;  // how many blocks of the source held a NaN or an infinity
  Decoder decoder = Decoder::kStandard;
  // Under float scales, the format is a plain one, and each scale serves a tile of this size.
  int64_t tile_rows = 0;
  int64_t tile_columns = 0;

  // [..., K]
  Shape shape() const;
};

// How the parts of a tensor of `shape` are stored.
DType CodesDType(const BlockFormat& format);
Shape CodesShape(const BlockFormat& format, Shape shape);
Shape ScalesShape(const BlockFormat& format, Shape shape);
// Ragged tiles count as whole ones. A single scale for everything has the shape [1].
Shape ScalesShape(const Recipe& recipe, Shape shape);

struct QuantizeOptions {
  std::optional<float> amax;    // stands in for the largest magnitude of the tensor
  std::optional<float> global;  // stands in for the global scale, in the recipe's own form
  std::vector<float> globals;   // or one such for each index of the first dimension
};

// `x` is F32, BF16 or F16. Blocks run along its last dimension, except under a recipe with
// `nv.hadamard`, which quantizes HadamardTransform(x).
Quantized Quantize(const Tensor& x, const Recipe& recipe, const QuantizeOptions& options = {});

// The codes as a product takes them, in the dtype of `quantized.format`: integers become BF16.
Tensor CodesAsOperand(const Quantized& quantized);

// The largest magnitude among the finite elements.
float FiniteAmax(const Tensor& x);

// TransformerEngine's column-wise copy: the transpose, with each 16 elements of a row multiplied by
// a Hadamard matrix with fixed signs.
Tensor HadamardTransform(const Tensor& x);

// The values, computed in f32 in the order of the global scale's library and then rounded to
// `dtype`: F32, BF16 or F16.
Tensor Dequantize(const Quantized& quantized, DType dtype = DType::kF32);
// The same into memory of the caller's, which has room for the result.
void Dequantize(const Quantized& quantized, DType dtype, uint8_t* values);

}  // namespace fpemu
