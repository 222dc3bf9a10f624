#include "hopper.cuh"
#include "selftest/probe.cuh"

namespace fpemu::cuda {
namespace {

// `tail` is the flag that only 16-bit types have, for a transposed B.
#define FPEMU_WGMMA_PROBE(form, operands, tail)                                      \
  "wgmma.fence.sync.aligned;\nwgmma.mma_async.sync.aligned.m64n8k" form " " operands \
  ", 1, 1, 1" tail ";\nwgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;"

#define FPEMU_TO_F32(depth, types, tail)                                                      \
  asm volatile(                                                                               \
      FPEMU_WGMMA_PROBE(#depth ".f32." types, "{%0, %1, %2, %3}, {%4, %5, %6, %7}, %8", tail) \
      : "+r"(f.d[0]), "+r"(f.d[1]), "+r"(f.d[2]), "+r"(f.d[3])                                \
      : "r"(f.a[0]), "r"(f.a[1]), "r"(f.a[2]), "r"(f.a[3]), "l"(b)                            \
      : "memory")

#define FPEMU_TO_F16(depth, types, tail)                                                         \
  f.InHalves([&](uint32_t& upper, uint32_t& lower) {                                             \
    asm volatile(FPEMU_WGMMA_PROBE(#depth ".f16." types, "{%0, %1}, {%2, %3, %4, %5}, %6", tail) \
                 : "+r"(upper), "+r"(lower)                                                      \
                 : "r"(f.a[0]), "r"(f.a[1]), "r"(f.a[2]), "r"(f.a[3]), "l"(b)                    \
                 : "memory");                                                                    \
  })

__global__ void __launch_bounds__(128) ProbeKernel(ProbeForm form, ProbeTile* tiles) {
  // As wgmma reads it without a swizzle: 16 bytes of each of 8 rows, then their next 16.
  __shared__ __align__(128) uint32_t shared[ProbeTile::kSide / 8][2][8][4];
  ProbeTile& tile = tiles[blockIdx.x];
  for (int i = threadIdx.x; i < ProbeTile::kSide * 8; i += 128) {
    shared[i / 64][i / 4 % 2][i / 8 % 8][i % 4] = tile.b[i / 8][i % 8];
  }
  FenceAsyncProxy();
  __syncthreads();
  ForEachFragment(tile, [&](Fragment& f, int n) {
    const uint64_t b = Describe(SharedAddress(shared[n / 8]), sizeof shared[0][0], false);
    if (form == ProbeForm::kF16) FPEMU_TO_F32(16, "f16.f16", ", 0");
    if (form == ProbeForm::kF16ToF16) FPEMU_TO_F16(16, "f16.f16", ", 0");
    if (form == ProbeForm::kBf16) FPEMU_TO_F32(16, "bf16.bf16", ", 0");
    if (form == ProbeForm::kTf32) FPEMU_TO_F32(8, "tf32.tf32", "");
    if (form == ProbeForm::kE4M3) FPEMU_TO_F32(32, "e4m3.e4m3", "");
    if (form == ProbeForm::kE4M3ToF16) FPEMU_TO_F16(32, "e4m3.e4m3", "");
    if (form == ProbeForm::kE5M2) FPEMU_TO_F32(32, "e5m2.e5m2", "");
    if (form == ProbeForm::kE5M2ToF16) FPEMU_TO_F16(32, "e5m2.e5m2", "");
    if (form == ProbeForm::kMixed) FPEMU_TO_F32(32, "e4m3.e5m2", "");
    if (form == ProbeForm::kMixedToF16) FPEMU_TO_F16(32, "e4m3.e5m2", "");
  });
}

}  // namespace

void ProbeWgmma(ProbeForm form, ProbeTile* tiles, int count) {
  ProbeKernel<<<count, 128>>>(form, tiles);
  Check(cudaGetLastError(), "launching wgmma");
}

}  // namespace fpemu::cuda
