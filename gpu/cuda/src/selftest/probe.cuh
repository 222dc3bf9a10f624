// Moves a ProbeTile through a matrix instruction. mma.sync and wgmma lay out their fragments alike
// for every type, if one counts in 32-bit words.
#pragma once

#include "launch.h"

namespace fpemu::cuda {

// A lane's share of 16 x 8 outputs, and of the rows of A for them.
struct Fragment {
  uint32_t a[4];
  uint32_t d[4];  // the codes of C, and then of the result

  // With an f16 accumulator, two codes share a register.
  template <typename Instruction>
  __device__ void InHalves(Instruction instruction) {
    uint32_t upper = d[0] | d[1] << 16;
    uint32_t lower = d[2] | d[3] << 16;
    instruction(upper, lower);
    d[0] = upper & 0xFFFF, d[1] = upper >> 16, d[2] = lower & 0xFFFF, d[3] = lower >> 16;
  }
};

// For a block of four warps. Calls run(fragment, first column).
template <typename Run>
__device__ void ForEachFragment(ProbeTile& tile, Run run) {
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const int word = threadIdx.x % 4;
#pragma unroll 1
  for (int n = 0; n < ProbeTile::kSide; n += 8) {
    const auto c = [&](int i) -> uint32_t& {
      return tile.c[row + i / 2 * 8][n + 2 * word + i % 2];
    };
    Fragment fragment;
    for (int i = 0; i < 4; ++i) {
      fragment.a[i] = tile.a[row + i % 2 * 8][word + i / 2 * 4];
      fragment.d[i] = c(i);
    }
    run(fragment, n);
    for (int i = 0; i < 4; ++i) c(i) = fragment.d[i];
  }
}

}  // namespace fpemu::cuda
