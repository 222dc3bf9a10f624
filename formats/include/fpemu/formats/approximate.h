// NVIDIA's approximate instructions, bit for bit, for the host and for CUDA device code. Each
// function is the PTX instruction NAME.approx.ftz.f32: subnormal inputs and results count as zero.
// `tanh` has no such flush.
//
// All of them rest on one mechanism. The leading bits of an argument pick a row of a table, and the
// next 17 bits, k, give c0 + c1 * k + c2 * Square(k), which has 40 fraction bits and is cut to f32.
#pragma once

#include <bit>
#include <cstdint>

#include "fpemu/formats/approximate_tables.h"
#include "fpemu/formats/float_format.h"

namespace fpemu::approximate {
namespace detail {

inline constexpr int kStepBits = 17;
inline constexpr int kSumBits = 40;
inline constexpr uint32_t kSign = 0x80000000;
inline constexpr uint32_t kInfinity = 0x7F800000;
inline constexpr uint32_t kNan = 0x7FFFFFFF;
inline constexpr uint32_t kOne = 0x3F800000;
inline constexpr uint32_t kFractionMask = 0x7FFFFF;

// k * k / 2^19, without the partial products that weigh less than 2^19.
constexpr int64_t Square(uint32_t k) {
  uint32_t square = 0;
  for (int j = 10; j < kStepBits; ++j)
    square += (k >> j & 1) * (((k & ((1U << j) - 1)) >> (18 - j)) + (1U << (2 * j - 19)));
  return square;
}

constexpr int64_t Sum(const Row& row, uint32_t k) {
  return row.c0 + int64_t{row.c1} * k + row.c2 * Square(k);
}

constexpr int64_t Lookup(const Row* table, uint32_t argument) {
  return Sum(table[argument >> kStepBits], argument & ((1U << kStepBits) - 1));
}

constexpr float Float(uint32_t bits) { return std::bit_cast<float>(bits); }

// magnitude * 2^exponent, cut toward zero.
constexpr float Cut(uint32_t sign, int64_t magnitude, int exponent) {
  const int width = BitWidth(magnitude);
  const int field = width - 1 + exponent + 127;
  if (magnitude == 0 || field <= 0) return Float(sign);
  if (field >= 255) return Float(sign | kInfinity);
  const auto leading = static_cast<uint32_t>(magnitude << (62 - width) >> 38);
  return Float(sign | field << 23 | (leading & kFractionMask));
}

struct Parts {
  constexpr explicit Parts(float x)
      : sign(std::bit_cast<uint32_t>(x) & kSign),
        exponent(static_cast<int>(std::bit_cast<uint32_t>(x) >> 23 & 255) - 127),
        fraction(std::bit_cast<uint32_t>(x) & kFractionMask) {}

  constexpr bool zero() const { return exponent == -127; }
  constexpr bool infinite() const { return exponent == 128 && fraction == 0; }
  constexpr bool nan() const { return exponent == 128 && fraction != 0; }
  constexpr uint64_t significand() const { return fraction | 1U << 23; }

