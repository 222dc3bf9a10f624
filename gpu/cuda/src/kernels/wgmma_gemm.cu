// The GEMM for Hopper. A block stays on its multiprocessor and takes tile after tile. One thread
// keeps a ring of shared-memory stages full through the copy engine, and two warpgroups multiply,
// 64 rows of B each. The kernels differ only in their `Side`: how B reaches the tensor cores.
// With FP4, the blocks first widen or quantize A together, and wait until it is whole.
#include <cooperative_groups.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "kernels/wgmma_sides.cuh"
#include "kernels/wgmma_store.cuh"
#include "kernels/widen.cuh"

namespace fpemu::cuda {
namespace {

constexpr int kWarps = kMathWarps + 4;

struct Arguments {
  CUtensorMap a_map;
  CUtensorMap b_map;  // unused where B is FP4
  int a_batch_step;   // 0 to broadcast
  int b_batch_step;
  int stages;  // along K
  int ways;
  WideA wide_a;  // unused unless B is FP4
  Tiling tiling;
  Product product;
};

template <typename Side, int TileM>
struct Shared {
  static constexpr bool kSplits = Side::kFp4 && TileM <= kWgmmaLargestSplit;
  static constexpr int kStageBytes = TileM * kRowBytes + Side::kBytes;
  // With two ways, a multiple of 4: then each slot always serves the same warpgroup.
  static constexpr int kStages = (kSplits ? 128 : Side::kFp4 ? 160 : 200) * 1024 / kStageBytes;

  uint8_t stages[kStages][kStageBytes];
  Exit exits[kWarps][kSplits ? TileM / 64 : 1];
  typename Side::Queue queue;
  uint64_t full[kStages];
  uint64_t empty[kStages];
};

template <int Stages>
struct Ring {
  unsigned position = 0;  // in two laps

  __device__ int slot() const { return position % Stages; }
  __device__ uint32_t parity() const { return position / Stages; }
  __device__ void Advance(unsigned count = 1) { position = (position + count) % (2 * Stages); }
};

template <typename Side, int TileM>
__device__ void Produce(const Arguments& args, Shared<Side, TileM>& shared) {
  // Other blocks have written A with ordinary stores.
  if (Side::kFp4) asm volatile("fence.proxy.async.global;" ::: "memory");
  Ring<Shared<Side, TileM>::kStages> ring;
  for (unsigned index = blockIdx.x; index < args.tiling.count; index += gridDim.x) {
    const Tile tile = args.tiling[index];
    for (int stage = 0; stage < args.stages; ++stage, ring.Advance()) {
      const uint32_t full = SharedAddress(&shared.full[ring.slot()]);
      const uint32_t to = SharedAddress(shared.stages[ring.slot()]);
      const int k = stage * kDepth;
      Wait(SharedAddress(&shared.empty[ring.slot()]), ring.parity() ^ 1);
      ArriveAndExpect(full, sizeof shared.stages[0]);
      CopyBox(to, args.a_map, k, tile.m, tile.batch * args.a_batch_step, full);
      if constexpr (!Side::kFp4) {
        for (int row = 0; row < kWgmmaTileN; row += kGroupRows) {
          const int n = tile.n + row;
          CopyBox(to + (TileM + row) * kRowBytes, args.b_map, Side::kTransposed ? n : k,
                  Side::kTransposed ? k : n, tile.batch * args.b_batch_step, full);
        }
      }
    }
  }
}

// What one of the multiplying warps does.
template <typename Side, int TileM>
class Consumer {
 public:
  __device__ Consumer(const Arguments& args, Shared<Side, TileM>& shared, int warp)
      : args_(args),
        shared_(shared),
        warp_(warp),
        ways_(kSplits ? args.ways : 1),
        way_(ways_ == 1 ? 0 : warp / 4),
        ring_{static_cast<unsigned>(way_ * Side::kPhases)},
        side_(way_, ways_, shared.queue) {}

  __device__ void Start(unsigned index) {
    tile_ = args_.tiling[index];
    tile_.n += (warp_ - 4 * way_) * FragmentWidth(args_.product.out);
    side_.Start(args_.product, tile_);
  }

