// The GEMM for any GPU from Ampere on, and for small M on all of them. Operands go from wide loads
// through registers into mma.sync; shared memory serves only to add up the warps' partial sums.
#include <iterator>
#include <utility>

#include "rows.cuh"
#include "store.cuh"
#include "tiles.cuh"

namespace fpemu::cuda {
namespace {

struct Arguments {
  Tiling tiling;
  Product product;
};

// At addresses that the compiler knows, a warp stalls for 60 ns on each 64 bytes of arguments in
// turn. At ones that could differ between lanes, the cache misses overlap. The index is always 0.
__device__ const Arguments& Overlapped(const Arguments& arguments) {
  return (&arguments)[threadIdx.x / 32];
}

// Stores bare sums in 16 bits, with all that it needs in registers. The general epilogue's setting
// up would be a tenth of a small product's time.
class DirectStore {
 public:
  __device__ DirectStore(const Output& out, int batch, int m, int n, int lane) {
    const Corner<false> corner = CornerOf<false>(out, batch, m, n, lane);
    first_ = static_cast<uint16_t*>(out.codes.data) + out.codes.Offset(batch, corner.m, corner.n);
    row_stride_ = out.codes.row_stride;
    rows_ = corner.rows;
    columns_ = corner.columns;
    const bool possible = out.direct & !out.epilogue.dual & (out.codes.column_stride == 1);
    mantissa_bits_ = possible ? out.epilogue.output.mantissa_bits : 0;
    // Or the compiler would put this off until it is needed.
    asm volatile(""
                 : "+l"(first_), "+l"(row_stride_), "+r"(rows_), "+r"(columns_),
                   "+r"(mantissa_bits_));
  }

  __device__ bool possible() const { return mantissa_bits_ != 0; }

  // The fragment that is `m` down and `n` across.
  __device__ void Store(int m, int n, const float (&sums)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = m + Corner<false>::Down(i);
      const int column = n + Corner<false>::Across(i);
      const uint16_t code =
          mantissa_bits_ == 7 ? CastPair<true>(sums[i], 0) : CastPair<false>(sums[i], 0);
      uint16_t* to = first_ + m * row_stride_ + n + Corner<false>::Down(i) * row_stride_ +
                     Corner<false>::Across(i);
      if ((row < rows_) & (column < columns_)) *to = code;
    }
  }

