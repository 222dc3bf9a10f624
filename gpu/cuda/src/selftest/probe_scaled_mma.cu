// The block-scaled mma.sync of sm_120. This kernel has run only in the simulator.
#include "selftest/probe.cuh"

namespace fpemu::cuda {
namespace {

// Every selector is 0: the scales start at byte 0, in the first lanes of each group of four.
#define FPEMU_SCALED(shape, kind, vector, types, scale)                                           \
  asm volatile("mma.sync.aligned." shape ".row.col.kind::" kind ".block_scale.scale_vec::" vector \
               ".f32." types ".f32." scale                                                        \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, 0}, "   \
               "%11, {0, 0};"                                                                     \
               : "+r"(f.d[0]), "+r"(f.d[1]), "+r"(f.d[2]), "+r"(f.d[3])                           \
               : "r"(f.a[0]), "r"(f.a[1]), "r"(f.a[2]), "r"(f.a[3]), "r"(b[0]), "r"(b[1]),        \
                 "r"(sfa), "r"(sfb))

// Beside FP8, each FP4 element lies in bits 2 to 5 of a byte of its own. These are four of a row.
__device__ uint32_t InBytes(const uint32_t (&row)[8], int first) {
  uint32_t bytes = 0;
  for (int i = 0; i < 4; ++i) bytes |= (row[first / 8] >> 4 * (first % 8 + i) & 15) << (8 * i + 2);
  return bytes;
}

__global__ void ProbeKernel(ProbeForm form, ProbeTile* tiles) {
  ProbeTile& tile = tiles[blockIdx.x];
  const int group = threadIdx.x % 32 / 4;
  const int place = threadIdx.x % 4;
  const uint32_t sfa = tile.sfa[threadIdx.x / 32 * 16 + place % 2 * 8 + group];
  ForEachFragment(tile, [&](Fragment& f, int n) {
    const uint32_t sfb = tile.sfb[n + group];
    uint32_t b[2];
    for (int i = 0; i < 2; ++i) {
      b[i] = form == ProbeForm::kMxfp8ByMxfp4 ? InBytes(tile.b[n + group], 16 * i + 4 * place)
                                              : tile.b[n + group][4 * i + place];
    }
    if (form == ProbeForm::kNvfp4) FPEMU_SCALED("m16n8k64", "mxf4nvf4", "4X", "e2m1.e2m1", "ue4m3");
    if (form == ProbeForm::kMxfp4) FPEMU_SCALED("m16n8k64", "mxf4", "2X", "e2m1.e2m1", "ue8m0");
    if (form == ProbeForm::kMxfp8E4M3)
      FPEMU_SCALED("m16n8k32", "mxf8f6f4", "1X", "e4m3.e4m3", "ue8m0");
    if (form == ProbeForm::kMxfp8E5M2)
      FPEMU_SCALED("m16n8k32", "mxf8f6f4", "1X", "e5m2.e5m2", "ue8m0");
    if (form == ProbeForm::kMxfp8ByMxfp4)
      FPEMU_SCALED("m16n8k32", "mxf8f6f4", "1X", "e4m3.e2m1", "ue8m0");
  });
}

}  // namespace

void ProbeScaledMma(ProbeForm form, ProbeTile* tiles, int count) {
  ProbeKernel<<<count, 128>>>(form, tiles);
  Check(cudaGetLastError(), "launching a block-scaled mma.sync");
}

}  // namespace fpemu::cuda
