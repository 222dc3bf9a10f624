// Casts and activation functions. Every operation is an IEEE one, rounded as written.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <span>
#include <string_view>

#include "fpemu/formats/float_format.h"

namespace fpemu {

// Device code cannot compare a format with the host's kF32.
constexpr bool IsF32(const FloatFormat& format) { return format.mantissa_bits == 23; }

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

// An epilogue has dozens of these. Inlined in device code, they would take most of its compiling.
#ifdef __CUDA_ARCH__
[[gnu::noinline]]
#endif
constexpr float
RoundToNarrow(const FloatFormat& format, float value) {
  if (format.padding_bits != 0) return static_cast<float>(Decode(format, Encode(format, value)));
  return static_cast<float>(Decode(format, Cast(format, value)));
}

constexpr float RoundTo(const FloatFormat& format, float value) {
  return IsF32(format) ? value : RoundToNarrow(format, value);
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

// f(g) * (u + shift), with g = min(gate, limit) and u = up clamped to ±limit.
struct Activation {
  // kSigmoid is g / (1 + e^(-slope * g)), which is SiLU at a slope of 1.
  enum class Function : uint8_t { kSigmoid, kGelu, kGeluTanh, kRelu, kReluSquared };

  float slope = 1;
  float limit = std::numeric_limits<float>::infinity();
  float shift = 0;
  Function function = Function::kSigmoid;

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

// For Function::kSigmoid in its exact form, which every engine has.
constexpr float Gate(const Activation& activation, float gate, float up) {
  gate = ClampedGate(activation, gate);
  return gate / (1 + Exp(-(activation.slope * gate))) * ClampedUp(activation, up);
}

// One of the ways in which kernels write an activation. The ways differ in the last bits of f32.
struct ActivationForm {
  // Where e^x, tanh and erf come from.
  enum class Library : uint8_t {
    kExact,  // rounded to nearest
    kCuda,   // CUDA's expf, tanhf and erff
    kFast,   // the approximate instructions alone: __expf and tanh.approx
  };
  // How g and e = e^-g make up the result.
  enum class Formula : uint8_t {
    kQuotient,    // g / (1 + e)
    kSigmoid,     // g * (1 / (1 + e))
    kReciprocal,  // g * rcp(1 + e), which is also Triton's division
    kTanh,        // h * (1 + tanh(h)), with h = g / 2
    kFusedTanh,   // fma(h, tanh(h), h)
  };

  std::string_view name;
  Library library = Library::kExact;
  Formula formula = Formula::kQuotient;

  constexpr bool operator==(const ActivationForm& other) const {
    return library == other.library && formula == other.formula;
  }
};

// `exact` is first.
std::span<const ActivationForm> ActivationForms();

// The formats to which a kernel rounds the values inside an activation.
struct ActivationSteps {
  FloatFormat exponential = kF32;  // e and 1 + e; for GELU, each step up to 1 + erf or 1 + tanh
  FloatFormat sigmoid = kF32;      // slope * g, and its sigmoid
};

// f(gate), after the gate is clamped. Only the host computes this.
float Activated(const Activation& activation, const ActivationForm& form, float gate,
                const ActivationSteps& steps = {});

// f(gate) with no rounding, and no clamp.
double TrueActivation(const Activation& activation, double gate);

}  // namespace fpemu
