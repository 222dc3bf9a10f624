// The formats that an operand of a matrix product can have: elements, and perhaps block scales.
#pragma once

#include <array>
#include <string_view>

#include "fpemu/formats/float_format.h"

namespace fpemu {

// `block` consecutive elements of a row share one scale byte. FP4 is stored two elements to a byte,
// the even one in the low nibble; FP6 takes the low bits of a byte each.
struct BlockFormat {
  std::string_view name;
  FloatFormat element;
  FloatFormat scale = {};
  int block = 0;  // 0: no scales

  constexpr bool scaled() const { return block != 0; }
  // An item is the unit of storage that layouts move: one element, or one byte of FP4.
  constexpr int elements_per_item() const { return CodeBits(element) == 4 ? 2 : 1; }
  constexpr int item_bytes() const { return (CodeBits(element) + 7) / 8; }
  constexpr bool operator==(const BlockFormat& other) const {
    return element == other.element && scale == other.scale && block == other.block;
  }
};

constexpr BlockFormat Unscaled(const FloatFormat& element) { return {element.name, element}; }

inline constexpr BlockFormat kNvfp4{"nvfp4", kE2M1, kUE4M3, 16};
inline constexpr BlockFormat kMxfp4{"mxfp4", kE2M1, kE8M0, 32};
inline constexpr BlockFormat kMxfp4Block16{"mxfp4_block16", kE2M1, kE8M0, 16};
inline constexpr BlockFormat kMxfp6E2M3{"mxfp6_e2m3", kE2M3, kE8M0, 32};
inline constexpr BlockFormat kMxfp6E3M2{"mxfp6_e3m2", kE3M2, kE8M0, 32};
inline constexpr BlockFormat kMxfp8E4M3{"mxfp8_e4m3", kE4M3, kE8M0, 32};
inline constexpr BlockFormat kMxfp8E5M2{"mxfp8_e5m2", kE5M2, kE8M0, 32};

inline constexpr std::array kBlockFormats = {
    kNvfp4,          kMxfp4,          kMxfp4Block16,   kMxfp6E2M3,          kMxfp6E3M2,
    kMxfp8E4M3,      kMxfp8E5M2,      Unscaled(kF32),  Unscaled(kTf32),     Unscaled(kF16),
    Unscaled(kBf16), Unscaled(kE4M3), Unscaled(kE5M2), Unscaled(kE4M3Fnuz), Unscaled(kE5M2Fnuz)};

}  // namespace fpemu
