// A layer's result as it is stored: as the emulation gives it, or as a kernel wrote it.
#pragma once

#include "fpemu/formats/layout.h"
#include "fpemu/ops/layer.h"

namespace fpemu::ops {

// The outputs of a piece, in row-major order.
struct Coded {
  int64_t size() const { return std::ssize(codes); }
  int64_t ScaleIndex(int64_t i) const {
    return i / columns * CeilDiv(columns, block) + i % columns / block;
  }
  // What the code of output i is multiplied by.
  double ScaleAt(int64_t i) const;
  double At(int64_t i) const { return Decode(element, codes[i]) * ScaleAt(i); }
  // In the bits of its code and its scale. Any NaN matches any NaN.
  bool SameAt(const Coded& other, int64_t i) const;

  FloatFormat element = kF32;
  int64_t columns = 0;
  std::vector<uint32_t> codes;
  // For a quantized result. Each row has its own scales, also where rows share them.
  FloatFormat scale = kF32;
  int64_t block = kWhole;
  std::vector<uint32_t> scales;
  std::vector<float> global_scales;  // a divisor for each row, or none
};

// The recipe that `settings` name for the layer's result; null if the result has no scales.
const Recipe* ResultRecipe(const Layer& layer, const Settings& settings);

// The values of some rows under that recipe.
Quantized QuantizeResult(const Context& context, const Lines& values);

// The values after their last cast, or their quantizer.
Coded Encoded(const Context& context, const Lines& values);

// Scales in a layout as a linear tensor of `shape`; none if they cannot be that. e8m0 scales may
// stand for float ones, and four of them may be packed in an int32.
std::optional<Tensor> LinearScales(const Tensor& stored, const Recipe& recipe, const Layout& layout,
                                   const Shape& shape);

// What a kernel wrote, if it used the recipe and the layout that `settings` name.
class Written {
 public:
  // None if the tensors' dtypes and sizes rule those out.
  static std::optional<Written> Read(const Layer& layer, const Settings& settings);

  Coded Of(const Piece& piece) const;

  // NaN scales in the padding along K, which a GEMM would read.
  int64_t NanPadding() const;

 private:
  Written(const Layer& layer, const Settings& settings);

  const Layer* layer_;
  const Recipe* recipe_;
  const Layout* layout_;
  Tensor scales_;
};

}  // namespace fpemu::ops
