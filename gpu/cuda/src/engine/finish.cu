// The engine's epilogue: the scalar definition itself, one output a thread.
#include <algorithm>

#include "engine/jobs.h"
#include "fpemu/emu/sigmoid_forms.h"
#include "tiles.cuh"

namespace fpemu::cuda {
namespace {

__device__ __noinline__ uint32_t FinishInSteps(const Epilogue& epilogue,
                                               const ActivationSteps& steps, EpilogueInputs in) {
  const float value = CombineInSteps(epilogue, *epilogue.intermediates, in, [&](float gate) {
    return SigmoidGated(epilogue.activation.slope, epilogue.form,
                        ClampedGate(epilogue.activation, gate), steps);
  });
  return Cast(epilogue.output, value, epilogue.rounding);
}

__global__ void FinishKernel(const float* sums, const float* sums2,
                             const Strided<const float> scale_a, const Strided<const float> scale_b,
                             const __grid_constant__ ActivationSteps steps,
                             const __grid_constant__ Output out, const Tiling tiling) {
  const Tile tile = tiling[blockIdx.x];
  const int n = tile.n + threadIdx.x;
  if (n >= out.n) return;
  const int end = min(tile.m + tiling.size_m, out.m);
#pragma unroll 1
  for (int m = tile.m + threadIdx.y; m < end; m += blockDim.y) {
    const int64_t at = (int64_t{tile.batch} * out.m + m) * out.n + n;
    EpilogueInputs in = {sums[at], sums2[at]};
    const auto read = [&](const Strided<const float>& from, float& value) {
      if (from.data != nullptr) value = from.data[from.Offset(tile.batch, m, n)];
    };
    read(out.alpha1, in.alpha1);
    read(out.alpha2, in.alpha2);
    read(out.alpha, in.alpha);
    read(out.bias, in.bias);
    read(scale_a, in.scale_a);
    read(scale_b, in.scale_b);
    const uint32_t code = out.epilogue.intermediates ? FinishInSteps(out.epilogue, steps, in)
                                                     : Finish(out.epilogue, in);
    const int64_t offset = out.codes.Offset(tile.batch, m, n);
    if (out.item_bytes == 2) {
      static_cast<uint16_t*>(out.codes.data)[offset] = code;
    } else {
      static_cast<uint32_t*>(out.codes.data)[offset] = code;
    }
  }
}

}  // namespace

void FinishSums(const float* sums, const float* sums2, const Strided<const float> (&scales)[2],
                const Output& out, cudaStream_t stream) {
  constexpr unsigned kThreads = 256;
  const unsigned width = std::min<unsigned>(out.n, kThreads);
  const dim3 threads = {width, kThreads / width};
  const Tiling tiling(out, 4 * threads.y, threads.x);
  const ActivationSteps steps = {.sigmoid =
                                     out.epilogue.intermediates.value_or(Intermediates()).sigmoid};
  FinishKernel<<<tiling.count, threads, 0, stream>>>(sums, sums2, scales[0], scales[1], steps, out,
                                                     tiling);
  Check(cudaGetLastError(), "launching the epilogue");
}

}  // namespace fpemu::cuda
