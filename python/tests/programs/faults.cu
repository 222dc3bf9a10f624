// Each kernel is right until the program's argument names its fault. The comment at the end of a
// line says which fault is reported there.
#include <cassert>
#include <cstdint>
#include <cstring>

__global__ void Reverse(int* data, bool meets) {
  __shared__ int staged[64];
  staged[threadIdx.x] = data[threadIdx.x];  // barrier
  if (meets) __syncthreads();
  data[threadIdx.x] = staged[63 - threadIdx.x];  // barrier
}

#define SPIN "{ .reg .pred p; W: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra W; }"

__device__ void Wait(uint32_t barrier) {
  asm volatile(SPIN ::"r"(barrier) : "memory");  // deadlock
}

__global__ void Fetch(int* data, int expected, bool waits) {
  __shared__ __align__(16) int staged[64];
  __shared__ uint64_t arrived;
  const uint32_t barrier = __cvta_generic_to_shared(&arrived);
  if (threadIdx.x == 0) {
    asm volatile(
        "mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;\n"
        "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%2], [%3], 256, "
        "[%0];" ::"r"(barrier),
        "r"(expected), "r"(uint32_t(__cvta_generic_to_shared(staged))), "l"(data)
        : "memory");
  }
  __syncthreads();
  if (waits) Wait(barrier);
  data[64 + threadIdx.x] = staged[threadIdx.x];  // wait
}

__device__ __noinline__ void Put(int* data, int at) {
  data[at] = at;  // overrun stale
}

__global__ void Fill(int* data, int count) {
  assert(count > 0);  // assertion
  if (threadIdx.x < count) Put(data, threadIdx.x);
}

__global__ void Gather(int* data, int written, int shift) {
  __shared__ int staged[64];
  if (threadIdx.x < written) staged[threadIdx.x] = 1;
  __syncthreads();
  const int own = staged[threadIdx.x + shift];  // shared-overrun
  data[threadIdx.x] = own;                      // unwritten
}

__global__ void Pairs(int* data, int first) {
  reinterpret_cast<int2*>(data + first)[threadIdx.x] = {1, 2};  // misaligned
}

__global__ void Follow(volatile int* flag, int raised) {
  if (blockIdx.x == 1) *flag = raised;
  while (*flag != 1) continue;  // spin
}

int main(int count, char** words) {
  const auto has = [&](const char* fault) { return count > 1 && strcmp(words[1], fault) == 0; };
  int* data;
  int* other;
  cudaMalloc(&data, 128 * sizeof(int));
  cudaMalloc(&other, 128 * sizeof(int));
  if (has("stale")) cudaFree(other);
  Fill<<<1, 256>>>(data, has("overrun") ? 129 : has("assertion") ? 0 : 128);
  Fill<<<1, 128>>>(other, 128);
  Reverse<<<1, 64>>>(data, !has("barrier"));
  Fetch<<<1, 64>>>(data, has("deadlock") ? 512 : 256, !has("wait"));
  Gather<<<1, 64>>>(data, has("unwritten") ? 63 : 64, has("shared-overrun") ? 1 : 0);
  Pairs<<<1, 32>>>(data, has("misaligned") ? 1 : 2);
  Follow<<<2, 1>>>(data + 100, has("spin") ? 2 : 1);
  if (has("graph")) cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeGlobal);
  return has("status") ? 7 : 0;
}
