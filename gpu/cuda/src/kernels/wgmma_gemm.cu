// The GEMM for Hopper. A block stays on its multiprocessor and takes tile after tile. One thread
// keeps a ring of shared-memory stages full through the copy engine, and two or three warpgroups
// multiply, 64 rows of B each. The kernels differ only in their `Side`: how B reaches the tensor
// cores. With FP4, the blocks first widen or quantize A together, and wait until it is whole. Where
// FP4 has too few tiles, two warpgroups or the blocks of a cluster take turns along K.
#include <cooperative_groups.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <stdexcept>
#include <utility>

#include "kernels/wgmma_sides.cuh"
#include "kernels/wgmma_store.cuh"
#include "kernels/widen.cuh"

namespace fpemu::cuda {
namespace {

template <typename Side>
constexpr int kWarps = Side::kMathWarps + 4;

struct Arguments {
  CUtensorMap a_map;
  CUtensorMap b_map;  // unused where B is FP4
  int a_batch_step;   // 0 to broadcast
  int b_batch_step;
  int turns;     // along K
  int blocks;    // of a cluster
  WideA wide_a;  // unused unless B is FP4
  Tiling tiling;
  Product product;
};

template <typename Side, int TileM>
struct Shared {
  // A stage holds a whole turn, unless a warpgroup would then have too few.
  static constexpr int kPhasesOfStage = TileM <= 128 && !Side::kPaired ? Side::kPhases : 1;
  static constexpr int kBoxBytes = TileM * kRowBytes;
  static constexpr int kStageBytes = kPhasesOfStage * kBoxBytes + Side::kBytes;
  // For a paired tile, a multiple of 4: then each slot always serves the same warpgroup.
  static constexpr int kKibibytes = !Side::kFp4                             ? 200
                                    : Side::kPaired || Side::kMathWarps > 8 ? 128
                                                                            : 160;
  static constexpr int kStages = kKibibytes * 1024 / kStageBytes;

  union {
    uint8_t stages[kStages][kStageBytes];
    Band inboxes[Side::kMathWarps][InboxSize(TileM, Side::kMostBlocks)];  // once a tile is summed
  };
  Exit exits[kWarps<Side>][Side::kPaired ? TileM / 64 : 1];
  typename Side::Queue queue;
  uint64_t full[kStages];
  uint64_t empty[kStages];
  uint64_t received[Side::kMathWarps];
};

// A block's part in the work: every `blocks`-th turn of every `step`-th tile.
template <typename Side>
struct Share {
  __device__ explicit Share(const Arguments& args) {
    if constexpr (Side::kMostBlocks > 1) {
      blocks = args.blocks;
      asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(first_turn));
      asm("mov.u32 %0, %%clusterid.x;" : "=r"(first_tile));
      asm("mov.u32 %0, %%nclusterid.x;" : "=r"(step));
    }
  }

  int blocks = 1;
  int first_turn = 0;
  unsigned first_tile = blockIdx.x;
  unsigned step = gridDim.x;
};

template <int Stages>
struct Ring {
  int slot = 0;
  uint32_t parity = 0;  // of the lap

  __device__ void Advance(int count = 1) {
    slot += count;
    if (slot >= Stages) slot -= Stages, parity ^= 1;
  }
};

// What the warps that do not multiply do. Only their first thread copies.
template <typename Side, int TileM>
class Producer {
 public:
  __device__ Producer(const Arguments& args, Shared<Side, TileM>& shared)
      : args_(args), shared_(shared), share_(args) {}

  // Fills the first stage of the first tile. This is apart from Run so that it follows the wait for
  // A directly, with no instructions to be fetched from afar.
  __device__ void Start(const Tile& tile) {
    if (!copies()) return;
    // Other blocks have written A with ordinary stores.
    if (Side::kFp4) asm volatile("fence.proxy.async.global;" ::: "memory");
    Fill(tile, 0, 0);
  }

  __device__ void Run(Tile tile) {
    Ring<Shared<Side, TileM>::kStages> ring = {1};
    int stage = 1;
    for (unsigned index = share_.first_tile;; stage = 0) {
#pragma unroll 1
      for (; copies() && TurnOf(stage) < args_.turns; ++stage, ring.Advance()) {
        Wait(SharedAddress(&shared_.empty[ring.slot]), ring.parity ^ 1);
        Fill(tile, stage, ring.slot);
      }
      __syncwarp();
      if (share_.blocks > 1) MeetCluster();  // as in Consumer::Run
      index += share_.step;
      if (index >= args_.tiling.count) return;
      tile = args_.tiling[index];
      if (share_.blocks > 1) {
        MeetCluster();
        FenceAsyncProxy();  // the inboxes become stages again
      }
    }
  }

