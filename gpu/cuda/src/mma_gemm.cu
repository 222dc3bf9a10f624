// The GEMM for any GPU from Ampere on, and for small M on all of them. Operands go from wide loads
// through registers into mma.sync; shared memory serves only to add up the warps' partial sums.
#include <iterator>
#include <utility>

#include "rows.cuh"
#include "store.cuh"
#include "tiles.cuh"

namespace fpemu::cuda {
namespace {

// A block is `ways` (y) warps that split K for one tile, or a square of 4 (z) warps with a tile
// each.
template <typename A, typename B, int TileM, int TileN>
__global__ void __launch_bounds__(32 * WarpTile{TileM, TileN}.MaxWarps())
    MmaKernel(const __grid_constant__ Product p, const Tiling tiling) {
  constexpr int kM = TileM / 8;  // fragments
  constexpr int kN = TileN / 16;
  extern __shared__ float4 partials[];
  const Output& out = p.out;
  const int lane = threadIdx.x % 32;
  const int ways = blockDim.y;
  const int width = FragmentWidth(out);
  Tile tile = tiling[blockIdx.x];
  tile.m += threadIdx.z % 2 * TileM;
  tile.n += threadIdx.z / 2 * kN * width;

  typename A::Place a_places[kM];
  typename B::Place b_places[2 * kN];
#pragma unroll
  for (int i = 0; i < kM; ++i) {
    a_places[i] = A::At(p.a, tile.batch, min(tile.m + 8 * i + lane / 4, out.m - 1), lane % 4);
  }
#pragma unroll
  for (int i = 0; i < 2 * kN; ++i) {
    b_places[i] = PlaceInB<B>(p, tile.batch, tile.n + i / 2 * width + lane / 4, i % 2, lane);
  }

  float4 sums[kN][kM] = {};
  const int pieces = CeilDiv(p.k, B::kWidth);
  struct Turn {
    typename A::Piece a[kM];
    typename B::Piece b[2 * kN];
  };
  const auto load = [&](int first) {
    const bool inside = first + lane % 4 < pieces;
    Turn turn;
#pragma unroll
    for (int i = 0; i < kM; ++i) turn.a[i] = A::Load(p.a, a_places[i], first, inside);
#pragma unroll
    for (int i = 0; i < 2 * kN; ++i) turn.b[i] = B::Load(p.b, b_places[i], first, inside);
    return turn;
  };
  constexpr bool kRoomForTwo = sizeof(Turn) <= 224;
  ForEachTurn<kRoomForTwo>(4 * threadIdx.y, 4 * ways, pieces, load, [&](const Turn& turn) {
    const auto& [a, b] = turn;
    Scale a_scales[kM];
    Scale b_scales[2 * kN];
#pragma unroll
    for (int i = 0; i < kM; ++i) a_scales[i] = A::ScaleOf(a[i], p.rule);
#pragma unroll
    for (int i = 0; i < 2 * kN; ++i) b_scales[i] = B::ScaleOf(b[i], p.rule);
#pragma unroll
    for (int q = 0; q < B::kWidth / 4; ++q) {
      uint2 narrow[kM];
#pragma unroll
      for (int m = 0; m < kM; ++m) narrow[m] = A::Widen(a[m], a_scales[m], q);
#pragma unroll
      for (int n = 0; n < kN; ++n) {
        const uint2 upper = B::Widen(b[2 * n], b_scales[2 * n], q);
        const uint2 lower = B::Widen(b[2 * n + 1], b_scales[2 * n + 1], q);
#pragma unroll
        for (int m = 0; m < kM; ++m) Mma<B::kBf16>(sums[n][m], upper, lower, narrow[m]);
      }
    }
  });

  auto* shared = reinterpret_cast<float4(*)[kN * kM][32]>(partials) + threadIdx.z * ways;
#pragma unroll
  for (int f = 0; f < kN * kM; ++f) shared[threadIdx.y][f][lane] = sums[f / kM][f % kM];
  __syncthreads();
#pragma unroll 1
  for (unsigned f = threadIdx.y; f < kN * kM; f += ways) {
    float total[4] = {};
#pragma unroll
    for (int way = 0; way < WarpTile{TileM, TileN}.MaxWarps(); ++way) {
      if (way >= ways) continue;
      const float4 partial = shared[way][f][lane];
      total[0] += partial.x, total[1] += partial.y, total[2] += partial.z, total[3] += partial.w;
    }
    // Exact: NVFP4's sums are far from both ends of the range of f32.
    for (float& sum : total) sum *= 1 << (A::kShortfall + B::kShortfall);
    StoreFragments(out, tile.batch, tile.m + f % kM * 8, tile.n + f / kM * width, lane, total);
  }
}

template <typename A, typename B, int TileM, int TileN>
void Launch(const Product& product, int ways, cudaStream_t stream) {
  const int side = ways == 1 ? 2 : 1;
  const Tiling tiling(product.out, side * TileM, side * TileN / 16 * FragmentWidth(product.out));
  const dim3 threads(32, ways, side * side);
  const size_t shared_bytes = sizeof(float) * TileM * TileN * threads.y * threads.z;
  MmaKernel<A, B, TileM, TileN><<<tiling.count, threads, shared_bytes, stream>>>(product, tiling);
  Check(cudaGetLastError(), "launching the mma.sync kernel");
}

template <typename Reader>
void LaunchAlike(const Product& product, WarpTile tile, int ways, cudaStream_t stream) {
  (tile == kSmallTile ? Launch<Reader, Reader, kSmallTile.m, kSmallTile.n>
                      : Launch<Reader, Reader, kLargeTile.m, kLargeTile.n>)(product, ways, stream);
}

template <size_t... I>
void LaunchQuantizing(const Product& product, WarpTile tile, int ways, cudaStream_t stream,
                      std::index_sequence<I...>) {
  constexpr const auto& kTiles = kQuantizingTiles;
  ((tile == kTiles[I]
        ? Launch<QuantizingReader, Mxfp4Reader, kTiles[I].m, kTiles[I].n>(product, ways, stream)
        : void()),
   ...);
}

}  // namespace

void MmaGemm(const Product& product, WarpTile tile, int ways, cudaStream_t stream) {
  switch (product.operands) {
    case Operands::kNvfp4:
      return LaunchAlike<Nvfp4Reader>(product, tile, ways, stream);
    case Operands::kMxfp4:
      return LaunchAlike<Mxfp4Reader>(product, tile, ways, stream);
    case Operands::kF16:
      return LaunchAlike<F16Reader>(product, tile, ways, stream);
    case Operands::kBf16ByMxfp4:
      return LaunchQuantizing(product, tile, ways, stream,
                              std::make_index_sequence<std::size(kQuantizingTiles)>());
  }
}

}  // namespace fpemu::cuda
