// The block-scaled tcgen05.mma of sm_100. This kernel has run only in the simulator.
#include "hopper.cuh"
#include "launch.h"

namespace fpemu::cuda {
namespace {

constexpr int kSide = ProbeTile::kSide;
// The instruction has 128 rows, so the tile's come twice. Thread t looks after row t.
constexpr int kRows = 128;
// The columns of tensor memory: first the sums, then the scales.
constexpr int kSfaColumn = kSide;
constexpr int kSfbColumn = kSide + 16;
constexpr int kColumns = 128;

// As the instruction reads an operand without a swizzle: 16 bytes of each of 8 rows, then their
// next 16.
using RowGroup = uint32_t[2][8][4];

__device__ uint64_t DescribeRows(const RowGroup* groups) {
  constexpr uint64_t kVersion = 1;
  return SharedAddress(groups) >> 4 | uint64_t{sizeof groups[0][0]} >> 4 << 16 |
         uint64_t{sizeof groups[0]} >> 4 << 32 | kVersion << 46;
}

// The codes of the element types differ between the kinds for FP4 and the kind for FP8.
__device__ uint32_t DescribeInstruction(ProbeForm form) {
  const uint32_t a = form == ProbeForm::kMxfp8E4M3 || form == ProbeForm::kMxfp8ByMxfp4 ? 0 : 1;
  const uint32_t b = form == ProbeForm::kMxfp8ByMxfp4 ? 5 : a;
  const uint32_t has_e8m0_scales = form == ProbeForm::kNvfp4 ? 0 : 1;
  return a << 7 | b << 10 | kSide >> 3 << 17 | has_e8m0_scales << 23 | kRows >> 7 << 27;
}

// These two act on one column of the 32 lanes that the warp can reach.
__device__ void StoreColumn(uint32_t address, uint32_t word) {
  asm volatile("tcgen05.st.sync.aligned.32x32b.x1.b32 [%0], {%1};" ::"r"(address), "r"(word)
               : "memory");
}

__device__ uint32_t LoadColumn(uint32_t address) {
  uint32_t word;
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1];\ntcgen05.wait::ld.sync.aligned;"
               : "=r"(word)
               : "r"(address)
               : "memory");
  return word;
}

__device__ void MeetAcrossTensorMemory() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
  __syncthreads();
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

#define FPEMU_TENSOR_PRODUCT(kind, vector)                                        \
  asm volatile(                                                                   \
      "{ .reg .pred adds; setp.eq.b32 adds, 0, 0;\n"                              \
      "tcgen05.mma.cta_group::1.kind::" kind ".block_scale.scale_vec::" vector    \
      " [%0], %1, %2, %3, [%4], [%5], adds; }" ::"r"(sums),                       \
      "l"(DescribeRows(a)), "l"(DescribeRows(b)), "r"(DescribeInstruction(form)), \
      "r"(sums + kSfaColumn), "r"(sums + kSfbColumn)                              \
      : "memory")

__global__ void __launch_bounds__(kRows) ProbeKernel(ProbeForm form, ProbeTile* tiles) {
  __shared__ __align__(128) RowGroup a[kRows / 8], b[kSide / 8];
  __shared__ uint64_t done;
  __shared__ uint32_t allocated;
  ProbeTile& tile = tiles[blockIdx.x];
  const int t = threadIdx.x;
  for (int word = 0; word < 8; ++word) {
    a[t / 8][word / 4][t % 8][word % 4] = tile.a[t % kSide][word];
    // Beside FP8, each 16 bytes of FP4 hold 16 elements in their first 8.
    const int from = form == ProbeForm::kMxfp8ByMxfp4 ? word / 4 * 2 + word % 2 : word;
    if (t < kSide) b[t / 8][word / 4][t % 8][word % 4] = tile.b[t][from];
  }
  if (t == 0) InitBarrier(SharedAddress(&done), 1);
  __syncwarp();
  if (t < 32) {
    asm volatile(
        "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;\n"
        "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::"r"(
            SharedAddress(&allocated)),
        "n"(kColumns)
        : "memory");
  }
  FenceAsyncProxy();
  MeetAcrossTensorMemory();

  const uint32_t sums = allocated;
  const uint32_t own = sums + (t / 32 * 32 << 16);
  for (int n = 0; n < kSide; ++n) StoreColumn(own + n, tile.c[t % kSide][n]);
  // Row r has its scales in lane r mod 32 and column r / 32, in each quarter of the lanes.
  for (int i = 0; i < 4; ++i) {
    StoreColumn(own + kSfaColumn + i, tile.sfa[(32 * i + t % 32) % kSide]);
    StoreColumn(own + kSfbColumn + i, tile.sfb[(32 * i + t % 32) % kSide]);
  }
  asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory");
  MeetAcrossTensorMemory();

  if (t == 0) {
    if (form == ProbeForm::kNvfp4) {
      FPEMU_TENSOR_PRODUCT("mxf4nvf4", "4X");
    } else if (form == ProbeForm::kMxfp4) {
      FPEMU_TENSOR_PRODUCT("mxf4", "2X");
    } else {
      FPEMU_TENSOR_PRODUCT("mxf8f6f4", "1X");
    }
    asm volatile(
        "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(
            SharedAddress(&done))
        : "memory");
  }
  Wait(SharedAddress(&done), 0);
  MeetAcrossTensorMemory();
  for (int n = 0; t < kSide && n < kSide; ++n) tile.c[t][n] = LoadColumn(own + n);
  MeetAcrossTensorMemory();
  if (t < 32) {
    asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(sums), "n"(kColumns)
                 : "memory");
  }
}

}  // namespace

void ProbeTcgen05(ProbeForm form, ProbeTile* tiles, int count) {
  ProbeKernel<<<count, kRows>>>(form, tiles);
  Check(cudaGetLastError(), "launching tcgen05.mma");
}

}  // namespace fpemu::cuda
