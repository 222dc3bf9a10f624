// One recipe held against a quantizer's bytes, block by block.
#pragma once

#include <array>
#include <cstring>

#include "fpemu/formats/block_quantizer.h"
#include "fpemu/verify/quantizer_check.h"
#include "quantizer/layout_guess.h"
#include "quantizer/stochastic.h"

namespace fpemu::quantizer {

enum class BlockState : uint8_t { kEqual, kOpen, kDiffers };

// The global scale that came with the case.
struct GivenScale {
  GlobalForm form = GlobalForm::kNone;
  std::vector<float> values;  // one, or one for each index of the first dimension of x

  bool Suits(const Recipe& recipe) const {
    if (values.size() > 1)
      return recipe.nv.form == form && !recipe.nv.hadamard && recipe.nv.tile_rows == 1;
    if (form == GlobalForm::kNone || form == GlobalForm::kAmax) return true;
    return recipe.nv.form == form || (recipe.nv.form == GlobalForm::kNone && values[0] == 1);
  }

  Quantized QuantizeBy(const Recipe& recipe, const Tensor& x) const {
    QuantizeOptions options;
    if (const auto count = std::ssize(values); count > 1) {
      options.globals = values;
      return Quantize(
          Reinterpret(x, x.dtype, {count, x.items() / count / x.shape.back(), x.shape.back()}),
          recipe, options);
    }
    if (form != GlobalForm::kNone)
      (form == GlobalForm::kAmax ? options.amax : options.global) = values[0];
    return Quantize(x, recipe, options);
  }
};

// One recipe's bytes, beside the kernel's in the layouts that suit it best.
class RecipeAttempt {
 public:
  // Of each row of `x`, the first `length` elements count. The others are zeros that pad it.
  RecipeAttempt(const Recipe& recipe, const Tensor& x, int64_t length, const GivenScale& given)
      : recipe_(recipe), x_(recipe.nv.hadamard ? HadamardTransform(x) : x), length_(length) {
    Recipe plain = recipe;
    plain.nv.hadamard = false;
    expected_ = given.QuantizeBy(plain, x_);
    for (const float global : expected_.global.value_or(GlobalScale()).AllStored())
      quantizers_.emplace_back(recipe, *Info(x.dtype).format, 0, global);
  }

  void ReadKernel(LayoutGuess& data, LayoutGuess& scales) {
    data_reading = data.Closest(expected_.codes);
    scale_reading = scales.Closest(expected_.scales);
    codes_ = data.Bytes(data_reading).data;
    scales_ = scales.Bytes(scale_reading).data;
  }

  int64_t blocks() const { return expected_.scales.items(); }

  bool IsEqual(int64_t block) const {
    const int bytes = format().block / format().elements_per_item();
    return scales_[block] == expected_.scales.data[block] &&
           std::memcmp(codes_ + block * bytes, expected_.codes.data + block * bytes, bytes) == 0;
  }

  BlockState StateOf(int64_t block) const {
    if (IsEqual(block) || IsSoundPadding(block)) return BlockState::kEqual;
    std::array<float, kLargestBlock> buffer{};
    const std::span<const float> x = Source(block, buffer);
    using Defined = BlockQuantizer::Defined;
    // Where rows share a scale, a NaN in another row shows only in that scale.
    const bool nan_scale = expected_.scales.data[block] == NanCode(kUE4M3) && format() == kNvfp4;
    const Defined defined = nan_scale ? Defined::kNothing : QuantizerOf(block).DefinedPart(x);
    if (defined == Defined::kNothing ||
        (defined == Defined::kScale && scales_[block] == expected_.scales.data[block])) {
      return BlockState::kOpen;
    }
    return BlockState::kDiffers;
  }

  bool HasRightScale(int64_t block) const {
    return scales_[block] == expected_.scales.data[block] || StateOf(block) == BlockState::kOpen;
  }

  void AddTo(StochasticTest& test) const {
    std::array<float, kLargestBlock> buffer{};
    for (int64_t block = 0; block < blocks(); ++block) {
      const std::span<const float> x = Source(block, buffer);
      const BlockQuantizer& quantizer = QuantizerOf(block);
      // Where rows share a scale, it does not follow from this block's elements.
      const BlockScale scale =
          recipe_.nv.tile_rows > 1
              ? quantizer.RoundScale(static_cast<float>(Decode(kUE4M3, scales_[block])))
              : quantizer.Scale(LargestMagnitude(x));
      for (int i = 0; i < format().block; ++i)
        test.Add(quantizer.Scaled(x[i], scale), CodeIn(codes_, block, i));
    }
  }

  // Whether a block of FP4 has the expected values, whatever the signs of its zeros.
  bool HasSameValues(int64_t block, bool nibbles_swapped) const {
    if (format().element != kE2M1 || scales_[block] != expected_.scales.data[block]) return false;
    for (int i = 0; i < format().block; ++i) {
      const int got = CodeIn(codes_, block, nibbles_swapped ? i ^ 1 : i);
      const int expected = CodeIn(expected_.codes.data, block, i);
      if (got != expected && ((got | expected) & 7) != 0) return false;
    }
    return true;
  }

  UnexplainedBlock Example(int64_t block) const {
    const int64_t in_row = expected_.scales.shape.back();
    std::array<float, kLargestBlock> buffer{};
    const std::span<const float> x = Source(block, buffer);
    UnexplainedBlock example{block / in_row,
                             block % in_row,
                             {x.begin(), x.end()},
                             scales_[block],
                             expected_.scales.data[block]};
    for (int i = 0; i < format().block; ++i) {
      example.codes.push_back(CodeIn(codes_, block, i));
      example.expected_codes.push_back(CodeIn(expected_.codes.data, block, i));
    }
    return example;
  }

  size_t data_reading = 0;
  size_t scale_reading = 0;

 private:
  const BlockFormat& format() const { return recipe_.format; }

  std::span<const float> Source(int64_t block, std::array<float, kLargestBlock>& buffer) const {
    WidenToFloat(x_.dtype, x_.data + block * format().block * x_.item_bytes(), format().block,
                 buffer.data());
    return std::span(buffer).first(format().block);
  }

  int CodeIn(const uint8_t* codes, int64_t block, int i) const {
    const int64_t index = block * format().block + i;
    return format().elements_per_item() == 1 ? codes[index]
                                             : codes[index / 2] >> index % 2 * 4 & 15;
  }

  const BlockQuantizer& QuantizerOf(int64_t block) const {
    return quantizers_[block / (blocks() / std::ssize(quantizers_))];
  }

  // A GEMM may read the padding, so it must be zeros under any scale but a NaN.
  bool IsSoundPadding(int64_t block) const {
    if (recipe_.nv.hadamard || block % expected_.scales.shape.back() * format().block < length_)
      return false;
    for (int i = 0; i < format().block; ++i) {
      if (Decode(format().element, CodeIn(codes_, block, i)) != 0) return false;
    }
    return Unpack(format().scale, scales_[block]).kind != Kind::kNan;
  }

  const Recipe& recipe_;
  Tensor x_;
  int64_t length_;
  Quantized expected_;
  std::vector<BlockQuantizer> quantizers_;  // one for each global scale
  const uint8_t* codes_ = nullptr;
  const uint8_t* scales_ = nullptr;
};

}  // namespace fpemu::quantizer
