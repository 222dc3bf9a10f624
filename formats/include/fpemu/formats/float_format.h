// Number formats as descriptors, and the one place where a value is rounded to a format.
// All of it is constexpr integer code, so CUDA device code can call it too.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <limits>
#include <string_view>

#ifdef __CUDACC__
#define FPEMU_HOST_DEVICE __host__ __device__
#else
#define FPEMU_HOST_DEVICE
#endif

namespace fpemu {

// Which codes are not numbers.
enum class Specials : uint8_t {
  kNone,
  kNanOnly,            // the highest magnitude is NaN
  kNanAtNegativeZero,  // the `fnuz` formats
  kIeee,               // the highest exponent holds infinity and NaNs
};

// A code is sign, exponent and mantissa, from high bits to low. Bits above them are ignored.
struct FloatFormat {
  std::string_view name;
  int exponent_bits = 0;
  int mantissa_bits = 0;
  int bias = 0;
  Specials specials = Specials::kNone;
  bool is_signed = true;
  bool has_zero = true;  // if not, exponent field 0 is a normal number
  int padding_bits = 0;  // ignored bits below the mantissa

  constexpr bool operator==(const FloatFormat& other) const {
    return exponent_bits == other.exponent_bits && mantissa_bits == other.mantissa_bits &&
           bias == other.bias && is_signed == other.is_signed;
  }
};

inline constexpr FloatFormat kE2M1{"e2m1", 2, 1, 1, Specials::kNone};
inline constexpr FloatFormat kE2M3{"e2m3", 2, 3, 1, Specials::kNone};
inline constexpr FloatFormat kE3M2{"e3m2", 3, 2, 3, Specials::kNone};
inline constexpr FloatFormat kE4M3{"e4m3", 4, 3, 7, Specials::kNanOnly};
inline constexpr FloatFormat kE5M2{"e5m2", 5, 2, 15, Specials::kIeee};
inline constexpr FloatFormat kE4M3Fnuz{"e4m3fnuz", 4, 3, 8, Specials::kNanAtNegativeZero};
inline constexpr FloatFormat kE5M2Fnuz{"e5m2fnuz", 5, 2, 16, Specials::kNanAtNegativeZero};
inline constexpr FloatFormat kUE4M3{"ue4m3", 4, 3, 7, Specials::kNanOnly, /*is_signed=*/false};
inline constexpr FloatFormat kE8M0{
    "e8m0", 8, 0, 127, Specials::kNanOnly, /*is_signed=*/false, /*has_zero=*/false};
inline constexpr FloatFormat kF16{"f16", 5, 10, 15, Specials::kIeee};
inline constexpr FloatFormat kBf16{"bf16", 8, 7, 127, Specials::kIeee};
inline constexpr FloatFormat kTf32{"tf32",
                                   8,
                                   10,
                                   127,
                                   Specials::kIeee,
                                   true,
                                   true,
                                   /*padding_bits=*/13};
inline constexpr FloatFormat kF32{"f32", 8, 23, 127, Specials::kIeee};

inline constexpr std::array kFloatFormats = {kE2M1,     kE2M3,     kE3M2,  kE4M3, kE5M2,
                                             kE4M3Fnuz, kE5M2Fnuz, kUE4M3, kE8M0, kF16,
                                             kBf16,     kTf32,     kF32};

constexpr int MagnitudeBits(const FloatFormat& f) { return f.exponent_bits + f.mantissa_bits; }
constexpr int CodeBits(const FloatFormat& f) {
  return (f.is_signed ? 1 : 0) + MagnitudeBits(f) + f.padding_bits;
}
constexpr uint32_t SignBit(const FloatFormat& f) {
  return f.is_signed ? 1U << (MagnitudeBits(f) + f.padding_bits) : 0;
}
// The exponent of the smallest normal number, which subnormals share.
constexpr int MinExponent(const FloatFormat& f) { return (f.has_zero ? 1 : 0) - f.bias; }

constexpr uint32_t MaxFiniteCode(const FloatFormat& f) {
  uint32_t code = (1U << MagnitudeBits(f)) - 1;
  if (f.specials == Specials::kNanOnly) code -= 1;
  if (f.specials == Specials::kIeee) code -= 1U << f.mantissa_bits;
  return code << f.padding_bits;
}

// The NaN that fpemu writes: all ones but the sign, as NVIDIA's matrix units do. A format with no
// NaN gets its largest value.
constexpr uint32_t NanCode(const FloatFormat& f) {
  if (f.specials == Specials::kNanAtNegativeZero) return SignBit(f);
  return ((1U << MagnitudeBits(f)) - 1) << f.padding_bits;
}

enum class Kind : uint8_t { kFinite, kInfinite, kNan };

// A code taken apart. A finite one is worth significand * 2^(exponent - mantissa_bits).
// Subnormals are not normalised.
struct Unpacked {
  int32_t significand = 0;  // with its sign; 0 unless finite
  int16_t exponent = 0;
  Kind kind = Kind::kFinite;
  bool negative = false;  // also for zero and infinity
};

constexpr Unpacked Unpack(const FloatFormat& f, uint32_t code) {
  const bool negative = (code & SignBit(f)) != 0;
  const uint32_t all_ones = (1U << MagnitudeBits(f)) - 1;
  const uint32_t magnitude = (code >> f.padding_bits) & all_ones;
  const auto field = static_cast<int>(magnitude >> f.mantissa_bits);
  const auto fraction = static_cast<int32_t>(magnitude & ((1U << f.mantissa_bits) - 1));
  if (f.specials == Specials::kIeee && field == (1 << f.exponent_bits) - 1) {
    return {0, 0, fraction == 0 ? Kind::kInfinite : Kind::kNan, negative};
  }
  if ((f.specials == Specials::kNanOnly && magnitude == all_ones) ||
      (f.specials == Specials::kNanAtNegativeZero && magnitude == 0 && negative)) {
    return {0, 0, Kind::kNan, negative};
  }
  const bool normal = field != 0 || !f.has_zero;
  const int32_t significand = fraction + (normal ? 1 << f.mantissa_bits : 0);
  return {negative ? -significand : significand,
          static_cast<int16_t>((normal ? field : 1) - f.bias), Kind::kFinite, negative};
}

// 2^exponent, for an exponent in [-1022, 1023].
constexpr double PowerOfTwo(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

// The exact value, for a significand with that many bits behind the point.
constexpr double ValueOf(const Unpacked& number, int fraction_bits) {
  if (number.kind == Kind::kNan) return std::numeric_limits<double>::quiet_NaN();
  if (number.significand != 0) {
    return number.significand * PowerOfTwo(number.exponent - fraction_bits);
  }
  const double size = number.kind == Kind::kFinite ? 0 : std::numeric_limits<double>::infinity();
  return number.negative ? -size : size;
}

constexpr double Decode(const FloatFormat& f, uint32_t code) {
  return ValueOf(Unpack(f, code), f.mantissa_bits);
}

constexpr double MaxFinite(const FloatFormat& f) { return Decode(f, MaxFiniteCode(f)); }

// All of these act on the magnitude.
enum class Rounding : uint8_t {
  kNearestEven,
  kNearestAway,
  kNearestTowardZero,
  kTowardZero,
  kAwayFromZero
};

// What a magnitude becomes that is still too large after rounding.
enum class Overflow : uint8_t {
  kToSpecial,  // infinity; NaN where there is none; the largest value where there is neither
  kSaturate,
};

constexpr uint32_t OverflowCode(const FloatFormat& f, bool negative,
                                Overflow overflow = Overflow::kToSpecial) {
  const uint32_t sign = negative ? SignBit(f) : 0;
  if (overflow == Overflow::kSaturate || f.specials == Specials::kNone) {
    return sign | MaxFiniteCode(f);
  }
  if (f.specials == Specials::kIeee) return sign | (MaxFiniteCode(f) + (1U << f.padding_bits));
  return sign | NanCode(f);
}

// std::bit_width rests on a host builtin, so device code takes its own.
constexpr int BitWidth(uint64_t x) {
#ifdef __CUDA_ARCH__
  return __builtin_is_constant_evaluated() ? std::bit_width(x) : 64 - __clzll(x);
#else
  return static_cast<int>(std::bit_width(x));
#endif
}

// magnitude / 2^shift as an integer. `magnitude` is below 2^63 and `shift` is positive.
constexpr uint64_t ShiftRounded(uint64_t magnitude, int shift, Rounding rounding) {
  if (shift >= 64) return rounding == Rounding::kAwayFromZero && magnitude != 0 ? 1 : 0;
  const uint64_t half = uint64_t{1} << (shift - 1);
  switch (rounding) {
    case Rounding::kNearestEven:
      return (magnitude + (half - 1) + ((magnitude >> shift) & 1)) >> shift;
    case Rounding::kNearestAway:
      return (magnitude + half) >> shift;
    case Rounding::kNearestTowardZero:
      return (magnitude + (half - 1)) >> shift;
    case Rounding::kAwayFromZero:
      return (magnitude + (2 * half - 1)) >> shift;
    case Rounding::kTowardZero:
      break;
  }
  return magnitude >> shift;
}

// The code for magnitude * 2^exponent, rounded once. `magnitude` is below 2^63. An unsigned format
// drops the sign, and one with no zero gives its smallest value for anything smaller.
constexpr uint32_t Round(const FloatFormat& f, bool negative, uint64_t magnitude, int exponent,
                         Rounding rounding = Rounding::kNearestEven,
                         Overflow overflow = Overflow::kToSpecial) {
  int64_t code = 0;
  if (magnitude != 0) {
    const int top = BitWidth(magnitude) - 1 + exponent;
    const int binade = top > MinExponent(f) ? top : MinExponent(f);
    const int shift = binade - f.mantissa_bits - exponent;
    const uint64_t units =
        shift > 0 ? ShiftRounded(magnitude, shift, rounding) : magnitude << -shift;
    // The leading one adds 1 to the exponent field, and so does a carry out of the mantissa.
    code = (binade + f.bias - 1) * (int64_t{1} << f.mantissa_bits) + static_cast<int64_t>(units);
    if (code < 0) code = 0;
    if (code > MaxFiniteCode(f) >> f.padding_bits) return OverflowCode(f, negative, overflow);
  }
  const bool keep_sign = negative && (code != 0 || f.specials != Specials::kNanAtNegativeZero);
  return static_cast<uint32_t>(code) << f.padding_bits | (keep_sign ? SignBit(f) : 0);
}

constexpr uint32_t Encode(const FloatFormat& f, double value,
                          Rounding rounding = Rounding::kNearestEven,
                          Overflow overflow = Overflow::kToSpecial) {
  const auto bits = std::bit_cast<uint64_t>(value);
  const bool negative = bits >> 63 != 0;
  const auto field = static_cast<int>(bits >> 52 & 0x7FF);
  const uint64_t fraction = bits & ((uint64_t{1} << 52) - 1);
  if (field == 0x7FF) return fraction != 0 ? NanCode(f) : OverflowCode(f, negative, overflow);
  if (field == 0) return Round(f, negative, fraction, -1074, rounding, overflow);
  return Round(f, negative, fraction | uint64_t{1} << 52, field - 1075, rounding, overflow);
}

static_assert(MaxFinite(kE2M1) == 6 && MaxFinite(kE4M3) == 448 && MaxFinite(kF16) == 65504);

}  // namespace fpemu
