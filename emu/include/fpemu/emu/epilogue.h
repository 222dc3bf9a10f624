// From sums to output bits. Every operation is an IEEE one, rounded as written: compile without
// contraction (-ffp-contract=off, or --fmad=false for nvcc).
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>

#include "fpemu/emu/activation.h"
#include "fpemu/emu/datapath.h"

namespace fpemu {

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

// How the float scales of A and B, sa and sb, multiply a sum c.
enum class ScaleOrder : uint8_t {
  kProduct,  // (sa * sb) * c
  kAFirst,   // (c * sa) * sb
  kBFirst,   // (c * sb) * sa
  kUnit,     // they are powers of two, which the matrix unit takes as MX scales
};

struct Epilogue {
  bool dual = false;
  Activation activation;
  bool fused = false;        // alpha * sum + bias rounds once
  FloatFormat alpha = kF32;  // each alpha is first rounded to this
  FloatFormat output = kF32;
  Rounding rounding = Rounding::kNearestEven;
  // Set for an epilogue that goes in steps. Only such an epilogue reads the fields below.
  std::optional<Intermediates> intermediates;
  bool activates = false;  // a single product goes through the activation, after its bias
  ActivationForm form = {};
  ScaleOrder scale_order = ScaleOrder::kProduct;
};

// What one output is made from. The defaults change nothing, not even the sign of a zero.
struct EpilogueInputs {
  float sum = 0;
  float sum2 = 0;  // the dual GEMM's second product
  float alpha1 = 1;
  float alpha2 = 1;
  float alpha = 1;
  float bias = -0.0F;
  float scale_a = 1;  // where alpha is the product of two float scales: those scales
  float scale_b = 1;
};

// Combine, for an epilogue that goes in steps. `activate(gate)` is the activation function.
template <typename Activate>
FPEMU_HOST_DEVICE float CombineInSteps(const Epilogue& epilogue, const Intermediates& formats,
                                       const EpilogueInputs& in, const Activate& activate) {
  const auto activated = [&](float gate) {
    return RoundTo(formats.activation, activate(RoundTo(formats.gate, gate)));
  };
  const auto product = [&](float alpha, float sum) {
    return RoundTo(formats.product, RoundTo(epilogue.alpha, alpha) * RoundTo(formats.sum, sum));
  };
  float value = RoundTo(formats.sum, in.sum);
  float alpha = RoundTo(epilogue.alpha, in.alpha);
  if (epilogue.dual) {
    float up = ClampedUp(epilogue.activation, RoundTo(formats.up, product(in.alpha2, in.sum2)));
    if (epilogue.activation.shift != 0) up = RoundTo(formats.activation, up);
    value = RoundTo(formats.activation, activated(product(in.alpha1, in.sum)) * up);
  } else if (epilogue.scale_order != ScaleOrder::kProduct) {
    const bool a_first = epilogue.scale_order == ScaleOrder::kAFirst;
    value *= a_first ? in.scale_a : in.scale_b;
    alpha = a_first ? in.scale_b : in.scale_a;
  }
  if (!epilogue.dual && !IsF32(formats.product)) {
    value = RoundTo(formats.product, alpha * value) + in.bias;
  } else {
    value = epilogue.fused ? fmaf(alpha, value, in.bias) : alpha * value + in.bias;
  }
  return epilogue.activates ? activated(value) : value;
}

// The output before its cast. Device code calls CombineInSteps itself where that is needed.
FPEMU_HOST_DEVICE inline float Combine(const Epilogue& epilogue, const EpilogueInputs& in) {
#ifndef __CUDA_ARCH__
  if (epilogue.intermediates) {
    const Intermediates& formats = *epilogue.intermediates;
    return CombineInSteps(epilogue, formats, in, [&](float gate) {
      return Activated(epilogue.activation, epilogue.form, gate, {.sigmoid = formats.sigmoid});
    });
  }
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
