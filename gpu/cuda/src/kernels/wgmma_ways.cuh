// How the warps of the wgmma kernel that have taken turns along K bring their partial sums
// together.
#pragma once

#include <algorithm>

#include "hopper.cuh"
#include "launch.h"

namespace fpemu::cuda {

// A band is 32 rows of a warp's sums, 16 in each lane.
using Band = float4[4][32];

// Calls put(f, four) for the lane's sums of a band.
template <int N, typename Put>
__device__ void ForEachFour(const float (&sums)[N], int band, Put put) {
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    if (i / 16 == band) put(i / 4 % 4, float4{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
  }
}

// In a paired tile, warps w and w + 4 hold partial sums of the same outputs. They swap halves
// through shared memory, so that w gets the totals of the upper rows and w + 4 those of the lower.
// Afterwards a warp may reuse `other`, since no other warp reads that memory.
template <int N, typename Memory>
__device__ void AddPair(const float (&sums)[2 * N], int warp, int lane, Memory* own,
                        const Memory* other, float (&totals)[N]) {
  const auto meet = [&] { asm volatile("bar.sync %0, 64;" ::"r"(1 + warp % 4) : "memory"); };
  float given[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    totals[i] = warp < 4 ? sums[i] : sums[N + i];
    given[i] = warp < 4 ? sums[N + i] : sums[i];
  }
  meet();
#pragma unroll
  for (int band = 0; band < N / 16; ++band)
    ForEachFour(given, band, [&](int f, float4 four) { own[band].sums[f][lane] = four; });
  meet();
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    const float4 more = other[i / 16].sums[i / 4 % 4][lane];
    totals[i] += more.x, totals[i + 1] += more.y, totals[i + 2] += more.z, totals[i + 3] += more.w;
  }
  __syncwarp();
}

// The blocks of a cluster take turns with finishing the bands. A warp's inbox gets the partial sums
// of its first band from each way, then those of its second, and so on. This many bands fit in it.
constexpr int InboxSize(int tile_m, int most_ways) {
  int size = 0;
  for (int ways = 1; ways <= most_ways; ++ways)
    size = std::max(size, CeilDiv(tile_m / 32, ways) * ways);
  return size;
}

// Deals out the first `bands` bands, and waits until this warp's inbox is complete. The same warp
// of each block has its inbox and its barrier at the same places.
template <int N>
__device__ void ExchangeBands(const float (&sums)[N], int bands, int way, int ways, int lane,
                              Band* inbox, uint32_t barrier, uint32_t parity) {
  int owner = 0;
  int expected = 0;
  Band* to = inbox + way;
#pragma unroll
  for (int band = 0; band < N / 16; ++band) {
    if (band >= bands) break;
    if (owner == way) {
      ForEachFour(sums, band, [&](int f, float4 four) { (*to)[f][lane] = four; });
      expected += (ways - 1) * sizeof(Band);
    } else {
      const uint32_t there = InBlock(owner, SharedAddress(&(*to)[0][lane]));
      ForEachFour(sums, band, [&](int f, float4 four) {
        Send(there + f * sizeof(*to)[0], four, InBlock(owner, barrier));
      });
    }
    if (++owner == ways) owner = 0, to += ways;
  }
  if (lane == 0) ArriveAndExpect(barrier, expected);
  WaitForSenders(barrier, parity);
}

// Adds `ways` bands in order.
__device__ inline void AddBands(const Band* partials, int ways, int lane, float4* totals) {
#pragma unroll
  for (int f = 0; f < 4; ++f) totals[f] = partials[0][f][lane];
#pragma unroll 1
  for (int way = 1; way < ways; ++way) {
#pragma unroll
    for (int f = 0; f < 4; ++f) {
      const float4 more = partials[way][f][lane];
      totals[f].x += more.x, totals[f].y += more.y, totals[f].z += more.z, totals[f].w += more.w;
    }
  }
}

}  // namespace fpemu::cuda
