// Algorithm T on 16-bit numbers, by a card whose mma.sync is that very algorithm.
#include "engine/tile_kernel.cuh"

namespace fpemu::cuda {
namespace {

struct NativeHalves : NativeMethod {
  using NativeMethod::NativeMethod;
  static constexpr bool kWgmma = false;

  __device__ void Add(const Stage& stage, int /*index*/) {
    const auto add = [&](int f, auto multiply) {
      float* own = sums + 4 * f;
      float4 c = {own[0], own[1], own[2], own[3]};
#pragma unroll
      for (int j = 0; j < 4; ++j) multiply(c, j);
      own[0] = c.x, own[1] = c.y, own[2] = c.z, own[3] = c.w;
    };
    if (job.a.storage == Storage::kBf16) {
      stage.ForEachFragment<true>(add);
    } else {
      stage.ForEachFragment<false>(add);
    }
  }
};

}  // namespace

void NativeSums(const TileJob& job, cudaStream_t stream) { LaunchTiles<NativeHalves>(job, stream); }

}  // namespace fpemu::cuda
