// What the matrix kernels share besides their readers: the order of tiles, and the way out.
#pragma once

#include <algorithm>
#include <bit>

#include "launch.h"

namespace fpemu::cuda {

struct Tile {
  int batch;
  int m;  // the first row
  int n;  // the first column
};

// Divides numbers below 2^31 with a multiplication and a shift.
class Divisor {
 public:
  explicit Divisor(int64_t value)
      : value_(std::min(value, int64_t{1} << 31)),
        shift_(std::bit_width(value_ - 1)),
        factor_(((uint64_t{1} << 31 << shift_) + value_ - 1) / value_) {}

  // Leaves the remainder.
  __device__ unsigned TakeFrom(unsigned& number) const {
    const unsigned quotient = __umulhi(2 * number, factor_) >> shift_;
    number -= quotient * value_;
    return quotient;
  }

 private:
  unsigned value_;
  unsigned shift_;
  unsigned factor_;
};

// Tiles are visited down bands of tile rows, so that those in flight share operands in L2.
class Tiling {
 public:
  Tiling(const Output& out, int tile_m, int tile_n)
      : Tiling(tile_m, tile_n, out.batches, CeilDiv(out.m, tile_m), CeilDiv(out.n, tile_n)) {}

  __device__ Tile operator[](unsigned index) const {
    const unsigned batch = per_batch_.TakeFrom(index);
    const unsigned band = per_band_.TakeFrom(index);
    const unsigned column = Divisor(band == whole_bands_ ? last_height_ : height_).TakeFrom(index);
    return {static_cast<int>(batch), static_cast<int>(band * kBand + index) * size_m,
            static_cast<int>(column) * size_n};
  }

  int size_m;
  int size_n;
  unsigned count;

 private:
  static constexpr int kBand = 16;

  Tiling(int tile_m, int tile_n, int64_t batches, int64_t rows, int64_t columns)
      : size_m(tile_m),
        size_n(tile_n),
        count(Blocks(batches * rows * columns)),
        whole_bands_(rows / kBand),
        per_batch_(rows * columns),
        per_band_(kBand * columns),
        height_(kBand),
        last_height_((rows - 1) % kBand + 1) {}

  unsigned whole_bands_;
  Divisor per_batch_;
  Divisor per_band_;
  Divisor height_;
  Divisor last_height_;
};

// The outputs along N that 16 rows of a fragment make. For the dual GEMM its first 8 rows come from
// the gate and its last 8 from `up`, so that one thread ends with both sums of an output.
constexpr int FragmentWidth(const Output& out) { return out.epilogue.dual ? 8 : 16; }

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

// A lane's outputs: number i is at (m + Down(i), n + Across(i)). Four make a fragment.
struct Corner {
  static constexpr int Down(int i) { return i / 4 * 8 + i % 2; }
  static constexpr int Across(int i) { return i / 2 % 2 * 8; }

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

// Gate (epilogue.h) on each fragment's upper half, with its lower half as `up`. All exponentials
// come first and without a branch, so that their long chains overlap; beyond the limits, Exp gives
// what it gives at them.
template <int N>
__device__ void ApplyGates(const Output& out, const Corner& corner, float (&values)[N]) {
  const Activation& activation = out.epilogue.activation;
  float alpha1[N];
  float alpha2[N];
  float powers[N];
  corner.Read(out.alpha1, 1, alpha1);
  corner.Read(out.alpha2, 1, alpha2);
#pragma unroll
  for (int i = 0; i < N; i += i % 2 * 2 + 1) {
    values[i] = ClampedGate(activation, alpha1[i] * values[i]);
    const float x = fminf(fmaxf(-(activation.slope * values[i]), -104), 88.9F);
    powers[i] = ExpInRange(x);
  }
#pragma unroll
  for (int i = 0; i < N; i += i % 2 * 2 + 1) {
    // The same quotient, but dividing by infinity would take the whole warp down a slow path.
    const bool infinite = isinf(powers[i]);
    const float quotient = values[i] / (infinite ? 1 : 1 + powers[i]) * (infinite ? 0.0F : 1.0F);
    values[i] = quotient * ClampedUp(activation, alpha2[i] * values[i + 2]);
  }
}

// Finish (epilogue.h) for f32 alphas and a cast to nearest, on N sums at once. The GPU's arithmetic
// and its casts give NanCode for every NaN, as Finish does.
template <int N>
__device__ void StoreSums(const Output& out, int batch, int m, int n, float (&values)[N]) {
  Corner corner = {batch, m, n, out.m - m, out.n - n};
  if (out.bare_halves) {
    const bool bf16 = out.epilogue.output.mantissa_bits == 7;
    corner.ForEach<N, uint16_t>(out.codes, [&](int i, uint16_t& item) {
      item = bf16 ? CastPair<true>(values[i], 0) : CastPair<false>(values[i], 0);
    });
    return;
  }
  if constexpr (N > 1) {
    if (out.epilogue.dual) {
      corner.columns = min(corner.columns, 1);
      ApplyGates(out, corner, values);
    }
  }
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
  const int bits = out.epilogue.output.mantissa_bits;
  uint32_t codes[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    codes[i] = __float_as_uint(values[i]);
    if (bits == 10) codes[i] = CastPair<false>(values[i], 0);
    if (bits == 7) codes[i] = CastPair<true>(values[i], 0);
  }
  if (out.item_bytes == 2) {
    corner.ForEach<N, uint16_t>(out.codes, [&](int i, uint16_t& item) { item = codes[i]; });
  } else {
    corner.ForEach<N, uint32_t>(out.codes, [&](int i, uint32_t& item) { item = codes[i]; });
  }
}

// A lane's sums of N / 4 fragments that lie one below the other, from the output (m, n) on.
template <int N>
__device__ void StoreFragments(const Output& out, int batch, int m, int n, int lane,
                               float (&sums)[N]) {
  StoreSums(out, batch, m + lane % 4 * 2, n + lane / 4, sums);
}

#define FPEMU_MMA(type)                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "  \
      "{%0, %1, %2, %3};"                                    \
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)           \
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(narrow.x), "r"(narrow.y))

// One 16 x 8 x 16 instruction. A lane gives four elements each of a row in the upper and in the
// lower half of the wide side, and of a row of the narrow side.
template <bool Bf16>
__device__ void Mma(float4& c, uint2 upper, uint2 lower, uint2 narrow) {
  if constexpr (Bf16) {
    FPEMU_MMA("bf16");
  } else {
    FPEMU_MMA("f16");
  }
}

#undef FPEMU_MMA

}  // namespace fpemu::cuda