  // The first tile has been started.
  __device__ void Run() {
    const int lane = threadIdx.x % 32;
    for (unsigned index = blockIdx.x;;) {
      float sums[TileM / 2] = {};
      Sum(sums);
      Exit* exits = shared_.exits[warp_];
      if constexpr (kSplits) {
        if (ways_ == 2) {
          AddWays(sums, warp_, lane, exits, shared_.exits[warp_ ^ 4]);
          exits = shared_.exits[warp_ ^ 4];
          tile_.m += way_ * TileM / 2;
        }
      }
      StoreTile(args_.product.out, tile_, ways_ == 1 ? TileM : TileM / 2, lane, sums, *exits);
      index += gridDim.x;
      if (index >= args_.tiling.count) break;
      Start(index);
    }
    WaitForCopies<0>();
  }

 private:
  static constexpr bool kSplits = Shared<Side, TileM>::kSplits;

  __device__ void Release(int slot) {
    if (threadIdx.x % 32 == 0) Arrive(SharedAddress(&shared_.empty[slot]));
  }

  __device__ void Sum(float (&sums)[TileM / 2]) {
    float step[TileM / 2];
    auto& d = Side::kStepwise ? step : sums;
    int running = -1;  // the slot that the tensor cores may still be reading
    side_.Refill();
    int stages = args_.stages;
#pragma unroll 1
    do {
#pragma unroll
      for (int phase = 0; phase < Side::kPhases; ++phase, ring_.Advance()) {
        const uint32_t a = SharedAddress(shared_.stages[ring_.slot()]);
        const uint32_t b = a + (TileM + warp_ / 4 * kGroupRows) * kRowBytes;
        side_.Prepare(phase);
        Wait(SharedAddress(&shared_.full[ring_.slot()]), ring_.parity());
        Pin(d);
        WgmmaFence();
        side_.template Multiply<0>(d, phase, b, Swizzled(a));
        side_.template Multiply<1>(d, phase, b, Swizzled(a) + 2);
        side_.template Multiply<2>(d, phase, b, Swizzled(a) + 4);
        side_.template Multiply<3>(d, phase, b, Swizzled(a) + 6);
        WgmmaCommit();
        if (phase == Side::kPhases - 1) side_.Refill();
        WgmmaWait<Side::kStepwise ? 0 : 1>();
        if constexpr (Side::kStepwise) {
          Pin(d);
          Release(ring_.slot());
#pragma unroll
          for (int i = 0; i < TileM / 2; ++i) sums[i] = __fadd_rz(sums[i], step[i]);
        } else {
          if (phase > 0 || running >= 0) Release(running);
          running = ring_.slot();
        }
      }
      if constexpr (kSplits) ring_.Advance((ways_ - 1) * Side::kPhases);
      stages -= ways_ * Side::kPhases;
    } while (stages > 0);
    if constexpr (!Side::kStepwise) {
      WgmmaWait<0>();
      Pin(d);
      Release(running);
    }
  }

  const Arguments& args_;
  Shared<Side, TileM>& shared_;
  int warp_;
  int ways_;
  int way_;
  Ring<Shared<Side, TileM>::kStages> ring_;
  Side side_;
  Tile tile_ = {};
};

template <typename Reader>
__device__ void WidenA(const Arguments& args, int warp, Exit& exit) {
  // A small A is spread over all blocks, and there over the warps that have no B to fetch.
  const int number = (kWarps - 1 - warp) * gridDim.x + blockIdx.x;
  const auto write = [&]<typename A>(A) {
    WriteWideA<A, Reader::kShortfall>(args.product, args.wide_a, number, kWarps * gridDim.x,
                                      threadIdx.x % 32, exit.strip);
  };
  if constexpr (Reader::kE8m0) {
    if (args.product.operands == Operands::kBf16ByMxfp4) return write(QuantizingReader());
  }
  write(Reader());
}

template <typename Side, int TileM>
__global__ void __launch_bounds__(32 * kWarps, 1)
    WgmmaKernel(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) uint8_t memory[];  // the period of the swizzle
  auto& shared = *reinterpret_cast<Shared<Side, TileM>*>(memory);
  if (threadIdx.x < shared.kStages) {
    PrefetchMap(args.a_map);
    if (!Side::kFp4) PrefetchMap(args.b_map);
    InitBarrier(SharedAddress(&shared.full[threadIdx.x]), 1);
    InitBarrier(SharedAddress(&shared.empty[threadIdx.x]),
                args.ways == 1 ? kMathWarps : kMathWarps / 2);
    FenceAsyncProxy();
  }
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);  // so the compiler knows it is uniform
  const bool multiplies = warp < kMathWarps && blockIdx.x < args.tiling.count;
  Consumer<Side, TileM> consumer(args, shared, warp);
  if constexpr (Side::kFp4) {
    WidenA<typename Side::Format>(args, warp, *shared.exits[warp]);
    if (multiplies) consumer.Start(blockIdx.x);
    cooperative_groups::this_grid().sync();
  } else {
    __syncthreads();
    consumer.Start(blockIdx.x);
  }
  if (warp >= kMathWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 32 * kMathWarps) Produce(args, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    if (multiplies) consumer.Run();
  }
}

