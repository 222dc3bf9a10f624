// The ways in which kernels write g * sigmoid(slope * g), for the host and for CUDA device code.
#pragma once

#include <cmath>
#include <numbers>

#include "fpemu/emu/activation.h"
#include "fpemu/formats/approximate.h"

namespace fpemu {

inline constexpr auto kLog2EInF32 = std::numbers::log2e_v<float>;

// CUDA 13's expf takes a whole power of two out first, and gives the rest to ex2.
FPEMU_HOST_DEVICE inline float CudaExp(float x) {
  if (std::isnan(x)) return x;
  const float share = fminf(fmaxf(fmaf(x, std::bit_cast<float>(0x3BBB989D), 0.5F), 0), 1);
  const int power = static_cast<int>(252.0 * share) - 126;
  const float rest =
      fmaf(x, std::bit_cast<float>(0x32A57060), fmaf(x, kLog2EInF32, static_cast<float>(-power)));
  return approximate::Ex2(rest) * static_cast<float>(PowerOfTwo(power));
}

FPEMU_HOST_DEVICE inline float ExpOf(ActivationForm::Library library, float x) {
  if (library == ActivationForm::Library::kFast) return approximate::Ex2(x * kLog2EInF32);
  return library == ActivationForm::Library::kCuda ? CudaExp(x) : Exp(x);
}

// The gate has been clamped.
FPEMU_HOST_DEVICE inline float SigmoidGated(float slope, const ActivationForm& form, float gate,
                                            const ActivationSteps& steps) {
  using Formula = ActivationForm::Formula;
  const float argument = RoundTo(steps.sigmoid, slope * gate);
  if (form.formula == Formula::kTanh || form.formula == Formula::kFusedTanh) {
    const float tanh = RoundTo(steps.exponential, approximate::Tanh(argument / 2));
    if (form.formula == Formula::kFusedTanh) return fmaf(gate / 2, tanh, gate / 2);
    return gate * RoundTo(steps.sigmoid, (1 + tanh) / 2);
  }
  const float divisor =
      RoundTo(steps.exponential, 1 + RoundTo(steps.exponential, ExpOf(form.library, -argument)));
  if (form.formula == Formula::kQuotient && IsF32(steps.sigmoid)) return gate / divisor;
  return gate * RoundTo(steps.sigmoid, form.formula == Formula::kReciprocal
                                           ? approximate::Divide(1, divisor)
                                           : 1 / divisor);
}

}  // namespace fpemu
