// Resolve in two halves. The first half works from dtypes, shapes and settings alone, so it can
// check a case whose tensors lie on a GPU or are not filled yet. The second half finds the data.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "fpemu/emu/problem.h"

namespace fpemu {

struct Formats {
  BlockFormat a;  // with an a_recipe, the format that the recipe makes
  BlockFormat b;
};

struct Sizes {
  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t b_rows = 0;    // n, with any padding
  bool batched = false;  // some tensor has a batch dimension, if only of 1
};

struct Outline {
  Case input;  // raw codes have been given the dtype of their format
  Formats formats;
  Sizes sizes;
  FloatFormat out_format = kF32;
  // Tensors whose values must go into another float format, such as an f16 `out` saved as F32.
  std::map<std::string, FloatFormat> conversions;
};

// Reads no data. ApplyLike must have replaced the setting `like`, since a preset may compute alpha.
Outline OutlineOf(const Case& input);

// Reads data only to convert a tensor, to copy one that no strides describe, or to quantize A. If
// such a tensor is `on_device`, this throws NeedsHost.
Problem Resolve(const Outline& outline);
// For a production kernel, which applies the case's a_recipe itself: A stays in bf16. Fails on a
// problem that needs the host.
Problem ResolveUnquantized(const Outline& outline);

}  // namespace fpemu
