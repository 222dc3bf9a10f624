// From the sums of a warp of the wgmma kernel to the output.
#pragma once

#include <algorithm>

#include "hopper.cuh"
#include "kernels/quick_gate.cuh"
#include "kernels/wgmma_ways.cuh"
#include "rows.cuh"
#include "store.cuh"
#include "tiles.cuh"

namespace fpemu::cuda {

// A warp's own shared memory, through which its results pass on their way out.
union Exit {
  Band sums;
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

template <int N>
__device__ void StoreWhole(const Output& out, const Tile& tile, int lane, const float (&sums)[N],
                           Exit& exit) {
  constexpr int kTogether = std::min(N / 8, 4);
  const int line = lane / 16 * 16 + lane % 8 * 2 + lane / 8 % 2;
#pragma unroll
  for (int first = 0; first < N / 8; first += kTogether) {
    if (tile.m + 16 * first >= out.m) return;
#pragma unroll
    for (int i = 0; i < kTogether; ++i)
      StoreTurned(out, sums + 8 * (first + i), exit.codes[i][line]);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const int m = tile.m + 16 * (first + i) + lane / 2;
      const uint4 codes = exit.codes[i][lane];
      if (m < out.m) StoreEight(out, tile.batch, m, tile.n + lane % 2 * 8, codes);
    }
    __syncwarp();
  }
}

// The bands of a tile that lie inside the output, where a lane has N sums.
template <int N>
__device__ int BandsOf(const Output& out, const Tile& tile) {
  return min(N / 16, (out.m - tile.m - 1) / 32 + 1);
}

// A block's place in its cluster. With several ways, a warp's sums have gone to the inboxes.
struct Way {
  int index = 0;
  int count = 1;
  const Band* inbox = nullptr;
};

// Calls store(m, totals) for each band that this warp finishes. Registers cannot be indexed, so
// even with one way the sums pass through shared memory to one copy of the epilogue.
template <int N, typename Store>
__device__ void ForEachBand(const Output& out, const Tile& tile, int lane, const float (&sums)[N],
                            Exit& exit, const Way& way, Store store) {
  const int bands = BandsOf<N>(out, tile);
#pragma unroll 1
  for (int band = way.index; band < bands; band += way.count) {
    if (way.count == 1)
      ForEachFour(sums, band, [&](int f, float4 four) { exit.sums[f][lane] = four; });
    alignas(16) float totals[16];
    AddBands(way.count == 1 ? &exit.sums : way.inbox + band - way.index, way.count, lane,
             reinterpret_cast<float4*>(totals));
    __syncwarp();
    store(tile.m + 32 * band, totals);
    __syncwarp();
  }
}

// StoreWhole for one band of the dual GEMM.
__device__ inline void StoreGated(const Output& out, const Tile& tile, int lane,
                                  const float (&sums)[16], Exit& exit) {
  float gates[8];
  float ups[8];
#pragma unroll
  for (int i = 0; i < 8; ++i)
    gates[i] = sums[i / 2 * 4 + i % 2], ups[i] = sums[i / 2 * 4 + i % 2 + 2];
  if (out.alpha1.data != nullptr || out.alpha2.data != nullptr) {
    const Corner<true> corner = CornerOf<true>(out, tile.batch, tile.m, tile.n, lane);
    float alphas[2][8];
    corner.Read(out.alpha1, 1, alphas[0]);
    corner.Read(out.alpha2, 1, alphas[1]);
#pragma unroll
    for (int i = 0; i < 8; ++i) gates[i] *= alphas[0][i], ups[i] *= alphas[1][i];
  }
  const uint4 codes = GatedCodes(out, gates, ups);
  __syncwarp();
  StoreMatrices<true>(SharedAddress(&exit.codes[0][lane]), codes);
  __syncwarp();
  if (tile.m + lane < out.m)
    StoreEight(out, tile.batch, tile.m + lane, tile.n, exit.codes[0][lane]);
}

template <bool MayBeDual, int N>
__device__ void StoreTile(const Output& out, const Tile& tile, int lane, const float (&sums)[N],
                          Exit& exit, const Way& way) {
  const bool dual = MayBeDual && out.epilogue.dual;
  const bool whole = StoresWhole(out, tile);
  if (whole && !dual && way.count == 1) [[likely]]
    return StoreWhole(out, tile, lane, sums, exit);
  if (whole && dual) {
    return ForEachBand(out, tile, lane, sums, exit, way, [&](int m, float(&totals)[16]) {
      StoreGated(out, {tile.batch, m, tile.n}, lane, totals, exit);
    });
  }
  ForEachBand(out, tile, lane, sums, exit, way, [&](int m, float(&totals)[16]) {
    if (whole) return StoreWhole(out, {tile.batch, m, tile.n}, lane, totals, exit);
    if constexpr (MayBeDual) {
      StoreFragments(out, tile.batch, m, tile.n, lane, totals);
    } else {
      StoreValues(out, CornerOf<false>(out, tile.batch, m, tile.n, lane), totals);
    }
  });
}

}  // namespace fpemu::cuda
