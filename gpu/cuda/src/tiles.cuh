// What the matrix kernels share besides their readers: the order of tiles, and the way out.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "launch.h"

namespace fpemu::cuda {

struct Tile {
  int batch;
  int m;  // the first row
  int n;  // the first column
};

struct Tiling {
  // Tiles are visited down bands of this many tile rows, so those in flight share operands in L2.
  static constexpr unsigned kBand = 16;

  Tiling(const Output& out, int tile_m, int tile_n)
      : size_m(tile_m),
        size_n(tile_n),
        rows(CeilDiv(out.m, tile_m)),
        columns(CeilDiv(out.n, tile_n)),
        count(Blocks(int64_t{out.batches} * rows * columns)) {}

  __device__ Tile operator[](unsigned index) const {
    const unsigned batch = index / (rows * columns);
    index -= batch * rows * columns;
    const unsigned top = index / columns / kBand * kBand;
    index -= top * columns;
    const unsigned height = min(rows - top, kBand);
    return {static_cast<int>(batch), static_cast<int>(top + index % height) * size_m,
            static_cast<int>(index / height) * size_n};
  }

  int size_m;
  int size_n;
  unsigned rows;
  unsigned columns;
  unsigned count;
};

// The outputs along N that 16 rows of a fragment make. For the dual GEMM its first 8 rows come from
// the gate and its last 8 from `up`, so that one thread ends with both sums of an output.
constexpr int FragmentWidth(const Output& out) { return out.epilogue.dual ? 8 : 16; }

// The row of B for half `h` of a fragment whose lane has the column `n`. Beyond the edge it repeats
// the last row, and the result is dropped.
__device__ inline int RowOfB(const Output& out, int n, int h) {
  return min(out.epilogue.dual ? n : n + 8 * h, out.n - 1);
}

__device__ inline EpilogueInputs InputsAt(const Output& out, bool dual, int batch, int m, int n,
                                          float sum, float sum2) {
  EpilogueInputs in = {sum, sum2};
  const auto read = [&](const Strided<const float>& from, float& value) {
    if (from.data != nullptr) value = __ldg(from.data + from.Offset(batch, m, n));
  };
  if (dual) read(out.alpha1, in.alpha1);
  if (dual) read(out.alpha2, in.alpha2);
  read(out.alpha, in.alpha);
  read(out.bias, in.bias);
  return in;
}

__device__ inline void StoreCode(const Output& out, int batch, int m, int n, uint32_t code) {
  const int64_t offset = out.codes.Offset(batch, m, n);
  if (out.item_bytes == 4) {
    static_cast<uint32_t*>(out.codes.data)[offset] = code;
  } else {
    static_cast<uint16_t*>(out.codes.data)[offset] = code;
  }
}

// Finish for the epilogue that production kernels declare: f32 alphas and a cast to nearest. The
// GPU's arithmetic and its casts give NanCode for every NaN, as Finish does.
template <bool Dual>
__device__ void StoreOutput(const Output& out, int batch, int m, int n, float sum, float sum2 = 0) {
  if (m >= out.m || n >= out.n) return;
  constexpr Epilogue kDefaults = {.dual = Dual};
  Epilogue epilogue = kDefaults;
  epilogue.activation = out.epilogue.activation;
  epilogue.fused = out.epilogue.fused;
  const float value = Combine(epilogue, InputsAt(out, Dual, batch, m, n, sum, sum2));
  const int bits = out.epilogue.output.mantissa_bits;
  StoreCode(out, batch, m, n,
            bits == 23   ? __float_as_uint(value)
            : bits == 10 ? __half_as_ushort(__float2half_rn(value))
                         : __bfloat16_as_ushort(__float2bfloat16_rn(value)));
}

// The four sums that a lane has of a fragment whose first output is (m, n).
__device__ inline void StoreFragment(const Output& out, int batch, int m, int n, int lane,
                                     const float4& sums) {
  m += lane % 4 * 2;
  n += lane / 4;
  if (out.epilogue.dual) {
    StoreOutput<true>(out, batch, m, n, sums.x, sums.z);
    StoreOutput<true>(out, batch, m + 1, n, sums.y, sums.w);
  } else {
    StoreOutput<false>(out, batch, m, n, sums.x);
    StoreOutput<false>(out, batch, m + 1, n, sums.y);
    StoreOutput<false>(out, batch, m, n + 8, sums.z);
    StoreOutput<false>(out, batch, m + 1, n + 8, sums.w);
  }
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
