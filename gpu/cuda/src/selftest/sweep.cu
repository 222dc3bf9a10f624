#include "fpemu/formats/approximate.h"
#include "runtime.h"
#include "selftest/sweep.h"

namespace fpemu::cuda {
namespace {

constexpr uint32_t kThreads = 256;
constexpr uint32_t kInputsPerThread = 4096;

__device__ bool Same(float x, float y) { return __float_as_uint(x) == __float_as_uint(y); }

__device__ bool Agrees(int instruction, float x) {
  float y = 0;
  switch (instruction) {
    case 0:
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
      return Same(y, approximate::Rcp(x));
    case 1:
      asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
      return Same(y, approximate::Rsqrt(x));
    case 2:
      asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
      return Same(y, approximate::Sqrt(x));
    case 3:
      asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
      return Same(y, approximate::Ex2(x));
    case 4:
      asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
      return Same(y, approximate::Lg2(x));
    case 5:
      asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
      return Same(y, approximate::Tanh(x));
    case 6:
      asm("sin.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
      return Same(y, approximate::Sin(x));
    case 7:
      asm("cos.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
      return Same(y, approximate::Cos(x));
    default:
      return false;
  }
}

__global__ void CompareAll(int instruction, Sweep* sweep) {
  const uint32_t first = (blockIdx.x * kThreads + threadIdx.x) * kInputsPerThread;
  uint32_t mismatches = 0;
  for (uint32_t i = 0; i < kInputsPerThread; ++i) {
    if (!Agrees(instruction, __uint_as_float(first + i)) && mismatches++ == 0)
      atomicMin(&sweep->first_mismatch, first + i);
  }
  atomicAdd(&sweep->compared, kInputsPerThread);
  atomicAdd(&sweep->mismatches, mismatches);
}

}  // namespace

Sweep SweepInstruction(int instruction) {
  constexpr auto kBlocks = static_cast<unsigned>((1ULL << 32) / kThreads / kInputsPerThread);
  Scratch scratch(nullptr);
  Sweep sweep;
  auto* on_device = scratch.Take<Sweep>(1);
  Check(cudaMemcpy(on_device, &sweep, sizeof sweep, cudaMemcpyHostToDevice), "starting a sweep");
  CompareAll<<<kBlocks, kThreads>>>(instruction, on_device);
  Check(cudaGetLastError(), "starting a sweep");
  Check(cudaMemcpy(&sweep, on_device, sizeof sweep, cudaMemcpyDeviceToHost), "sweeping");
  return sweep;
}

}  // namespace fpemu::cuda