  uint32_t sign;
  int exponent;
  uint32_t fraction;
};

// value * 2^shift, cut toward zero, modulo 2^64.
constexpr uint64_t Shifted(uint64_t value, int shift) {
  return shift <= -64 || shift >= 64 ? 0 : shift >= 0 ? value << shift : value >> -shift;
}

// The sine, `quadrants` quarter turns further on.
FPEMU_HOST_DEVICE inline float Wave(float x, uint32_t quadrants) {
  constexpr uint64_t kTurnsPerRadian = 0xA2F983;  // times 2^-26
  const Parts in(x);
  if (in.exponent == 128) return Float(kNan);
  // The angle in turns is first cut to an f32, and then to 25 fraction bits.
  const uint64_t product = in.zero() ? 0 : in.significand() * kTurnsPerRadian;
  const int dropped = product >> 47 != 0 ? 24 : 23;
  const auto turns = static_cast<uint32_t>(Shifted(product >> dropped, in.exponent + dropped - 24));
  const uint32_t quadrant = (turns >> 23) + quadrants;
  const uint32_t angle = (quadrant % 2 == 0 ? turns : ~turns) & kFractionMask;
  const uint32_t sign = (quadrants == 0 ? in.sign : 0) ^ (quadrant / 2 % 2 == 0 ? 0 : kSign);
  return Cut(sign, Lookup(kSin, angle) >> 3, 3 - kSumBits);
}

}  // namespace detail

FPEMU_HOST_DEVICE inline float Rcp(float x) {
  using namespace detail;
  const Parts in(x);
  if (in.nan()) return Float(kNan);
  if (in.zero() || in.infinite()) return Float(in.sign | (in.zero() ? kInfinity : 0));
  if (in.fraction == 0) return Cut(in.sign, 1, -in.exponent);
  return Cut(in.sign, Lookup(kRcp, in.fraction << 1), -in.exponent - kSumBits);
}

// The first half of each root's table is for even exponents, and the second for odd ones.
FPEMU_HOST_DEVICE inline float Rsqrt(float x) {
  using namespace detail;
  const Parts in(x);
  if (in.zero()) return Float(in.sign | kInfinity);
  if (in.nan() || in.sign != 0) return Float(kNan);
  if (in.infinite()) return 0;
  const uint32_t argument = (in.exponent & 1) << 23 | in.fraction;
  if (argument == 0) return Cut(0, 1, -(in.exponent >> 1));
  return Cut(0, Lookup(kRsqrt, argument), -(in.exponent >> 1) - kSumBits);
}

FPEMU_HOST_DEVICE inline float Sqrt(float x) {
  using namespace detail;
  const Parts in(x);
  if (in.zero()) return Float(in.sign);
  if (in.nan() || in.sign != 0) return Float(kNan);
  if (in.infinite()) return x;
  return Cut(0, Lookup(kSqrt, (in.exponent & 1) << 23 | in.fraction),
             (in.exponent >> 1) - kSumBits);
}

FPEMU_HOST_DEVICE inline float Ex2(float x) {
  using namespace detail;
  const Parts in(x);
  if (in.nan()) return Float(kNan);
  if (in.exponent >= 7) return Float(in.sign != 0 ? 0 : kInfinity);
  auto fixed = static_cast<int32_t>(Shifted(in.significand(), in.exponent));  // 23 fraction bits
  // A negative x is complemented, which is one step short of negating it.
  if (in.sign != 0) fixed = (fixed & kFractionMask) == 0 ? -fixed : ~fixed;
  return Cut(0, Lookup(kEx2, fixed & kFractionMask), (fixed >> 23) - kSumBits);
}

FPEMU_HOST_DEVICE inline float Lg2(float x) {
  using namespace detail;
  constexpr int kKeptBits = 36;
  const Parts in(x);
  if (in.zero()) return Float(kSign | kInfinity);
  if (in.nan() || in.sign != 0) return Float(kNan);
  if (in.infinite()) return x;
  if (x == 1) return 0;
  const int64_t fixed = in.exponent * (int64_t{1} << kKeptBits) +
                        (Lookup(kLg2, in.fraction) >> (kSumBits - kKeptBits));
  return fixed < 0 ? Cut(kSign, ~fixed, -kKeptBits) : Cut(0, fixed, -kKeptBits);
}

FPEMU_HOST_DEVICE inline float Tanh(float x) {
  using namespace detail;
  const Parts in(x);
  if (in.nan()) return Float(kNan);
  if (in.exponent < -8) return x;
  if (in.exponent >= 3) return Float(in.sign | kOne);
  // The binades from 2^-8 on each have 2^bits rows.
  constexpr int kRowBits[] = {0, 0, 0, 1, 1, 2, 2, 2, 3, 4, 3};
  uint32_t first_row = 0;
  for (int binade = 0; binade < in.exponent + 8; ++binade) first_row += 1U << kRowBits[binade];
  const uint32_t argument = in.fraction >> (23 - kStepBits - kRowBits[in.exponent + 8]);
  return Cut(in.sign, Lookup(kTanh, (first_row << kStepBits) + argument), -kSumBits);
}

FPEMU_HOST_DEVICE inline float Sin(float x) { return detail::Wave(x, 0); }
FPEMU_HOST_DEVICE inline float Cos(float x) { return detail::Wave(x, 1); }

// div.full.f32, which is Triton's `/`. Within the normal range, so is __fdividef.
FPEMU_HOST_DEVICE inline float Divide(float x, float y) {
  const float size = y < 0 ? -y : y;
  const float scale = size > 0x1p126F ? 0.25F : size < 0x1p-126F ? 0x1p24F : 1;
  return x * scale * Rcp(y * scale);
}

}  // namespace fpemu::approximate
