#include "fpemu/emu/activation.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <numbers>

#include "fpemu/emu/sigmoid_forms.h"

namespace fpemu {
namespace {

using Library = ActivationForm::Library;
using Shaping = ActivationForm::Formula;

constexpr ActivationForm kActivationForms[] = {
    {"exact"},
    {"fast", Library::kFast, Shaping::kReciprocal},
    {"cuda", Library::kCuda, Shaping::kQuotient},
    {"cuda_rcp", Library::kCuda, Shaping::kReciprocal},
    {"cuda_sigmoid", Library::kCuda, Shaping::kSigmoid},
    {"fast_exp", Library::kFast, Shaping::kQuotient},
    {"fast_exp_sigmoid", Library::kFast, Shaping::kSigmoid},
    {"sigmoid", Library::kExact, Shaping::kSigmoid},
    {"tanh", Library::kFast, Shaping::kTanh},
    {"tanh_fma", Library::kFast, Shaping::kFusedTanh},
};

constexpr double kGeluCubic = 0.044715;
constexpr double kGeluSlope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;

// By Horner's rule with fused steps. The coefficients are f32 bits, the highest power's first.
float Polynomial(float x, std::initializer_list<uint32_t> coefficients) {
  float sum = 0;
  for (const uint32_t bits : coefficients) sum = fmaf(sum, x, std::bit_cast<float>(bits));
  return sum;
}

float CudaTanh(float x) {
  const float size = std::abs(x);
  if (!(size >= 0.6F))
    return fmaf(Polynomial(x * x, {0x3C80F082, 0xBD563CAE, 0x3E085941, 0xBEAAA9ED, 0}), x, x);
  const float inverse = approximate::Rcp(approximate::Ex2(size * (2 * kLog2EInF32)) + 1);
  return std::copysign(size >= std::bit_cast<float>(0x41102CB4) ? 1 : fmaf(inverse, -2, 1), x);
}

float CudaErf(float x) {
  const float size = std::abs(x);
  if (!(size >= std::bit_cast<float>(0x3F8060FE))) {
    return fmaf(Polynomial(x * x, {0x38B1E96A, 0xBA574D20, 0x3BAAD5EA, 0xBCDC1BE7, 0x3DE718AF,
                                   0xBEC093AC, 0x3E0375D3}),
                x, x);
  }
  const float growth = Polynomial(
      size, {0x38EB4C3A, 0xBAAE005B, 0x3C09919F, 0xBD24D99A, 0x3E235519, 0x3F69B4F9, 0x3F210A14});
  return std::copysign(1 - approximate::Ex2(fmaf(growth, -size, -size)), x);
}

float TanhOf(Library library, float x) {
  if (library == Library::kFast) return approximate::Tanh(x);
  return library == Library::kCuda ? CudaTanh(x) : static_cast<float>(std::tanh(double{x}));
}

// 1 + erf(g / sqrt(2)), or the tanh that stands in for the erf.
float GeluWeight(bool by_tanh, const ActivationForm& form, float gate, const FloatFormat& format) {
  const auto step = [&](float value) { return RoundTo(format, value); };
  if (!by_tanh) {
    const float x = step(gate * (std::numbers::sqrt2_v<float> / 2));
    const bool exact = form.library == Library::kExact;
    return step(1 + step(exact ? static_cast<float>(std::erf(double{x})) : CudaErf(x)));
  }
  const auto cubic = static_cast<float>(kGeluCubic);
  const float cube = step(step(gate * gate) * gate);
  // A GPU's compiler fuses the multiplication with the addition.
  const float sum = form.library == Library::kExact || format != kF32
                        ? step(gate + step(cubic * cube))
                        : fmaf(cubic, cube, gate);
  return step(1 + step(TanhOf(form.library, step(static_cast<float>(kGeluSlope) * sum))));
}

}  // namespace

std::span<const ActivationForm> ActivationForms() { return kActivationForms; }

float Activated(const Activation& activation, const ActivationForm& form, float gate,
                const ActivationSteps& steps) {
  using enum Activation::Function;
  gate = ClampedGate(activation, gate);
  if (activation.function == kSigmoid) return SigmoidGated(activation.slope, form, gate, steps);
  if (activation.function == kGelu || activation.function == kGeluTanh)
    return gate / 2 * GeluWeight(activation.function == kGeluTanh, form, gate, steps.exponential);
  const float positive = gate <= 0 ? 0 : gate;
  return activation.function == kRelu ? positive : positive * positive;
}

double TrueActivation(const Activation& activation, double gate) {
  switch (activation.function) {
    case Activation::Function::kSigmoid:
      return gate / (1 + std::exp(-activation.slope * gate));
    case Activation::Function::kGelu:
      return gate / 2 * std::erfc(-gate / std::numbers::sqrt2);
    case Activation::Function::kGeluTanh:
      return gate / (1 + std::exp(-2 * kGeluSlope * (gate + kGeluCubic * gate * gate * gate)));
    case Activation::Function::kRelu:
      return gate <= 0 ? 0 : gate;
    case Activation::Function::kReluSquared:
      break;
  }
  return gate <= 0 ? 0 : gate * gate;
}

}  // namespace fpemu
