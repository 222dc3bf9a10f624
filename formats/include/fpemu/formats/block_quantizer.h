// The scalar definition of every recipe, one block at a time. The SIMD code must give its bits.
#pragma once

#include <cstdint>
#include <span>

#include "fpemu/formats/recipe.h"

namespace fpemu {

inline constexpr int kLargestBlock = 32;

struct BlockScale {
  uint8_t byte = 0;
  float factor = 0;  // NaN where the byte is NaN, which makes every code 0
};

// The caller keeps a FloatEnvironment.
class BlockQuantizer {
 public:
  // `global`, in the recipe's own form, replaces the scale that `amax` would give.
  BlockQuantizer(const Recipe& recipe, const FloatFormat& input, float amax,
                 std::optional<float> global = {});

  const Recipe& recipe() const { return *recipe_; }
  const FloatFormat& input() const { return *terms_.input; }
  std::optional<GlobalScale> global() const;

  // The unrounded scale t of a block whose largest magnitude is `a`, and what t is rounded to.
  float Target(float a) const;
  BlockScale RoundScale(float t) const;
  BlockScale Scale(float a) const;
  // Four over six: its second candidate, and the error by which it chooses.
  BlockScale ScaleForFour(float a) const { return RoundScale(Target(a) * 1.5F); }
  float Error(std::span<const float> x, uint8_t scale, const uint8_t* codes) const;

  float Scaled(float x, const BlockScale& scale) const {
    return recipe_->nv.divides ? x / scale.factor : x * scale.factor;
  }
  uint8_t Code(float y) const;

  // Writes one code to a byte, and returns the scale byte.
  uint8_t Quantize(std::span<const float> x, float a, uint8_t* codes) const;

  // How much of a block the recipe's library defines. The rest comes from NaN payloads or undefined
  // casts there, so that other bytes than fpemu's are no error.
  enum class Defined : uint8_t { kNothing, kScale, kAll };
  Defined DefinedPart(std::span<const float> x) const;

 private:
  const Recipe* recipe_;
  Terms terms_;
};

// NaN if there is one.
float LargestMagnitude(std::span<const float> x);

// The values of `count` items of F32, BF16 or F16.
void WidenToFloat(DType dtype, const uint8_t* items, int64_t count, float* values);

}  // namespace fpemu
