// Hopper's 13-bit sums of FP8, which only wgmma has.
#include "engine/tile_kernel.cuh"

namespace fpemu::cuda {
namespace {

#define FPEMU_FP8_STEP(types)                                                     \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.f32." types " {" FPEMU_S64 \
               "}, %32, %33, 1, 1, 1;"                                            \
               : FPEMU_D64                                                        \
               : "l"(a + 2 * j), "l"(b + 2 * j))

enum class Fp8Pair : uint8_t { kE4M3, kE5M2, kMixed };

template <Fp8Pair Pair>
struct NativeFp8 : NativeMethod {
  using NativeMethod::NativeMethod;
  static constexpr bool kWgmma = true;

  __device__ void Add(const Stage& stage, int /*index*/) {
    const uint64_t a = Describe(stage.a, 8 * kStageBytes, true);
    const uint64_t b = Describe(stage.b, 8 * kStageBytes, true);
    auto& d = sums;
    Pin(d);
    WgmmaFence();
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if constexpr (Pair == Fp8Pair::kE4M3) FPEMU_FP8_STEP("e4m3.e4m3");
      if constexpr (Pair == Fp8Pair::kE5M2) FPEMU_FP8_STEP("e5m2.e5m2");
      if constexpr (Pair == Fp8Pair::kMixed) FPEMU_FP8_STEP("e4m3.e5m2");
    }
    WgmmaCommit();
    WgmmaWait<0>();
    Pin(d);
  }
};

}  // namespace

void NativeFp8Sums(const TileJob& job, cudaStream_t stream) {
  const Datapath& datapath = job.datapath;
  const auto launch = datapath.a.format != datapath.b.format
                          ? LaunchTiles<NativeFp8<Fp8Pair::kMixed>>
                      : datapath.a.format.element == kE4M3 ? LaunchTiles<NativeFp8<Fp8Pair::kE4M3>>
                                                           : LaunchTiles<NativeFp8<Fp8Pair::kE5M2>>;
  launch(job, stream);
}

}  // namespace fpemu::cuda