 private:
  static constexpr int kPhasesOfStage = Shared<Side, TileM>::kPhasesOfStage;

  __device__ bool copies() const { return threadIdx.x == 32 * Side::kMathWarps; }
  __device__ int TurnOf(unsigned stage) const {
    return share_.first_turn + stage * kPhasesOfStage / Side::kPhases * share_.blocks;
  }

  __device__ void Fill(const Tile& tile, unsigned stage, int slot) {
    const uint32_t full = SharedAddress(&shared_.full[slot]);
    const uint32_t to = SharedAddress(shared_.stages[slot]);
    const int k = (TurnOf(stage) * Side::kPhases + stage * kPhasesOfStage % Side::kPhases) * kDepth;
    ArriveAndExpect(full, sizeof shared_.stages[0]);
    for (int box = 0; box < kPhasesOfStage; ++box) {
      CopyBox(to + box * shared_.kBoxBytes, args_.a_map, k + box * kDepth, tile.m,
              tile.batch * args_.a_batch_step, full);
    }
    if constexpr (!Side::kFp4) {
      for (int row = 0; row < kWgmmaTileN; row += kGroupRows) {
        const int n = tile.n + row;
        CopyBox(to + (TileM + row) * kRowBytes, args_.b_map, Side::kTransposed ? n : k,
                Side::kTransposed ? k : n, tile.batch * args_.b_batch_step, full);
      }
    }
  }

  const Arguments& args_;
  Shared<Side, TileM>& shared_;
  Share<Side> share_;
};

// What one of the multiplying warps does.
template <typename Side, int TileM>
class Consumer {
 public:
  __device__ Consumer(const Arguments& args, Shared<Side, TileM>& shared, int warp)
      : args_(args),
        shared_(shared),
        share_(args),
        warp_(warp),
        ways_(Side::kPaired ? 2 : share_.blocks),
        way_(Side::kPaired ? warp / 4 : share_.first_turn),
        ring_{Side::kPaired ? way_ * Side::kPhases : 0},
        side_(way_, ways_, shared.queue) {}

  __device__ void Start(const Tile& tile) {
    tile_ = tile;
    tile_.n += (Side::kPaired ? warp_ % 4 : warp_) * FragmentWidth(args_.product.out);
    side_.Start(args_.product, tile_);
  }

  // The first tile has been started.
  __device__ void Run() {
    for (unsigned index = share_.first_tile, parity = 0;; parity ^= 1) {
      float sums[TileM / 2] = {};
      Sum(sums);
      SpreadNans(sums);
      if (share_.blocks > 1) MeetCluster();  // no stage is in use any more
      Store(sums, parity);
      index += share_.step;
      if (index >= args_.tiling.count) break;
      if (share_.blocks > 1) MeetCluster();  // nor is any inbox
      Start(args_.tiling[index]);
    }
    WaitForCopies<0>();
  }

 private:
  static constexpr int kPhasesOfStage = Shared<Side, TileM>::kPhasesOfStage;
  static constexpr bool kMayBeDual = Side::kFp4 || Side::kStepwise;

  __device__ void Release(int slot) {
    if (threadIdx.x % 32 == 0) Arrive(SharedAddress(&shared_.empty[slot]));
  }

