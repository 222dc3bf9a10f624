// From sums to output bits. Every operation is an IEEE one, rounded as written: compile without
// contraction (-ffp-contract=off, or --fmad=false for nvcc).
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>

#include "fpemu/emu/datapath.h"

namespace fpemu {

// Encode for f32, bf16 or f16, with shortcuts for normal results.
constexpr uint32_t Cast(const FloatFormat& format, float value,
                        Rounding rounding = Rounding::kNearestEven) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  const int dropped = 23 - format.mantissa_bits;
  if (dropped == 0) return magnitude > 0x7F800000 ? NanCode(format) : bits;
  const uint32_t rebiased = magnitude - (static_cast<uint32_t>(127 - format.bias) << 23);
  if (rebiased >= 1U << 23 && rebiased <= MaxFiniteCode(format) << dropped) {
    return (bits >> 31 << MagnitudeBits(format)) |
           static_cast<uint32_t>(ShiftRounded(rebiased, dropped, rounding));
  }
  const bool saturates = rounding == Rounding::kTowardZero && magnitude < 0x7F800000;
  return Encode(format, value, rounding, saturates ? Overflow::kSaturate : Overflow::kToSpecial);
}

constexpr float RoundTo(const FloatFormat& format, float value) {
  if (format.mantissa_bits == 23) return value;
  if (format.padding_bits != 0) return static_cast<float>(Decode(format, Encode(format, value)));
  return static_cast<float>(Decode(format, Cast(format, value)));
}

inline constexpr double kLog2E = 0x1.71547652b82fep0;
inline constexpr double kLn2High = 0x1.62e42feep-1;  // 32 bits, so that its multiples are exact
inline constexpr double kLn2Low = 0x1.a39ef35793c76p-33;

constexpr double InverseFactorial(int n) {
  constexpr double kValues[] = {1,
                                1,
                                1.0 / 2,
                                1.0 / 6,
                                1.0 / 24,
                                1.0 / 120,
                                1.0 / 720,
                                1.0 / 5040,
                                1.0 / 40320,
                                1.0 / 362880,
                                1.0 / 3628800,
                                1.0 / 39916800,
                                1.0 / 479001600,
                                1.0 / 6227020800};
  return kValues[n];
}

// e^x, rounded to nearest from a double that is good to about 2^-52. It takes only double additions
// and multiplications, so it has the same bits on every device.
constexpr float Exp(float x) {
  if (!(x < 89.0F)) return x * std::numeric_limits<float>::infinity();
  if (x < -104.0F) return 0;
  const int n = static_cast<int>(x * kLog2E + 200.5) - 200;  // NOLINT(bugprone-incorrect-roundings)
  const double r = (x - n * kLn2High) - n * kLn2Low;
  // The Taylor series up to r^13, split into even and odd powers.
  const double s = r * r;
  double even = InverseFactorial(12);
  double odd = InverseFactorial(13);
  for (int power = 10; power >= 2; power -= 2) {
    even = InverseFactorial(power) + s * even;
    odd = InverseFactorial(power + 1) + s * odd;
  }
  return static_cast<float>((1 + (r + s * (even + r * odd))) * PowerOfTwo(n));
}

// g / (1 + e^(-slope * g)) * (u + shift), with g = min(gate, limit) and u = up clamped to ±limit.
struct Activation {
  float slope = 1;
  float limit = std::numeric_limits<float>::infinity();
  float shift = 0;

  constexpr bool operator==(const Activation&) const = default;
};

constexpr float ClampedGate(const Activation& activation, float gate) {
  return gate > activation.limit ? activation.limit : gate;
}

constexpr float ClampedUp(const Activation& activation, float up) {
  if (up > activation.limit) up = activation.limit;
  if (up < -activation.limit) up = -activation.limit;
  return activation.shift != 0 ? up + activation.shift : up;
}

constexpr float Gate(const Activation& activation, float gate, float up) {
  gate = ClampedGate(activation, gate);
  return gate / (1 + Exp(-(activation.slope * gate))) * ClampedUp(activation, up);
}

