// The GEMM for Hopper. A block stays on its multiprocessor and takes tile after tile. One thread
// keeps a ring of shared-memory stages full through the copy engine, and two warpgroups multiply,
// 64 rows of B each. The kernels differ only in their `Side`: how B reaches the tensor cores.
#include <cudaTypedefs.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "store.cuh"
#include "wgmma_sides.cuh"

namespace fpemu::cuda {
namespace {

constexpr int kThreads = 3 * 128;

struct Arguments {
  CUtensorMap a_map;
  CUtensorMap b_map;  // unused where B is FP4
  int a_batch_step;   // 0 to broadcast
  int b_batch_step;
  int stages;  // along K
  int ways;
  Tiling tiling;
  Product product;
};

template <typename Side, int TileM>
struct Shared {
  static constexpr int kStageBytes = TileM * kRowBytes + Side::kBytes;
  // With two ways, a multiple of 4: then each slot always serves the same warpgroup.
  static constexpr int kStages = std::min(8, (Side::kBytes == 0 ? 128 : 208) * 1024 / kStageBytes);

  uint8_t stages[kStages][kStageBytes];
  float4 exits[kMathWarps][4][32];
  typename Side::Queue queue;
  uint64_t full[kStages];
  uint64_t empty[kStages];
};

template <int Stages>
struct Ring {
  int slot = 0;
  uint32_t parity = 0;

  __device__ void Advance(int count = 1) {
    slot += count;
    if (slot < Stages) return;
    slot -= Stages;
    parity ^= 1;
  }
};

template <typename Side, int TileM>
__device__ void Produce(const Arguments& args, Shared<Side, TileM>& shared) {
  PrefetchMap(args.a_map);
  if (Side::kBytes != 0) PrefetchMap(args.b_map);
  // A may come from the kernel before this one, which can still be running.
  asm volatile("griddepcontrol.wait;" ::: "memory");
  Ring<Shared<Side, TileM>::kStages> ring;
  for (unsigned index = blockIdx.x; index < args.tiling.count; index += gridDim.x) {
    const Tile tile = args.tiling[index];
    for (int stage = 0; stage < args.stages; ++stage, ring.Advance()) {
      const uint32_t full = SharedAddress(&shared.full[ring.slot]);
      const uint32_t to = SharedAddress(shared.stages[ring.slot]);
      const int k = stage * kDepth;
      Wait(SharedAddress(&shared.empty[ring.slot]), ring.parity ^ 1);
      ArriveAndExpect(full, sizeof shared.stages[0]);
      CopyBox(to, args.a_map, k, tile.m, tile.batch * args.a_batch_step, full);
      if constexpr (Side::kBytes != 0) {
        for (int row = 0; row < kWgmmaTileN; row += kGroupRows) {
          const int n = tile.n + row;
          CopyBox(to + (TileM + row) * kRowBytes, args.b_map, Side::kTransposed ? n : k,
                  Side::kTransposed ? k : n, tile.batch * args.b_batch_step, full);
        }
      }
    }
  }
}

// Whether a warp's 16 columns are bare sums that can be stored 16 bytes at a time.
__device__ bool StoresWhole(const Output& out, const Tile& tile) {
  const Strided<void>& to = out.codes;
  return out.item_bytes == 2 && !out.epilogue.dual && !out.alpha.data && !out.bias.data &&
         tile.n + 16 <= out.n && to.column_stride == 1 &&
         (reinterpret_cast<uintptr_t>(to.data) / 2 | to.row_stride | to.batch_stride) % 8 == 0;
}

// stmatrix turns each 16 x 16 sums around, so that a lane gets 8 neighbours in a row of the output.
template <int N>
__device__ void StoreWhole(const Output& out, const Tile& tile, int lane, const float (&sums)[N],
                           uint4* exit) {
  const auto pair = [&](int i) {
    return out.epilogue.output.mantissa_bits == 7 ? CastPair<true>(sums[i], sums[i + 1])
                                                  : CastPair<false>(sums[i], sums[i + 1]);
  };
  uint16_t* to = static_cast<uint16_t*>(out.codes.data) +
                 out.codes.Offset(tile.batch, tile.m + lane / 2, tile.n + lane % 2 * 8);
  const uint32_t line = SharedAddress(exit + lane / 16 * 16 + lane % 8 * 2 + lane / 8 % 2);
#pragma unroll
  for (int first = 0; first < N / 8; first += 4) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int at = 8 * (first + i);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       line + 512 * i),
                   "r"(pair(at)), "r"(pair(at + 2)), "r"(pair(at + 4)), "r"(pair(at + 6))
                   : "memory");
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int m = 16 * (first + i);
      if (tile.m + m + lane / 2 >= out.m) continue;
      *reinterpret_cast<uint4*>(to + m * out.codes.row_stride) = exit[32 * i + lane];
    }
    __syncwarp();
  }
}

