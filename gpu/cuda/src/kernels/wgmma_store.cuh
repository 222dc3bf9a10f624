// From the sums of a warp of the wgmma kernel to the output.
#pragma once

#include <utility>

#include "hopper.cuh"
#include "rows.cuh"
#include "store.cuh"
#include "tiles.cuh"

namespace fpemu::cuda {

// A warp's own shared memory, through which its results pass on their way out.
union Exit {
  float4 sums[4][32];
  uint4 codes[4][32];
  uint4 strip[8][16];  // for WriteWideA
};

// Whether a warp's columns can be stored 16 bytes at a time.
__device__ inline bool StoresWhole(const Output& out, const Tile& tile) {
  const Strided<void>& to = out.codes;
  return out.direct && tile.n + FragmentWidth(out) <= out.n && to.column_stride == 1 &&
         (reinterpret_cast<uintptr_t>(to.data) / 2 | to.row_stride | to.batch_stride) % 8 == 0;
}

// stmatrix turns the sums around, so that a lane gets 8 neighbours in a row of the output.
__device__ inline void StoreTurned(const Output& out, const float* values, const uint4& to) {
  StoreMatrices<true>(SharedAddress(&to),
                      {CastPair(out, values[0], values[1]), CastPair(out, values[2], values[3]),
                       CastPair(out, values[4], values[5]), CastPair(out, values[6], values[7])});
}

__device__ inline void StoreEight(const Output& out, int batch, int m, int n, const uint4& codes) {
  const Strided<void>& to = out.codes;
  *reinterpret_cast<uint4*>(static_cast<uint16_t*>(to.data) + to.Offset(batch, m, 0) + n) = codes;
}

// With K split two ways, two warps hold partial sums of the same outputs. They swap halves through
// shared memory, so that each has the totals of half the rows in the first half of `sums`.
// Afterwards a warp may reuse `other`, since no other warp reads that memory.
template <int N>
__device__ void AddWays(float (&sums)[N], int warp, int lane, Exit* own, const Exit* other) {
  const auto meet = [&] { asm volatile("bar.sync %0, 64;" ::"r"(1 + warp % 4) : "memory"); };
  float* back = sums + N / 2;
  if (warp >= 4) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) std::swap(sums[i], back[i]);
  }
  meet();
#pragma unroll
  for (int i = 0; i < N / 2; i += 4) {
    own[i / 16].sums[i / 4 % 4][lane] = {back[i], back[i + 1], back[i + 2], back[i + 3]};
  }
  meet();
#pragma unroll
  for (int i = 0; i < N / 2; i += 4) {
    const float4 more = other[i / 16].sums[i / 4 % 4][lane];
    sums[i] += more.x, sums[i + 1] += more.y, sums[i + 2] += more.z, sums[i + 3] += more.w;
  }
  __syncwarp();
}

template <int N>
__device__ void StoreWhole(const Output& out, const Tile& tile, int end, int lane,
                           const float (&sums)[N], Exit& exit) {
  const int line = lane / 16 * 16 + lane % 8 * 2 + lane / 8 % 2;
#pragma unroll
  for (int first = 0; first < N / 8; first += 4) {
    if (tile.m + 16 * first >= end) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) StoreTurned(out, sums + 8 * (first + i), exit.codes[i][line]);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int m = tile.m + 16 * (first + i) + lane / 2;
      const uint4 codes = exit.codes[i][lane];
      if (m < end) StoreEight(out, tile.batch, m, tile.n + lane % 2 * 8, codes);
    }
    __syncwarp();
  }
}

// Calls store(m, some) for each 32 rows. Registers cannot be indexed, so the sums pass through
// shared memory to one copy of the epilogue.
template <int N, typename Store>
__device__ void ForEachBand(int begin, int end, int lane, const float (&sums)[N], Exit& exit,
                            Store store) {
#pragma unroll 1
  for (int band = 0; band < CeilDiv(end - begin, 32); ++band) {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      if (i / 16 == band)
        exit.sums[i / 4 % 4][lane] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    }
    alignas(16) float some[16];
#pragma unroll
    for (int f = 0; f < 4; ++f) reinterpret_cast<float4*>(some)[f] = exit.sums[f][lane];
    store(begin + 32 * band, some);
  }
  __syncwarp();
}

// The first `rows` rows, a multiple of 32.
template <int N>
__device__ void StoreTile(const Output& out, const Tile& tile, int rows, int lane,
                          const float (&sums)[N], Exit& exit) {
  const int end = min(out.m, tile.m + rows);
  const bool whole = StoresWhole(out, tile);
  if (whole && !out.epilogue.dual) [[likely]]
    return StoreWhole(out, tile, end, lane, sums, exit);
  if (!out.epilogue.dual) {
    return ForEachBand(tile.m, end, lane, sums, exit, [&](int m, float(&some)[16]) {
      StoreValues(out, CornerOf<false>(out, tile.batch, m, tile.n, lane), some);
    });
  }
  ForEachBand(tile.m, end, lane, sums, exit, [&](int m, float(&some)[16]) {
    const Corner<true> corner = CornerOf<true>(out, tile.batch, m, tile.n, lane);
    float values[8];
    ApplyGate(out, corner, some, values);
    if (!whole) return StoreValues(out, corner, values);
    __syncwarp();
    StoreTurned(out, values, exit.codes[0][lane]);
    __syncwarp();
    if (m + lane < end) StoreEight(out, tile.batch, m + lane, tile.n, exit.codes[0][lane]);
  });
}

}  // namespace fpemu::cuda