// The formats to which an epilogue rounds the values between its steps. Operators that run one
// after another, as in eager PyTorch, each store a 16-bit result.
struct Intermediates {
  FloatFormat sum = kF32;         // the finished sum, before alpha
  FloatFormat product = kF32;     // alpha * sum, before the bias or the activation
  FloatFormat sigmoid = kF32;     // slope * gate, and its sigmoid
  FloatFormat activation = kF32;  // the activated gate, up + shift, and their product
  // As `product`, for one branch of a dual GEMM. A compiler may store one branch's result and fuse
  // the activation into the other branch's kernel.
  FloatFormat gate = kF32;
  FloatFormat up = kF32;

  constexpr bool any() const { return *this != Intermediates{}; }
  constexpr bool operator==(const Intermediates&) const = default;
};

struct Epilogue {
  bool dual = false;
  Activation activation;
  bool fused = false;        // alpha * sum + bias rounds once
  FloatFormat alpha = kF32;  // each alpha is first rounded to this
  FloatFormat output = kF32;
  Rounding rounding = Rounding::kNearestEven;
  std::optional<Intermediates> intermediates;  // none: all are f32
};

// What one output is made from. The defaults change nothing, not even the sign of a zero.
struct EpilogueInputs {
  float sum = 0;
  float sum2 = 0;  // the dual GEMM's second product
  float alpha1 = 1;
  float alpha2 = 1;
  float alpha = 1;
  float bias = -0.0F;
};

// Combine, for an epilogue with intermediates. Only the host runs such an epilogue.
inline float CombineInSteps(const Epilogue& epilogue, const Intermediates& formats,
                            const EpilogueInputs& in) {
  const auto product = [&](float alpha, float sum) {
    return RoundTo(formats.product, RoundTo(epilogue.alpha, alpha) * RoundTo(formats.sum, sum));
  };
  if (!epilogue.dual && formats.product != kF32) return product(in.alpha, in.sum) + in.bias;
  float value = RoundTo(formats.sum, in.sum);
  if (epilogue.dual) {
    const Activation& activation = epilogue.activation;
    const float gate = ClampedGate(activation, RoundTo(formats.gate, product(in.alpha1, in.sum)));
    float up = ClampedUp(activation, RoundTo(formats.up, product(in.alpha2, in.sum2)));
    if (activation.shift != 0) up = RoundTo(formats.activation, up);
    const float activated =
        formats.sigmoid == kF32
            ? gate / (1 + Exp(-(activation.slope * gate)))
            : gate * RoundTo(formats.sigmoid,
                             1 / (1 + Exp(-RoundTo(formats.sigmoid, activation.slope * gate))));
    value = RoundTo(formats.activation, RoundTo(formats.activation, activated) * up);
  }
  const float alpha = RoundTo(epilogue.alpha, in.alpha);
  return epilogue.fused ? fmaf(alpha, value, in.bias) : alpha * value + in.bias;
}

// The output before its cast.
FPEMU_HOST_DEVICE inline float Combine(const Epilogue& epilogue, const EpilogueInputs& in) {
#ifndef __CUDA_ARCH__
  if (epilogue.intermediates) return CombineInSteps(epilogue, *epilogue.intermediates, in);
#endif
  const float value = epilogue.dual
                          ? Gate(epilogue.activation, RoundTo(epilogue.alpha, in.alpha1) * in.sum,
                                 RoundTo(epilogue.alpha, in.alpha2) * in.sum2)
                          : in.sum;
  const float alpha = RoundTo(epilogue.alpha, in.alpha);
  return epilogue.fused ? fmaf(alpha, value, in.bias) : alpha * value + in.bias;
}

// The output's code. Every NaN becomes NanCode.
FPEMU_HOST_DEVICE inline uint32_t Finish(const Epilogue& epilogue, const EpilogueInputs& in) {
  return Cast(epilogue.output, Combine(epilogue, in), epilogue.rounding);
}

}  // namespace fpemu