// Registers cannot be indexed, so the sums pass through shared memory to one copy of the epilogue.
template <int N>
__device__ void StoreAny(const Output& out, const Tile& tile, int lane, const float (&sums)[N],
                         float4 (&exit)[4][32]) {
#pragma unroll 1
  for (int first = 0; first < N && tile.m + 2 * first < out.m; first += 16) {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      if (i / 16 * 16 != first) continue;
      exit[i / 4 % 4][lane] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    }
    alignas(16) float some[16];
#pragma unroll
    for (int f = 0; f < 4; ++f) reinterpret_cast<float4*>(some)[f] = exit[f][lane];
    StoreFragments(out, tile.batch, tile.m + 2 * first, tile.n, lane, some);
  }
  __syncwarp();
}

// Adds the sums of each warp of the second warpgroup to those of its partner in the first.
template <int N>
__device__ void AddWays(float (&sums)[N], int warp, int lane, float4 (&exit)[4][32]) {
  const auto meet = [&] { asm volatile("bar.sync %0, 64;" ::"r"(1 + warp % 4) : "memory"); };
#pragma unroll
  for (int first = 0; first < N; first += 16) {
    float* some = sums + first;
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      if (warp >= 4) exit[i / 4][lane] = {some[i], some[i + 1], some[i + 2], some[i + 3]};
    }
    meet();
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      const float4 other = exit[i / 4][lane];
      some[i] += other.x, some[i + 1] += other.y, some[i + 2] += other.z, some[i + 3] += other.w;
    }
    meet();
  }
}

template <typename Side, int TileM>
__device__ void Consume(const Arguments& args, Shared<Side, TileM>& shared, int warp, int lane) {
  const Output& out = args.product.out;
  const auto release = [&](int slot) {
    if (lane == 0) Arrive(SharedAddress(&shared.empty[slot]));
  };
  constexpr bool kSplits = Side::kBytes == 0 && TileM <= kWgmmaLargestSplit;
  const int ways = kSplits ? args.ways : 1;
  const int way = ways == 1 ? 0 : warp / 4;
  Ring<Shared<Side, TileM>::kStages> ring = {way * Side::kPhases};
  for (unsigned index = blockIdx.x; index < args.tiling.count; index += gridDim.x) {
    Tile tile = args.tiling[index];
    tile.n += (warp - 4 * way) * FragmentWidth(out);
    Side side(args.product, tile, way, ways, shared.queue);
    float sums[TileM / 2] = {};
    float step[TileM / 2];
    auto& d = Side::kStepwise ? step : sums;
    int running = -1;  // the slot that the tensor cores may still be reading
#pragma unroll 1
    for (int stage = 0; stage < args.stages; stage += ways * Side::kPhases) {
#pragma unroll
      for (int phase = 0; phase < Side::kPhases; ++phase, ring.Advance()) {
        const uint32_t a = SharedAddress(shared.stages[ring.slot]);
        const uint32_t b = a + (TileM + warp / 4 * kGroupRows) * kRowBytes;
        const auto instruction = [&]<int I>(std::integral_constant<int, I>) {
          side.template Prepare<I>(phase);
          if (I == 0) {
            Wait(SharedAddress(&shared.full[ring.slot]), ring.parity);
            Pin(d);
          }
          if (I == 0 || Side::kBytes == 0) WgmmaFence();
          side.template Multiply<I>(d, phase, b, Swizzled(a) + 2 * I);
        };
        instruction(std::integral_constant<int, 0>());
        instruction(std::integral_constant<int, 1>());
        instruction(std::integral_constant<int, 2>());
        instruction(std::integral_constant<int, 3>());
        WgmmaCommit();
        WgmmaWait<Side::kStepwise ? 0 : 1>();
        if constexpr (Side::kStepwise) {
          Pin(d);
          release(ring.slot);
#pragma unroll
          for (int i = 0; i < TileM / 2; ++i) sums[i] = __fadd_rz(sums[i], step[i]);
        } else {
          if (running >= 0) release(running);
          running = ring.slot;
        }
      }
      if (ways == 2) ring.Advance(Side::kPhases);
    }
    if constexpr (!Side::kStepwise) {
      WgmmaWait<0>();
      Pin(d);
      release(running);
    }
    if constexpr (kSplits) {
      if (ways == 2) AddWays(sums, warp, lane, shared.exits[warp | 4]);
    }
    if (way == 1) continue;
    if (StoresWhole(out, tile)) {
      StoreWhole(out, tile, lane, sums, reinterpret_cast<uint4*>(shared.exits[warp]));
    } else {
      StoreAny(out, tile, lane, sums, shared.exits[warp]);
    }
  }
}

