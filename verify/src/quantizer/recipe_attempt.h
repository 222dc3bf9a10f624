// One recipe held against a quantizer's bytes, block by block.
#pragma once

#include <array>
#include <cstring>

#include "fpemu/formats/block_quantizer.h"
#include "fpemu/verify/quantizer_check.h"
#include "quantizer/layout_guess.h"

namespace fpemu::quantizer {

// Each of an approximate kernel's reciprocals is off by up to one unit in the last place, and
// at most two of them and two roundings lie between it and the exact y or t.
inline constexpr float kNearTie = 4 * 0x1p-23F;

enum class BlockState : uint8_t { kEqual, kOpen, kNearTie, kDiffers };

// The global scale that came with the case.
struct GivenScale {
  GlobalForm form = GlobalForm::kNone;
  float value = 0;

  bool Suits(const Recipe& recipe) const {
    if (form == GlobalForm::kNone || form == GlobalForm::kAmax) return true;
    return recipe.nv.form == form || (recipe.nv.form == GlobalForm::kNone && value == 1);
  }
};

// One recipe's bytes, beside the kernel's in the layouts that suit it best.
class RecipeAttempt {
 public:
  RecipeAttempt(const GpuVariant& candidate, const Tensor& x, const GivenScale& given)
      : candidate_(candidate), x_(candidate.recipe.nv.hadamard ? HadamardTransform(x) : x) {
    Recipe recipe = candidate.recipe;
    recipe.nv.hadamard = false;
    QuantizeOptions options;
    if (given.form != GlobalForm::kNone)
      (given.form == GlobalForm::kAmax ? options.amax : options.global) = given.value;
    expected_ = Quantize(x_, recipe, options);
    quantizer_.emplace(candidate.recipe, *Info(x.dtype).format, 0,
                       expected_.global.value_or(GlobalScale()).stored);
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
    if (IsEqual(block)) return BlockState::kEqual;
    std::array<float, kLargestBlock> buffer{};
    const std::span<const float> x = Source(block, buffer);
    using Defined = BlockQuantizer::Defined;
    // Where rows share a scale, a NaN in another row shows only in that scale.
    const bool nan_scale = expected_.scales.data[block] == NanCode(kUE4M3) && format() == kNvfp4;
    const Defined defined = nan_scale ? Defined::kNothing : quantizer_->DefinedPart(x);
    if (defined == Defined::kNothing ||
        (defined == Defined::kScale && scales_[block] == expected_.scales.data[block])) {
      return BlockState::kOpen;
    }
    return candidate_.approximate && IsNearTie(block, x) ? BlockState::kNearTie
                                                         : BlockState::kDiffers;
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
  const BlockFormat& format() const { return candidate_.recipe.format; }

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

  bool IsNearTie(int64_t block, std::span<const float> x) const {
    const float t = quantizer_->Target(LargestMagnitude(x));
    // A power of two needs no reciprocal, so only its choice is in doubt.
    const float slack = format().scale == kE8M0 ? 0 : kNearTie;
    for (const float moved : {t * (1 - kNearTie), t * (1 + kNearTie)}) {
      const BlockScale scale = quantizer_->RoundScale(moved);
      bool fits = scale.byte == scales_[block];
      for (int i = 0; fits && i < format().block; ++i) {
        const float y = quantizer_->Scaled(x[i], scale);
        const int code = CodeIn(codes_, block, i);
        fits =
            code == quantizer_->Code(y * (1 - slack)) || code == quantizer_->Code(y * (1 + slack));
      }
      if (fits) return true;
    }
    return false;
  }

  const GpuVariant& candidate_;
  Tensor x_;
  Quantized expected_;
  std::optional<BlockQuantizer> quantizer_;
  const uint8_t* codes_ = nullptr;
  const uint8_t* scales_ = nullptr;
};

}  // namespace fpemu::quantizer