  __device__ void Sum(float (&sums)[TileM / 2]) {
    float step[TileM / 2];
    auto& d = Side::kStepwise ? step : sums;
    int running = -1;  // the slot that the tensor cores may still be reading
    side_.Refill();
    int turn = way_;
#pragma unroll 1
    do {
#pragma unroll
      for (int phase = 0; phase < Side::kPhases; ++phase) {
        const int box = phase % kPhasesOfStage;
        const uint32_t stage = SharedAddress(shared_.stages[ring_.slot]);
        const uint64_t a = Swizzled(stage) + box * shared_.kBoxBytes / 16;
        const uint32_t b = stage + (TileM + warp_ / 4 * kGroupRows) * kRowBytes;
        side_.Prepare(phase);
        if (box == 0) Wait(SharedAddress(&shared_.full[ring_.slot]), ring_.parity);
        Pin(d);
        WgmmaFence();
        side_.template Multiply<0>(d, phase, b, a);
        side_.template Multiply<1>(d, phase, b, a + 2);
        side_.template Multiply<2>(d, phase, b, a + 4);
        side_.template Multiply<3>(d, phase, b, a + 6);
        WgmmaCommit();
        if (phase == Side::kPhases - 1) side_.Refill();
        WgmmaWait<Side::kStepwise ? 0 : 1>();
        if constexpr (Side::kStepwise) {
          Pin(d);
          Release(ring_.slot);
#pragma unroll
          for (int i = 0; i < TileM / 2; ++i) sums[i] = __fadd_rz(sums[i], step[i]);
        } else if (box == 0) {
          if (phase > 0 || running >= 0) Release(running);
          running = ring_.slot;
        }
        if (box == kPhasesOfStage - 1) ring_.Advance();
      }
      if (Side::kPaired) ring_.Advance(Side::kPhases);  // past the other warpgroup's turn
      turn += ways_;
    } while (turn < args_.turns);
    if constexpr (!Side::kStepwise) {
      WgmmaWait<0>();
      Pin(d);
      Release(running);
    }
  }

  __device__ void SpreadNans(float (&sums)[TileM / 2]) const {
    const bool nans[] = {side_.SawNan(0), side_.SawNan(1)};
    if (!__any_sync(~0U, nans[0] | nans[1])) [[likely]]
      return;
#pragma unroll
    for (int i = 0; i < TileM / 2; ++i)
      sums[i] = nans[i / 2 % 2] ? __uint_as_float(0x7FFFFFFF) : sums[i];
  }

  // `parity` counts this block's tiles.
  __device__ void Store(const float (&sums)[TileM / 2], uint32_t parity) {
    const Output& out = args_.product.out;
    const int lane = threadIdx.x % 32;
    if constexpr (Side::kPaired) {
      float totals[TileM / 4];
      Exit* other = shared_.exits[warp_ ^ 4];
      AddPair(sums, warp_, lane, shared_.exits[warp_], other, totals);
      tile_.m += way_ * TileM / 2;
      if (tile_.m < out.m) StoreTile<kMayBeDual>(out, tile_, lane, totals, *other, {});
    } else {
      Band* inbox = shared_.inboxes[warp_];
      if (ways_ > 1) {
        ExchangeBands(sums, BandsOf<TileM / 2>(out, tile_), way_, ways_, lane, inbox,
                      SharedAddress(&shared_.received[warp_]), parity);
      }
      StoreTile<kMayBeDual>(out, tile_, lane, sums, *shared_.exits[warp_], {way_, ways_, inbox});
    }
  }