// ---- Launching

struct Inputs {
  Product product;
  Dense a;
  Dense b;
  int k = 0;  // of `a`, which for FP4 is padded
  int ways = 1;
  WideA wide_a;
};

template <typename Side, int TileM>
void Launch(const Inputs& inputs, cudaStream_t stream) {
  const auto& [product, a, b, k, ways, wide_a] = inputs;
  const Output& out = product.out;
  Arguments args = {.a_map = MapOf(a, out.batches, out.m, k, TileM),
                    .a_batch_step = a.batch_stride != 0,
                    .b_batch_step = b.batch_stride != 0,
                    .stages = CeilDiv(k, kDepth * Side::kPhases * ways) * Side::kPhases * ways,
                    .ways = ways,
                    .wide_a = wide_a,
                    .tiling = Tiling(out, TileM, kMathWarps / ways * FragmentWidth(out)),
                    .product = product};
  if constexpr (!Side::kFp4) {
    args.b_map = MapOf(b, out.batches, Side::kTransposed ? k : out.n, Side::kTransposed ? out.n : k,
                       kGroupRows);
  }
  constexpr auto kKernel = WgmmaKernel<Side, TileM>;
  constexpr int kSharedBytes = sizeof(Shared<Side, TileM>);
  Check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
        "reserving shared memory");
  // A block with no tile can still help with A. Blocks that wait for each other must all be
  // running.
  const unsigned useful =
      std::max(args.tiling.count, CeilDiv(wide_a.quads, 4 * WideA::kQuadsOfWarp));
  cudaLaunchAttribute together = {.id = cudaLaunchAttributeCooperative};
  together.val.cooperative = Side::kFp4;
  const cudaLaunchConfig_t config = {std::min<unsigned>(useful, CurrentCard().multiprocessors),
                                     32 * kWarps,
                                     kSharedBytes,
                                     stream,
                                     &together,
                                     1};
  Check(cudaLaunchKernelEx(&config, kKernel, args), "launching the wgmma kernel");
}

template <typename Side, const auto& Tiles>
void LaunchTile(int tile_m, const Inputs& inputs, cudaStream_t stream) {
  [&]<size_t... I>(std::index_sequence<I...>) {
    ((tile_m == Tiles[I] ? Launch<Side, Tiles[I]>(inputs, stream) : void()), ...);
  }
  (std::make_index_sequence<std::size(Tiles)>());
}

}  // namespace

void WgmmaFp4(const Product& product, int tile_m, int ways, Scratch& scratch) {
  constexpr int kTurn = 2 * kDepth;
  const int per_row = CeilDiv(product.k, kTurn);
  const int64_t per_batch = int64_t{per_row} * product.out.m;
  const int64_t quads = per_batch * product.out.batches;
  // 2^31 quads would not have fitted in memory.
  const WideA wide = {scratch.Take<uint4>(16 * quads), static_cast<unsigned>(quads),
                      Divisor(per_batch), Divisor(per_row)};
  const Dense a = {wide.data, int64_t{2} * kTurn * per_row, 2 * kTurn * per_batch};
  (product.operands == Operands::kNvfp4
       ? LaunchTile<RegisterSide<Nvfp4Reader>, kWgmmaFp4Tiles>
       : LaunchTile<RegisterSide<Mxfp4Reader>,
                    kWgmmaFp4Tiles>)(tile_m, {product, a, {}, kTurn * per_row, ways, wide},
                                     scratch.stream());
}

void WgmmaF16(const Dense& a, const Dense& b, bool b_transposed, int k, const Output& out,
              int tile_m, cudaStream_t stream) {
  (b_transposed
       ? LaunchTile<SharedSide<true>, kWgmmaF16Tiles>
       : LaunchTile<SharedSide<false>, kWgmmaF16Tiles>)(tile_m, {{.out = out}, a, b, k}, stream);
}

void WgmmaStepwise(const Dense& a, const Dense& b, int k, const Output& out, cudaStream_t stream) {
  Launch<StepwiseSide, 128>({{.out = out}, a, b, k}, stream);
}

}  // namespace fpemu::cuda
