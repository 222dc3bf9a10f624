// What a unit does with one pair of formats, as plain data. This header, step.h, path.h, dot.h
// and epilogue.h are the specification that every engine shares; CUDA device code includes them.
#pragma once

#include <cstdint>

#include "fpemu/formats/block_format.h"

namespace fpemu {

// docs/units.md defines the algorithms that are named by letters.
enum class Algorithm : uint8_t { kExact, kFp32, kT, kG, kH, kR, kR8, kW, kX4, kX8 };

// How an element and its scale become the factor that the unit multiplies.
struct Reading {
  enum class Mode : uint8_t {
    kDirect,   // significands multiply and exponents add
    kGrouped,  // algorithm G: the element is a plain integer, and only the scale has an exponent
    kWidened,  // the product is rounded to `widened`, and read as a number of that format
  };

  BlockFormat format;
  Mode mode = Mode::kDirect;
  FloatFormat widened = {};

  // A factor is worth significand * 2^(exponent - fraction_bits()).
  constexpr int fraction_bits() const {
    return mode == Mode::kWidened ? widened.mantissa_bits
                                  : format.element.mantissa_bits + format.scale.mantissa_bits;
  }
  constexpr bool operator==(const Reading&) const = default;
};

// `scale_code` is ignored where the format has no scales.
constexpr Unpacked ReadFactor(const Reading& reading, uint32_t code, uint32_t scale_code) {
  const BlockFormat& format = reading.format;
  Unpacked factor = Unpack(format.element, code);
  if (reading.mode == Reading::Mode::kGrouped) {
    factor.significand *= 1 << factor.exponent;
    factor.exponent = 0;
  }
  if (format.scaled()) {
    const Unpacked scale = Unpack(format.scale, scale_code);
    if (scale.kind == Kind::kNan) return scale;
    factor.significand *= scale.significand;
    factor.exponent = static_cast<int16_t>(factor.exponent + scale.exponent);
  }
  if (reading.mode != Reading::Mode::kWidened || factor.kind != Kind::kFinite) return factor;
  const int exponent = factor.exponent - format.element.mantissa_bits - format.scale.mantissa_bits;
  const int32_t magnitude = factor.negative ? -factor.significand : factor.significand;
  return Unpack(reading.widened, Round(reading.widened, factor.negative, magnitude, exponent));
}

// Products that algorithm G adds exactly before it aligns them.
inline constexpr int kGroupSize = 16;
// The steps of the FP4 instructions: the one that every Blackwell card has, and the B300's longer
// one. The units that model no hardware also go through K in usual steps.
inline constexpr int kUsualStep = 64;
inline constexpr int kLongStep = 96;

struct Datapath {
  Algorithm algorithm = Algorithm::kExact;
  int step = kUsualStep;  // L: products in one step
  int grid_bits = 0;      // F: fraction bits that a term keeps below the leading exponent
  int min_exponent = 0;   // E_min: the lowest leading exponent
  int result_bits = 23;   // P: fraction bits of a step's result
  FloatFormat accumulator = kF32;
  Reading a;
  Reading b;

  // Of the product of two factors.
  constexpr int fraction_bits() const { return a.fraction_bits() + b.fraction_bits(); }
  constexpr bool operator==(const Datapath&) const = default;
};

}  // namespace fpemu