  const Arguments& args_;
  Shared<Side, TileM>& shared_;
  Share<Side> share_;
  int warp_;
  int ways_;
  int way_;
  Ring<Shared<Side, TileM>::kStages> ring_;
  Side side_;
  Tile tile_ = {};
};

template <typename Side>
__device__ void WidenA(const Arguments& args, int warp, Exit& exit) {
  using Reader = typename Side::Format;
  // A small A is spread over all blocks, and there over the warps that have no B to fetch.
  const int number = (kWarps<Side> - 1 - warp) * gridDim.x + blockIdx.x;
  const auto write = [&]<typename A>(A) {
    WriteWideA<A, Reader::kShortfall>(args.product, args.wide_a, number, kWarps<Side> * gridDim.x,
                                      threadIdx.x % 32, exit.strip);
  };
  if constexpr (Reader::kE8m0) {
    if (args.product.operands == Operands::kBf16ByMxfp4) return write(QuantizingReader());
  }
  write(Reader());
}

template <typename Side, int TileM>
__global__ void __launch_bounds__(32 * kWarps<Side>, 1)
    WgmmaKernel(const __grid_constant__ Arguments args) {
  constexpr int kMathWarps = Side::kMathWarps;
  extern __shared__ __align__(1024) uint8_t memory[];  // the period of the swizzle
  auto& shared = *reinterpret_cast<Shared<Side, TileM>*>(memory);
  static_assert(sizeof shared <= 227 * 1024, "more shared memory than a block can have");
  if (threadIdx.x < shared.kStages) {
    PrefetchMap(args.a_map);
    if (!Side::kFp4) PrefetchMap(args.b_map);
    InitBarrier(SharedAddress(&shared.full[threadIdx.x]), 1);
    InitBarrier(SharedAddress(&shared.empty[threadIdx.x]), Side::kPaired ? 4 : kMathWarps);
    FenceAsyncProxy();
  }
  const Share<Side> share(args);
  if (share.blocks > 1 && threadIdx.x - 32 < kMathWarps) {
    InitBarrier(SharedAddress(&shared.received[threadIdx.x - 32]), 1);
    PublishBarriers();
  }
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);  // so the compiler knows it is uniform
  if constexpr (Side::kFp4) WidenA<Side>(args, warp, *shared.exits[warp]);
  const bool has_tiles = share.first_tile < args.tiling.count;
  const Tile tile = args.tiling[share.first_tile];
  Producer<Side, TileM> producer(args, shared);
  Consumer<Side, TileM> consumer(args, shared, warp);
  if (has_tiles && warp < kMathWarps) consumer.Start(tile);
  if constexpr (Side::kFp4) {
    cooperative_groups::this_grid().sync();
  } else {
    __syncthreads();
  }
  if (has_tiles) producer.Start(tile);
  __syncwarp();
  // The multiprocessor has 512 registers for one thread of each warpgroup.
  if (warp >= kMathWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kMathWarps == 8 ? 40 : 32));
    if (has_tiles) producer.Run(tile);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kMathWarps == 8 ? 232 : 160));
    if (has_tiles) consumer.Run();
  }
}

// ---- Launching

template <typename Side, int TileM>
void ReserveSharedMemory() {
  Check(cudaFuncSetAttribute(WgmmaKernel<Side, TileM>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             sizeof(Shared<Side, TileM>)),
        "reserving shared memory");
}

cudaLaunchAttribute ClusterOf(unsigned blocks) {
  cudaLaunchAttribute cluster = {.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {blocks, 1, 1};
  return cluster;
}

// With as many of the `useful` clusters as can run at once.
template <typename Side, int TileM>
void Launch(const Arguments& args, unsigned useful, cudaStream_t stream) {
  ReserveSharedMemory<Side, TileM>();
  cudaLaunchAttribute attributes[] = {{.id = cudaLaunchAttributeCooperative},
                                      ClusterOf(args.blocks)};
  attributes[0].val.cooperative = Side::kFp4;
  const cudaLaunchConfig_t config = {
      std::min<unsigned>(useful, WgmmaClusters(args.blocks)) * args.blocks,
      32 * kWarps<Side>,
      sizeof(Shared<Side, TileM>),
      stream,
      attributes,
      args.blocks == 1 ? 1U : 2U};
  Check(cudaLaunchKernelEx(&config, WgmmaKernel<Side, TileM>, args), "launching the wgmma kernel");
}

template <typename Side, int TileM>
void LaunchDense(const Dense& a, const Dense& b, int k, const Output& out, cudaStream_t stream) {
  const Arguments args = {.a_map = MapOf(a, out.batches, out.m, k, TileM),
                          .b_map = MapOf(b, out.batches, Side::kTransposed ? k : out.n,
                                         Side::kTransposed ? out.n : k, kGroupRows),
                          .a_batch_step = a.batch_stride != 0,
                          .b_batch_step = b.batch_stride != 0,
                          .turns = CeilDiv(k, kDepth),
                          .blocks = 1,
                          .tiling = Tiling(out, TileM, Side::kMathWarps * FragmentWidth(out)),
                          .product = {.out = out}};
  Launch<Side, TileM>(args, args.tiling.count, stream);
}

template <typename Side, int TileM>
void LaunchFp4(const Product& product, int ways, Scratch& scratch) {
  constexpr int kTurn = 2 * kDepth;
  const Output& out = product.out;
  const int per_row = CeilDiv(product.k, kTurn);
  const int64_t per_batch = int64_t{per_row} * out.m;
  const int64_t quads = per_batch * out.batches;
  // 2^31 quads would not have fitted in memory.
  const WideA wide = {scratch.Take<uint4>(16 * quads), static_cast<unsigned>(quads),
                      Divisor(per_batch), Divisor(per_row)};
  const Dense a = {wide.data, int64_t{2} * kTurn * per_row, 2 * kTurn * per_batch};
  const int blocks = Side::kPaired ? 1 : ways;
  const int warps_across = Side::kPaired ? 4 : Side::kMathWarps;
  const Arguments args = {.a_map = MapOf(a, out.batches, out.m, kTurn * per_row, TileM),
                          .a_batch_step = 1,
                          .turns = CeilDiv(per_row, ways) * ways,  // the last may be zeros
                          .blocks = blocks,
                          .wide_a = wide,
                          .tiling = Tiling(out, TileM, warps_across * FragmentWidth(out)),
                          .product = product};
  // A block with no tile can still help with A. Blocks that wait for each other must all be
  // running.
  const unsigned helpers = CeilDiv(quads, 4 * WideA::kQuadsOfWarp * blocks);
  Launch<Side, TileM>(args, std::max(args.tiling.count, helpers), scratch.stream());
}

template <typename Reader, size_t Index>
using Fp4Side = RegisterSide<Reader, kWgmmaFp4Tiles[Index].n, kWgmmaFp4Tiles[Index].most_ways>;

// Calls use.operator()<I>() for each index I of an array.
template <const auto& Array, typename Use>
void ForEachIndex(Use use) {
  [&]<size_t... I>(std::index_sequence<I...>) { (use.template operator()<I>(), ...); }
  (std::make_index_sequence<std::size(Array)>());
}

}  // namespace