// Where A is widened first, a block leaves room for that kernel's if it can, and starts beside it.
template <typename Side, int TileM>
constexpr int kMathRegisters = Side::kBytes == 0 && TileM <= 128 ? 168 : 232;
constexpr int kCopyRegisters = 40;

template <typename Side, int TileM>
__global__ void __maxnreg__((2 * kMathRegisters<Side, TileM> + kCopyRegisters + 23) / 24 * 8)
    WgmmaKernel(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) uint8_t memory[];  // the period of the swizzle
  auto& shared = *reinterpret_cast<Shared<Side, TileM>*>(memory);
  if (threadIdx.x < shared.kStages) {
    InitBarrier(SharedAddress(&shared.full[threadIdx.x]), 1);
    InitBarrier(SharedAddress(&shared.empty[threadIdx.x]),
                args.ways == 1 ? kMathWarps : kMathWarps / 2);
    FenceAsyncProxy();
  }
  __syncthreads();
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);  // so the compiler knows it is uniform
  if (warp >= kMathWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCopyRegisters));
    if (threadIdx.x == 32 * kMathWarps) Produce(args, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kMathRegisters<Side, TileM>));
    Consume(args, shared, warp, threadIdx.x % 32);
  }
}

// Writes A in bf16, in the order in which RegisterSide gives B to the tensor cores. A quad takes
// four pieces of a row, and transposes their pairs. 2^Extra makes up for B's shortfall.
template <typename Reader, int Extra>
__global__ void __launch_bounds__(128) WidenKernel(const __grid_constant__ Product p, uint4* to,
                                                   int quads_per_row, const Tiling tiling) {
  __shared__ uint4 quads[32][17];
  asm volatile("griddepcontrol.launch_dependents;");
  const Tile tile = tiling[blockIdx.x];  // 8 rows of 4 quads
  const int first = 4 * (tile.n + threadIdx.x / 4 % 4);
  const int own = threadIdx.x % 4;
  const int row = min(tile.m + static_cast<int>(threadIdx.x / 16), p.out.m - 1);
  const auto piece = Reader::Load(p.a, Reader::At(p.a, tile.batch, row, own), first,
                                  first + own < CeilDiv(p.k, Reader::kWidth));
  const Scale scale = Reader::ScaleOf(piece, p.rule);
#pragma unroll
  for (int q = 0; q < 8; ++q) {
    const uint2 pairs = Restored<Reader, Extra>(Reader::Widen(piece, scale, q));
    reinterpret_cast<uint32_t*>(&quads[threadIdx.x / 4][2 * q])[own] = pairs.x;
    reinterpret_cast<uint32_t*>(&quads[threadIdx.x / 4][2 * q + 1])[own] = pairs.y;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int local = 8 * i + threadIdx.x / 16;
    const int m = tile.m + local / 4;
    const int quad = tile.n + local % 4;
    if (m >= p.out.m || quad >= quads_per_row) continue;
    const int64_t line = int64_t{tile.batch} * p.out.m + m;
    to[(line * quads_per_row + quad) * 16 + threadIdx.x % 16] = quads[local][threadIdx.x % 16];
  }
}

// ---- Launching