 private:
  uint16_t* first_;
  int64_t row_stride_;
  int rows_;
  int columns_;
  int mantissa_bits_;
};

// A block is `ways` (y) warps that split K for one tile, or a square of 4 (z) warps with a tile
// each.
template <typename A, typename B, int TileM, int TileN>
__global__ void __launch_bounds__(32 * WarpTile{TileM, TileN}.MaxWarps())
    MmaKernel(const __grid_constant__ Arguments arguments) {
  const auto& [tiling, p] = Overlapped(arguments);
  const int ways = blockDim.y;
  constexpr int kM = TileM / 8;  // fragments
  constexpr int kN = TileN / 16;
  extern __shared__ float4 partials[];
  const Output& out = p.out;
  const int lane = threadIdx.x % 32;
  const int width = FragmentWidth(out);
  Tile tile = tiling[blockIdx.x];
  tile.m += threadIdx.z % 2 * TileM;
  tile.n += threadIdx.z / 2 * kN * width;

  typename A::Place a_places[kM];
#pragma unroll
  for (int i = 0; i < kM; ++i) {
    a_places[i] = A::At(p.a, tile.batch, min(tile.m + 8 * i + lane / 4, out.m - 1), lane % 4);
  }
  const auto b_place = B::At(p.b, tile.batch, tile.n + lane / 4, lane % 4);
  const int b_rows = out.n - tile.n - lane / 4;  // that are left

  float4 sums[kN][kM] = {};
  const int pieces = CeilDiv(p.k, B::kWidth);
  struct Turn {
    typename A::Piece a[kM];
    typename B::Piece b[2 * kN];
  };
  const auto load = [&](int first) {
    const bool inside = first + lane % 4 < pieces;
    const auto at = B::Advance(p.b, b_place, first);
    Turn turn;
#pragma unroll
    for (int i = 0; i < kM; ++i) turn.a[i] = A::Load(A::Advance(p.a, a_places[i], first), inside);
#pragma unroll
    for (int i = 0; i < 2 * kN; ++i) {
      turn.b[i] = B::Load(PlaceInB<B>(p, at, i), inside & (RowOfB(out, i) < b_rows));
    }
    return turn;
  };
  const Turn first_turn = load(4 * threadIdx.y);
  const DirectStore direct(out, tile.batch, tile.m, tile.n,
                           lane);  // while those loads are under way
  constexpr bool kRoomForTwo = sizeof(Turn) <= 224;
  const auto multiply = [&]<typename QuickA, typename QuickB>(const Turn& turn, QuickA, QuickB) {
    const auto& [a, b] = turn;
    Scale a_scales[kM];
    Scale b_scales[2 * kN];
#pragma unroll
    for (int i = 0; i < kM; ++i) a_scales[i] = QuickA::ScaleOf(a[i], p.rule);
#pragma unroll
    for (int i = 0; i < 2 * kN; ++i) b_scales[i] = QuickB::ScaleOf(b[i], p.rule);
#pragma unroll
    for (int q = 0; q < B::kWidth / 4; ++q) {
      uint2 narrow[kM];
#pragma unroll
      for (int m = 0; m < kM; ++m) narrow[m] = QuickA::Widen(a[m], a_scales[m], q);
#pragma unroll
      for (int n = 0; n < kN; ++n) {
        const uint2 upper = QuickB::Widen(b[2 * n], b_scales[2 * n], q);
        const uint2 lower = QuickB::Widen(b[2 * n + 1], b_scales[2 * n + 1], q);
#pragma unroll
        for (int m = 0; m < kM; ++m) Mma<B::kBf16>(sums[n][m], upper, lower, narrow[m]);
      }
    }
  };
  ForEachTurn<kRoomForTwo>(
      first_turn, 4 * threadIdx.y, 4 * ways, pieces, load, [&](const Turn& turn) {
        bool moderate = true;
#pragma unroll
        for (const auto& piece : turn.a) moderate &= A::IsModerate(piece);
#pragma unroll
        for (const auto& piece : turn.b) moderate &= B::IsModerate(piece);
        WithQuickest<A, B>(moderate, [&](auto a, auto b) { multiply(turn, a, b); });
      });

  auto* shared = reinterpret_cast<float4(*)[kN * kM][32]>(partials) + threadIdx.z * ways;
#pragma unroll
  for (int f = 0; f < kN * kM; ++f) shared[threadIdx.y][f][lane] = sums[f / kM][f % kM];
  __syncthreads();
  const auto finish = [&](auto store) {
#pragma unroll 1
    for (unsigned f = threadIdx.y; f < kN * kM; f += ways) {
      float total[4] = {};
      const auto add = [&](int way) {
        const float4 partial = shared[way][f][lane];
        total[0] += partial.x, total[1] += partial.y, total[2] += partial.z, total[3] += partial.w;
      };
      int way = 0;
#pragma unroll 1
      for (; way + 4 <= ways; way += 4) add(way), add(way + 1), add(way + 2), add(way + 3);
#pragma unroll 1
      for (; way < ways; ++way) add(way);
      // Exact: NVFP4's sums are far from both ends of the range of f32.
      for (float& sum : total) sum *= 1 << (A::kShortfall + B::kShortfall);
      store(f % kM * 8, f / kM, total);
    }
  };
  if (direct.possible()) [[likely]] {
    finish([&](int m, int column, float(&total)[4]) { direct.Store(m, 16 * column, total); });
  } else {
    finish([&](int m, int column, float(&total)[4]) {
      StoreFragments(out, tile.batch, tile.m + m, tile.n + column * width, lane, total);
    });
  }
}

template <typename A, typename B, int TileM, int TileN>
void Launch(const Product& product, int ways, cudaStream_t stream) {
  const int side = ways == 1 ? 2 : 1;
  const Tiling tiling(product.out, side * TileM, side * TileN / 16 * FragmentWidth(product.out));
  const dim3 threads(32, ways, side * side);
  const size_t shared_bytes = sizeof(float) * TileM * TileN * threads.y * threads.z;
  MmaKernel<A, B, TileM, TileN><<<tiling.count, threads, shared_bytes, stream>>>({tiling, product});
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
      if (tile == kWideTile)
        return Launch<Nvfp4Reader, Nvfp4Reader, kWideTile.m, kWideTile.n>(product, ways, stream);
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
