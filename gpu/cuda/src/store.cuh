// From the sums in a lane's registers to the output, for every kernel on tensor cores.
#pragma once

#include "views.h"

namespace fpemu::cuda {

template <bool Bf16>
__device__ uint32_t CastPair(float low, float high) {
  uint32_t pair;
  if constexpr (Bf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// For an output that is `direct`.
__device__ inline uint32_t CastPair(const Output& out, float low, float high) {
  return out.epilogue.output.mantissa_bits == 7 ? CastPair<true>(low, high)
                                                : CastPair<false>(low, high);
}

// A lane's outputs: number i is at (m + Down(i), n + Across(i)). A fragment has four: (m, n),
// (m + 1, n), (m, n + 8) and (m + 1, n + 8). In the dual GEMM it has only the first two.
template <bool Dual>
struct Corner {
  static constexpr int Down(int i) { return i / (Dual ? 2 : 4) * 8 + i % 2; }
  static constexpr int Across(int i) { return Dual ? 0 : i / 2 % 2 * 8; }

  // Calls visit(i, item) for each of the first N outputs that lies inside the matrix.
  template <int N, typename T, typename U, typename Visit>
  __device__ void ForEach(const Strided<U>& tensor, Visit visit) const {
    T* first = static_cast<T*>(tensor.data) + tensor.Offset(batch, m, n);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      T* item = first + Down(i) * tensor.row_stride + Across(i) * tensor.column_stride;
      if (Down(i) < rows && Across(i) < columns) visit(i, *item);
    }
  }

  template <int N>
  __device__ void Read(const Strided<const float>& tensor, float otherwise,
                       float (&values)[N]) const {
#pragma unroll
    for (float& value : values) value = otherwise;
    if (tensor.data == nullptr) return;
    ForEach<N, const float>(tensor, [&](int i, const float& item) { values[i] = __ldg(&item); });
  }

  int batch;
  int m;
  int n;
  int rows;  // that are left from here on
  int columns;
};

// Finish (epilogue.h) after the gate, for an f32 alpha and a cast to nearest. The GPU's arithmetic
// and its casts give NanCode for every NaN, as Finish does.
template <bool Dual, int N>
__device__ void StoreValues(const Output& out, const Corner<Dual>& corner, float (&values)[N]) {
  const int bits = out.epilogue.output.mantissa_bits;
  uint32_t codes[N];
  const auto store = [&](int i, auto& item) { item = codes[i]; };
  if (out.alpha.data != nullptr || out.bias.data != nullptr) {
    float alpha[N];
    float bias[N];
    corner.Read(out.alpha, 1, alpha);
    corner.Read(out.bias, -0.0F, bias);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] =
          out.epilogue.fused ? fmaf(alpha[i], values[i], bias[i]) : alpha[i] * values[i] + bias[i];
    }
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    codes[i] = __float_as_uint(values[i]);
    if (bits == 10) codes[i] = CastPair<false>(values[i], 0);
    if (bits == 7) codes[i] = CastPair<true>(values[i], 0);
  }
  if (out.item_bytes == 2) {
    corner.template ForEach<N, uint16_t>(out.codes, store);
  } else {
    corner.template ForEach<N, uint32_t>(out.codes, store);
  }
}

// Exp (epilogue.h) with half the work, for adding to 1. Its double is within 2^8 units of the true
// value, so it rounds as Exp's does unless it lies next to a tie. Then it returns false.
__device__ inline bool ExpIfClear(float x, float& power) {
  constexpr double kRounder = 0x1.8p52;
  const double clamped = fminf(fmaxf(x, -80), 89);  // beyond these, nothing changes
  const double shifted = fma(clamped, kLog2E, kRounder);
  const double n = shifted - kRounder;
  const double r = fma(-n, kLn2Low, fma(-n, kLn2High, clamped));
  double series = InverseFactorial(11);
#pragma unroll
  for (int i = 10; i >= 0; --i) series = fma(series, r, InverseFactorial(i));
  const int low = __double2loint(series);
  power = static_cast<float>(
      __hiloint2double(__double2hiint(series) + (__double2loint(shifted) << 20), low));
  return 8U * low - 8U * (0x10000000 - 1024) > 8 * 2048;  // of the 29 bits that the cast drops
}

// x / (1 + power), by the steps that the compiler takes for a division where nothing can underflow
// or overflow. The divisor is scaled so that its inverse cannot. Returns false if something could.
__device__ inline bool DivideIfOrdinary(float x, float power, float& quotient) {
  constexpr float kFactor = 0x1p-48F;
  const float y = fmaf(power, kFactor, kFactor);
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(y));
  inverse = fmaf(inverse, fmaf(-y, inverse, 1), inverse);
  const float estimate = x * inverse;
  const float scaled = fmaf(fmaf(-y, estimate, x), inverse, estimate);  // NaN if y is infinite
  quotient = isinf(power) ? x * 0 : scaled * kFactor;
  return (fabsf(x) >= 0x1p-30F) & (fabsf(x) < 0x1p60F) & !(fabsf(scaled) < 0x1p-126F / kFactor);
}

// These two keep a NaN, as ClampedGate and ClampedUp do.
__device__ inline float AtMost(float x, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}

__device__ inline float AtLeast(float x, float limit) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}

// Gate (epilogue.h) on the upper halves of fragments, with their lower halves as `up`. The usual
// way has no branch for each output, so that their long chains of instructions overlap.
template <int N>
__device__ void ApplyGate(const Output& out, const Corner<true>& corner, const float (&sums)[2 * N],
                          float (&values)[N]) {
  const Activation& activation = out.epilogue.activation;
  float gates[N];
  float ups[N];
  corner.Read(out.alpha1, 1, gates);
  corner.Read(out.alpha2, 1, ups);
  const float shift = activation.shift != 0 ? activation.shift : -0.0F;
  unsigned unusual = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    gates[i] *= sums[i / 2 * 4 + i % 2];
    ups[i] *= sums[i / 2 * 4 + i % 2 + 2];
    const float gate = AtMost(gates[i], activation.limit);
    float power;
    const bool clear = ExpIfClear(-(activation.slope * gate), power);
    if (!(DivideIfOrdinary(gate, power, values[i]) & clear)) unusual |= 1 << i;
    values[i] *= AtLeast(AtMost(ups[i], activation.limit), -activation.limit) + shift;
  }
  // Some output of a large product will come here, and the whole kernel waits for it.
#pragma unroll 1
  for (; unusual != 0; unusual &= unusual - 1) [[unlikely]] {
      const unsigned lowest = unusual & -unusual;
      float gate = 0;
      float up = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (lowest == 1 << i) gate = gates[i], up = ups[i];
      }
      const float value = Gate(activation, gate, up);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = lowest == 1 << i ? value : values[i];
    }
}

// For a lane's sums of fragments that lie one below the other, from the output (m, n) on.
template <bool Dual>
__device__ Corner<Dual> CornerOf(const Output& out, int batch, int m, int n, int lane) {
  m += lane % 4 * 2;
  n += lane / 4;
  return {batch, m, n, out.m - m, out.n - n};
}

template <int N>
__device__ void StoreFragments(const Output& out, int batch, int m, int n, int lane,
                               float (&sums)[N]) {
  if (!out.epilogue.dual) return StoreValues(out, CornerOf<false>(out, batch, m, n, lane), sums);
  const Corner<true> corner = CornerOf<true>(out, batch, m, n, lane);
  float values[N / 2];
  ApplyGate(out, corner, sums, values);
  StoreValues(out, corner, values);
}

}  // namespace fpemu::cuda
