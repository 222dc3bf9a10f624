#include "selftest/probe.cuh"

namespace fpemu::cuda {
namespace {

#define FPEMU_TO_F32(depth, types)                                                    \
  asm volatile("mma.sync.aligned.m16n8k" #depth ".row.col.f32." types                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+r"(f.d[0]), "+r"(f.d[1]), "+r"(f.d[2]), "+r"(f.d[3])               \
               : "r"(f.a[0]), "r"(f.a[1]), "r"(f.a[2]), "r"(f.a[3]), "r"(b[0]), "r"(b[4]))

#define FPEMU_TO_F16(depth, types)                                                            \
  f.InHalves([&](uint32_t& upper, uint32_t& lower) {                                          \
    asm volatile("mma.sync.aligned.m16n8k" #depth ".row.col.f16." types                       \
                 ".f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"                       \
                 : "+r"(upper), "+r"(lower)                                                   \
                 : "r"(f.a[0]), "r"(f.a[1]), "r"(f.a[2]), "r"(f.a[3]), "r"(b[0]), "r"(b[4])); \
  })

__global__ void ProbeKernel(ProbeForm form, ProbeTile* tiles) {
  ProbeTile& tile = tiles[blockIdx.x];
  ForEachFragment(tile, [&](Fragment& f, int n) {
    const uint32_t* b = &tile.b[n + threadIdx.x % 32 / 4][threadIdx.x % 4];
    if (form == ProbeForm::kF16Depth8) {
      asm volatile(
          "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
          "{%0, %1, %2, %3};"
          : "+r"(f.d[0]), "+r"(f.d[1]), "+r"(f.d[2]), "+r"(f.d[3])
          : "r"(f.a[0]), "r"(f.a[1]), "r"(b[0]));
    }
#if __CUDA_ARCH__ >= 800
    if (form == ProbeForm::kF16) FPEMU_TO_F32(16, "f16.f16");
    if (form == ProbeForm::kF16ToF16) FPEMU_TO_F16(16, "f16.f16");
    if (form == ProbeForm::kBf16) FPEMU_TO_F32(16, "bf16.bf16");
    if (form == ProbeForm::kTf32) FPEMU_TO_F32(8, "tf32.tf32");
#endif
#if __CUDA_ARCH__ >= 890
    if (form == ProbeForm::kE4M3) FPEMU_TO_F32(32, "e4m3.e4m3");
    if (form == ProbeForm::kE4M3ToF16) FPEMU_TO_F16(32, "e4m3.e4m3");
    if (form == ProbeForm::kE5M2) FPEMU_TO_F32(32, "e5m2.e5m2");
    if (form == ProbeForm::kE5M2ToF16) FPEMU_TO_F16(32, "e5m2.e5m2");
    if (form == ProbeForm::kMixed) FPEMU_TO_F32(32, "e4m3.e5m2");
    if (form == ProbeForm::kMixedToF16) FPEMU_TO_F16(32, "e4m3.e5m2");
#endif
  });
}

}  // namespace

void ProbeMma(ProbeForm form, ProbeTile* tiles, int count) {
  ProbeKernel<<<count, 128>>>(form, tiles);
  Check(cudaGetLastError(), "launching mma.sync");
}

}  // namespace fpemu::cuda