// A cluster must lie within one group of multiprocessors, and their sizes differ from card to card.
// Every kernel here takes a whole multiprocessor, so any of them gives the answer.
int WgmmaClusters(int blocks) {
  const Card card = CurrentCard();
  if (blocks == 1) return card.multiprocessors;
  static thread_local std::map<std::pair<int, int>, int> known;
  int& clusters = known[{card.index, blocks}];
  if (clusters != 0) return clusters;
  constexpr size_t kLast = std::size(kWgmmaFp4Tiles) - 1;
  constexpr int kTileM = kWgmmaFp4Tiles[kLast].m;
  using Side = Fp4Side<Nvfp4Reader, kLast>;
  ReserveSharedMemory<Side, kTileM>();
  cudaLaunchAttribute cluster = ClusterOf(blocks);
  const cudaLaunchConfig_t config = {blocks,  32 * kWarps<Side>, sizeof(Shared<Side, kTileM>),
                                     nullptr, &cluster,          1};
  Check(cudaOccupancyMaxActiveClusters(&clusters, WgmmaKernel<Side, kTileM>, &config),
        "asking about the GPU");
  return clusters;
}

void WgmmaFp4(const Product& product, int tile_m, int tile_n, int ways, Scratch& scratch) {
  const bool nvfp4 = product.operands == Operands::kNvfp4;
  const uint32_t* strides = product.b.scales.pieces.strides;
  if (nvfp4 && (strides[2] | strides[3]) % 4 != 0)
    throw std::logic_error("a layout puts the NVFP4 scales of two turns at an odd distance");
  ForEachIndex<kWgmmaFp4Tiles>([&]<size_t I>() {
    constexpr Fp4Tile kTile = kWgmmaFp4Tiles[I];
    if (tile_m != kTile.m || tile_n != kTile.n) return;
    if (nvfp4) return LaunchFp4<Fp4Side<Nvfp4Reader, I>, kTile.m>(product, ways, scratch);
    LaunchFp4<Fp4Side<Mxfp4Reader, I>, kTile.m>(product, ways, scratch);
  });
}

void WgmmaF16(const Dense& a, const Dense& b, bool b_transposed, int k, const Output& out,
              int tile_m, cudaStream_t stream) {
  ForEachIndex<kWgmmaF16Tiles>([&]<size_t I>() {
    constexpr int kM = kWgmmaF16Tiles[I];
    if (tile_m != kM) return;
    if (b_transposed) return LaunchDense<SharedSide<true>, kM>(a, b, k, out, stream);
    LaunchDense<SharedSide<false>, kM>(a, b, k, out, stream);
  });
}

void WgmmaStepwise(const Dense& a, const Dense& b, int k, const Output& out, cudaStream_t stream) {
  LaunchDense<StepwiseSide, 128>(a, b, k, out, stream);
}

}  // namespace fpemu::cuda
