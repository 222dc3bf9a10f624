// The columns of the recipe tables. All arithmetic is f32, with one rounding for each operation.
#pragma once

#include <cstdint>
#include <string_view>

#include "fpemu/formats/float_format.h"

namespace fpemu {

// The largest element times the largest block scale.
inline constexpr float kNvfp4Range = 6 * 448;

// What a formula may depend on.
struct Terms {
  const FloatFormat* input = &kF32;  // of the tensor
  float amax = 0;                    // its largest magnitude
  float g = 1;                       // its global scale
  float a = 0;                       // the block's largest magnitude
  float t = 0;                       // the block's scale before rounding
  float s = 0;                       // and after
};

// An expression, as text for the manual and as code.
struct Formula {
  std::string_view text;
  float (*evaluate)(const Terms&) = nullptr;
};

// When the code of a scaled element y gets its sign bit. The rules differ only on zeros.
enum class SignRule : uint8_t {
  kKeep,             // y has its sign bit
  kNegative,         // y < 0
  kNegativeInInput,  // y < 0 after rounding to the tensor's dtype
  kNotPositive,      // y <= 0
  kNoNegativeZero,   // y < 0 and the magnitude is not rounded to 0
};

struct ElementRules {
  Rounding tie = Rounding::kNearestEven;
  SignRule sign = SignRule::kKeep;
  // Rounds as floor(v + 0.5) in f32, which takes the last number below 0.25 up to 0.5.
  bool adds_half = false;
};

// How t becomes a power of two.
enum class ExponentRule : uint8_t {
  kFloor,
  kFrom175,  // up from 1.75 times a power of two
  kFrom150,
  kCeil,
  kLogFloor,  // of log2(t) rounded to f32
  kLogCeil,
};

struct MxRules {
  Formula t;
  ExponentRule exponent = ExponentRule::kFloor;
  int subtract = 0;
  uint8_t top = 255;  // the scale byte where a finite t rounds to 2^128
  enum class Tiny : uint8_t {
    kPlain,
    kLowest,  // t <= 2^-127 gives the byte 0
    kZeroed,  // a block with the byte 0 is multiplied by 0
  } tiny = Tiny::kPlain;
};

enum class GlobalForm : uint8_t {
  kNone,
  kMultiplier,  // value = q * (s * stored)
  kDivisor,     // value = q * (s / stored)
  kAmax,        // value = q * s * stored / range
};

// "Four over six" also tries a scale 1.5 times as large, and keeps it if this error is smaller.
enum class FourOverSix : uint8_t { kNo, kAbsolute, kSquared, kSquaredInPairs };

struct NvRules {
  GlobalForm form = GlobalForm::kNone;
  Formula g;
  Formula t;
  Formula factor;        // y = x * factor
  bool divides = false;  // y = x / factor
  float lowest = 0;      // of t
  float if_zero = 0;     // replaces an s of 0
  bool ggml_rounding = false;
  int tile_rows = 1;  // how many rows share their `a`
  bool hadamard = false;
  FourOverSix four_over_six = FourOverSix::kNo;
  float range = kNvfp4Range;
};

// As the size of a tile: all that there is.
inline constexpr int64_t kWhole = int64_t{1} << 40;

// For FP8 and 8-bit integers, whose scales are floats that each serve a tile of elements.
struct FloatScaleRules {
  int64_t rows = 0;  // of a tile; 0 for a recipe that has no such scales
  int64_t columns = 0;
  Formula t;
  Formula factor;        // y = x * factor
  bool divides = false;  // y = x / factor
  bool given = false;    // the kernel is given its one scale, as g
  bool integers = false;
  FloatFormat scale = kF32;  // s is t rounded to this
};

}  // namespace fpemu
