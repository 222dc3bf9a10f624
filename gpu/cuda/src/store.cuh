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

// A lane's outputs: number i is at (m + Down(i), n + Across(i)). Four make a fragment, or two for
// the dual GEMM.
template <bool Dual>
struct Corner {
  static constexpr int Down(int i) { return i / (Dual ? 2 : 4) * 8 + i % 2; }
  static constexpr int Across(int i) { return Dual ? 0 : i / 2 % 2 * 8; }

  // Calls visit(i, item) for those of the first N that exist.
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
  return abs((low & 0x1FFFFFFF) - 0x10000000) > 1024;
}

// x / y for y >= 1, by the steps that the compiler takes for a division where nothing can underflow
// or overflow. Returns false if something could.
__device__ inline bool DivideIfOrdinary(float x, float y, float& quotient) {
  const bool large = y > 0x1p64F;
  const float factor = isinf(y) ? 0 : large ? 0x1p-64F : 1;
  y = isinf(y) ? 1 : y * factor;
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(y));
  inverse = fmaf(inverse, fmaf(-y, inverse, 1), inverse);
  const float estimate = x * inverse;
  quotient = fmaf(fmaf(-y, estimate, x), inverse, estimate) * factor;
  return fabsf(x) >= (large ? 4 : 0x1p-30F) && fabsf(x) < 0x1p60F;
}

// Gate (epilogue.h) on the upper halves of fragments, with their lower halves as `up`. The usual
// way has no branch for each output, so that their long chains of instructions overlap.
template <int N>
__device__ void StoreGated(const Output& out, const Corner<true>& corner,
                           const float (&sums)[2 * N]) {
  const Activation& activation = out.epilogue.activation;
  float gates[N];
  float ups[N];
  float values[N];
  corner.Read(out.alpha1, 1, gates);
  corner.Read(out.alpha2, 1, ups);
  bool usual = true;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    gates[i] *= sums[i / 2 * 4 + i % 2];
    ups[i] *= sums[i / 2 * 4 + i % 2 + 2];
    const float gate = ClampedGate(activation, gates[i]);
    float power;
    usual &= ExpIfClear(-(activation.slope * gate), power);
    usual &= DivideIfOrdinary(gate, 1 + power, values[i]);
    values[i] *= ClampedUp(activation, ups[i]);
  }
  if (!usual) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = Gate(activation, gates[i], ups[i]);
  }
  StoreValues(out, corner, values);
}

// A lane's sums of N / 4 fragments that lie one below the other, from the output (m, n) on.
template <int N>
__device__ void StoreFragments(const Output& out, int batch, int m, int n, int lane,
                               float (&sums)[N]) {
  m += lane % 4 * 2;
  n += lane / 4;
  if (!out.epilogue.dual) return StoreValues<false>(out, {batch, m, n, out.m - m, out.n - n}, sums);
  StoreGated<N / 2>(out, {batch, m, n, out.m - m, out.n - n}, sums);
}

}  // namespace fpemu::cuda
