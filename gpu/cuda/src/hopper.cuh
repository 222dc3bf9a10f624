// Hopper's own instructions: barriers in shared memory, the copy engine and wgmma. Addresses of
// shared memory are 32-bit.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace fpemu::cuda {

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ inline void InitBarrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void Arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void ArriveAndExpect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Until the phase of this parity is over.
__device__ inline void Wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred over;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
      "@!over bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Lets the copy engine and wgmma see this thread's writes to shared memory.
__device__ inline void FenceAsyncProxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void PrefetchMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

__device__ inline void CopyBox(uint32_t to, const CUtensorMap& map, int column, int row, int batch,
                               uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(batch), "r"(barrier)
      : "memory");
}

// Starts to copy Size bytes into shared memory, or zeros unless `inside`.
template <int Size>
__device__ void Copy(void* to, const void* from, bool inside) {
#define FPEMU_COPY(cache)                                                                     \
  asm volatile(                                                                               \
      "{ .reg .pred outside; setp.eq.u32 outside, %3, 0;\n"                                   \
      "cp.async." cache ".shared.global [%0], [%1], %2, outside; }" ::"r"(SharedAddress(to)), \
      "l"(from), "n"(Size), "r"(int{inside})                                                  \
      : "memory")
  if constexpr (Size == 16) {
    FPEMU_COPY("cg");
  } else {
    FPEMU_COPY("ca");
  }
#undef FPEMU_COPY
}

// Until at most `Pending` of this thread's committed groups of such copies are under way.
template <int Pending>
__device__ void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// A barrier for all threads of a cluster that have not ended. It publishes no stores, so it need
// not wait for any.
__device__ inline void MeetCluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// After the next MeetCluster, other blocks may use the barriers that this thread has initialised.
__device__ inline void PublishBarriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// The same place in the shared memory of the cluster's block number `rank`.
__device__ inline uint32_t InBlock(int rank, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Stores into another block. `barrier`, which is in that block too, counts the bytes.
__device__ inline void Send(uint32_t to, const float4& four, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
      "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
      "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w), "r"(barrier)
      : "memory");
}

// Until the phase of this parity is over, in which other blocks have sent.
__device__ inline void WaitForSenders(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred over;\n"
      "again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 over, [%0], %1;\n"
      "@!over bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Four matrices of 8 x 8 numbers of 16 bits. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool Transposed>
__device__ void StoreMatrices(uint32_t row, const uint4& pairs) {
#define FPEMU_STMATRIX(form)                                          \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" form                   \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),      \
               "r"(pairs.x), "r"(pairs.y), "r"(pairs.z), "r"(pairs.w) \
               : "memory")
  if constexpr (Transposed) {
    FPEMU_STMATRIX(".trans");
  } else {
    FPEMU_STMATRIX("");
  }
#undef FPEMU_STMATRIX
}

// For wgmma: a matrix whose groups of 8 rows, or of 16 bytes along K, are `stride` bytes apart.
__device__ inline uint64_t Describe(uint32_t address, uint64_t stride, bool swizzled_128) {
  return address >> 4 | stride >> 4 << 16 | stride >> 4 << 32 | uint64_t{swizzled_128} << 62;
}

__device__ inline void WgmmaFence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void WgmmaCommit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Until at most `Pending` of the committed groups are still running.
template <int Pending>
__device__ void WgmmaWait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving a use of these registers across a fence or a wait.
template <int N>
__device__ void Pin(float (&registers)[N]) {
#pragma unroll
  for (float& value : registers) asm volatile("" : "+f"(value)::"memory");
}

// d = wide * narrow^T + (accumulate ? d : 0), for 64 x N x 16, where d has N / 2 floats a thread.
template <int N>
struct Wgmma;

// PTX wants every register by number. FPEMU_D<N> are the operands and FPEMU_S<N> their numbers.
// clang-format off
#define FPEMU_D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define FPEMU_D16(i) FPEMU_D4(i), FPEMU_D4(i + 4), FPEMU_D4(i + 8), FPEMU_D4(i + 12)
#define FPEMU_D64 FPEMU_D16(0), FPEMU_D16(16)
#define FPEMU_D128 FPEMU_D64, FPEMU_D16(32), FPEMU_D16(48)
#define FPEMU_D192 FPEMU_D128, FPEMU_D16(64), FPEMU_D16(80)
#define FPEMU_D256 FPEMU_D192, FPEMU_D16(96), FPEMU_D16(112)
#define FPEMU_TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define FPEMU_S30 FPEMU_TEN() FPEMU_TEN(1) FPEMU_TEN(2)
#define FPEMU_S60 FPEMU_S30 FPEMU_TEN(3) FPEMU_TEN(4) FPEMU_TEN(5)
#define FPEMU_S90 FPEMU_S60 FPEMU_TEN(6) FPEMU_TEN(7) FPEMU_TEN(8)
#define FPEMU_S64 FPEMU_S30 "%30,%31"
#define FPEMU_S128 FPEMU_S60 "%60,%61,%62,%63"
#define FPEMU_S192 FPEMU_S90 "%90,%91,%92,%93,%94,%95"
#define FPEMU_S256 FPEMU_S90 FPEMU_TEN(9) FPEMU_TEN(10) FPEMU_TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127"
#define FPEMU_HEAD(N, type) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type " {" FPEMU_S##N "}, "

// i0 to i5 are the numbers of the operands that follow d.
#define FPEMU_WGMMA(N, i0, i1, i2, i3, i4, i5)                                                     \
  template <>                                                                                      \
  struct Wgmma<N> {                                                                                \
    template <bool Accumulate>                                                                     \
    __device__ static void Bf16(float (&d)[N / 2], const uint32_t (&wide)[4], uint64_t narrow) {   \
      asm volatile(FPEMU_HEAD(N, "bf16") "{%" #i0 ",%" #i1 ",%" #i2 ",%" #i3 "}, %" #i4 ", %" #i5  \
                   ", 1, 1, 0;" : FPEMU_D##N : "r"(wide[0]), "r"(wide[1]), "r"(wide[2]),           \
                   "r"(wide[3]), "l"(narrow), "n"(int{Accumulate}));                               \
    }                                                                                              \
    template <bool Accumulate>                                                                     \
    __device__ static void Bf16(float (&d)[N / 2], uint64_t wide, uint64_t narrow) {               \
      asm volatile(FPEMU_HEAD(N, "bf16") "%" #i0 ", %" #i1 ", %" #i2 ", 1, 1, 0, 0;"               \
                   : FPEMU_D##N : "l"(wide), "l"(narrow), "n"(int{Accumulate}));                   \
    }                                                                                              \
    template <bool Transposed>                                                                     \
    __device__ static void F16(float (&d)[N / 2], uint64_t wide, uint64_t narrow) {                \
      asm volatile(FPEMU_HEAD(N, "f16") "%" #i0 ", %" #i1 ", 1, 1, 1, %" #i2 ", 0;"                \
                   : FPEMU_D##N : "l"(wide), "l"(narrow), "n"(int{Transposed}));                   \
    }                                                                                              \
  };

FPEMU_WGMMA(64, 32, 33, 34, 35, 36, 37)
FPEMU_WGMMA(128, 64, 65, 66, 67, 68, 69)
FPEMU_WGMMA(192, 96, 97, 98, 99, 100, 101)
FPEMU_WGMMA(256, 128, 129, 130, 131, 132, 133)
// clang-format on

}  // namespace fpemu::cuda