// For boxes of `box_rows` rows of kDepth numbers. What lies beyond the edges reads as zero.
CUtensorMap MapOf(const Dense& matrix, int batches, int rows, int columns, int box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    Check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "looking up the copy engine");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const bool broadcast = matrix.batch_stride == 0;
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(rows),
                              cuuint64_t(broadcast ? 1 : batches)};
  const cuuint64_t strides[] = {cuuint64_t(matrix.row_stride),
                                cuuint64_t(broadcast ? matrix.row_stride : matrix.batch_stride)};
  const cuuint32_t box[] = {kDepth, cuuint32_t(box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<void*>(matrix.data), sizes,
             strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  Check(static_cast<cudaError_t>(status), "describing an operand to the copy engine");
  return map;
}

// `k` is that of `a`, which for FP4 is padded.
template <typename Side, int TileM>
void Launch(const Product& product, const Dense& a, const Dense& b, int k, int ways,
            cudaStream_t stream) {
  const Output& out = product.out;
  Arguments args = {.a_map = MapOf(a, out.batches, out.m, k, TileM),
                    .a_batch_step = a.batch_stride != 0,
                    .b_batch_step = b.batch_stride != 0,
                    .stages = CeilDiv(k, kDepth * Side::kPhases * ways) * Side::kPhases * ways,
                    .ways = ways,
                    .tiling = Tiling(out, TileM, kMathWarps / ways * FragmentWidth(out)),
                    .product = product};
  if constexpr (Side::kBytes != 0) {
    args.b_map = MapOf(b, out.batches, Side::kTransposed ? k : out.n, Side::kTransposed ? out.n : k,
                       kGroupRows);
  }
  constexpr auto kKernel = WgmmaKernel<Side, TileM>;
  constexpr int kSharedBytes = sizeof(Shared<Side, TileM>);
  Check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
        "reserving shared memory");
  Check(cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100),
        "reserving shared memory");
  // After WidenKernel, the launch and the first loads of B need not wait for it.
  cudaLaunchAttribute overlap = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = Side::kBytes == 0;
  const cudaLaunchConfig_t config = {
      std::min<unsigned>(args.tiling.count, CurrentCard().multiprocessors),
      kThreads,
      kSharedBytes,
      stream,
      &overlap,
      1};
  Check(cudaLaunchKernelEx(&config, kKernel, args), "launching the wgmma kernel");
}

template <typename Side, const auto& Tiles>
void LaunchTile(int tile_m, int ways, const Product& product, const Dense& a, const Dense& b, int k,
                cudaStream_t stream) {
  [&]<size_t... I>(std::index_sequence<I...>) {
    ((tile_m == Tiles[I] ? Launch<Side, Tiles[I]>(product, a, b, k, ways, stream) : void()), ...);
  }
  (std::make_index_sequence<std::size(Tiles)>());
}

template <typename A, typename B>
void LaunchFp4(const Product& product, int tile_m, int ways, Scratch& scratch) {
  const int quads_per_row = CeilDiv(product.k, 4 * A::kWidth);
  const int64_t quads = int64_t{product.out.batches} * product.out.m * quads_per_row;
  uint4* wide = scratch.Take<uint4>(16 * quads);
  const Tiling tiling({product.out.batches, product.out.m, quads_per_row}, 8, 4);
  constexpr auto kKernel = WidenKernel<A, B::kShortfall>;
  // Kernels share a multiprocessor only if they divide its memory alike.
  Check(cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100),
        "reserving shared memory");
  kKernel<<<tiling.count, 128, 0, scratch.stream()>>>(product, wide, quads_per_row, tiling);
  Check(cudaGetLastError(), "widening A");
  const int k = quads_per_row * 4 * A::kWidth;
  const Dense a = {wide, int64_t{2} * k, int64_t{2} * k * product.out.m};
  LaunchTile<RegisterSide<B>, kWgmmaFp4Tiles>(tile_m, ways, product, a, {}, k, scratch.stream());
}

}  // namespace

void WgmmaFp4(const Product& product, int tile_m, int ways, Scratch& scratch) {
  (product.operands == Operands::kNvfp4 ? LaunchFp4<Nvfp4Reader, Nvfp4Reader>
   : product.operands == Operands::kMxfp4
       ? LaunchFp4<Mxfp4Reader, Mxfp4Reader>
       : LaunchFp4<QuantizingReader, Mxfp4Reader>)(product, tile_m, ways, scratch);
}

void WgmmaF16(const Dense& a, const Dense& b, bool b_transposed, int k, const Output& out,
              int tile_m, cudaStream_t stream) {
  (b_transposed
       ? LaunchTile<SharedSide<true>, kWgmmaF16Tiles>
       : LaunchTile<SharedSide<false>, kWgmmaF16Tiles>)(tile_m, 1, {.out = out}, a, b, k, stream);
}

void WgmmaStepwise(const Dense& a, const Dense& b, int k, const Output& out, cudaStream_t stream) {
  Launch<StepwiseSide, 128>({.out = out}, a, b, k, 1, stream);
}

}  // namespace fpemu::cuda
