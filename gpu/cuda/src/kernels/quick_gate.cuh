// Gate (epilogue.h) for an output that is `direct`, where only the cast has to be right. The
// approximate instructions give two bounds of the sigmoid. Rounding is monotonic, so if both lead
// to the same code, that is the definition's.
#pragma once

#include "store.cuh"

namespace fpemu::cuda {

// Two numbers between which 1 / (1 + Exp(x)) lies.
//
// In units of 2^-24, the relative error is at most 4 from ex2, 2 from rcp, 4 from the roundings
// here and in the definition, and for a positive x, 1.25x from rounding the argument of ex2. There
// is none if the power is below 2^-26, since the sum is then 1. rcp flushes results below 2^-126,
// so the upper bound has a margin until Exp overflows.
__device__ inline float2 SigmoidBounds(float x) {
  float power;
  float inverse;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * static_cast<float>(kLog2E)));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + power));
  const float error = fminf(__saturatef(x * 0x1p-23F) + 12 * 0x1p-24F, power * 64);
  return {fmaf(-inverse, error, inverse),
          fmaf(__saturatef(90 - x), 0x1p-125F, fmaf(inverse, error, inverse))};
}

// The codes of eight outputs, two in each word. Their alphas have been applied.
__device__ inline uint4 GatedCodes(const Output& out, const float (&gates)[8],
                                   const float (&ups)[8]) {
  const Activation& activation = out.epilogue.activation;
  const float shift = activation.shift != 0 ? activation.shift : -0.0F;
  const auto bounds = [&](int i) {
    const float gate = AtMost(gates[i], activation.limit);
    const float up = AtLeast(AtMost(ups[i], activation.limit), -activation.limit) + shift;
    const float2 sigmoid = SigmoidBounds(-(activation.slope * gate));
    return float2{gate * sigmoid.x * up, gate * sigmoid.y * up};
  };
  uint32_t codes[4];
  uint32_t differences[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const float2 low = bounds(2 * j);
    const float2 high = bounds(2 * j + 1);
    codes[j] = CastPair(out, low.x, high.x);
    differences[j] = codes[j] ^ CastPair(out, low.y, high.y);
  }
  // In f16, about one output in 400 lies too near a tie. Each round settles the last of them.
#pragma unroll 1
  while ((differences[0] | differences[1] | differences[2] | differences[3]) != 0) {
    int last = 0;
    float gate = 0;
    float up = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if ((differences[i / 2] & 0xFFFFU << i % 2 * 16) != 0) last = i, gate = gates[i], up = ups[i];
    }
    const float value = Gate(activation, gate, up);
    const uint32_t twice = CastPair(out, value, value);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t mask = last / 2 == j ? 0xFFFFU << last % 2 * 16 : 0;
      codes[j] = (codes[j] & ~mask) | (twice & mask);
      differences[j] &= ~mask;
    }
  }
  return {codes[0], codes[1], codes[2], codes[3]};
}

}  // namespace fpemu::cuda
