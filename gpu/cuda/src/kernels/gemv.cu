// The batched NVFP4 GEMV. It is bound by memory, so it can afford the exact sum: doubled, elements
// are integers, and so are scales in units of 2^-9. A block's term is below 2^47, so 2^16 of them
// add up in an int64, in any order.
#include <utility>

#include "rows.cuh"
#include "store.cuh"
#include "tiles.cuh"

namespace fpemu::cuda {
namespace {

using Reader = Nvfp4Reader;

// Eight lanes share the rows r, r + 32, r + 64 and r + 96, and a warp takes four such r in a row:
// their swizzled scales fill whole sectors.
constexpr int kRows = 4;
constexpr int kLanes = 8;
static_assert(kGemvRows == kRows * 32 / kLanes);

// e2m1's magnitudes, doubled.
constexpr uint32_t kSmallMagnitudes = 0x03020100;
constexpr uint32_t kLargeMagnitudes = 0x0C080604;

// The magnitudes of the positive ones among codes 4i to 4i + 3, and 0 for the others: each code is
// its own selector, and its sign bit asks for the top bit of a small number.
__device__ int Positive(uint32_t table, const Reader::Piece& piece, int i, uint32_t flip = 0) {
  return Permute(table, kLargeMagnitudes, (Word(piece.codes, i / 2) ^ flip) >> (i % 2 * 16));
}

__device__ int Negative(uint32_t table, const Reader::Piece& piece, int i) {
  return Positive(table, piece, i, 0x88888888);
}

// Placed so, the byte is an f32 of 2^-120 times its value; the product is a subnormal whose bits
// count units of 2^-9.
__device__ int ScaleUnits(uint32_t scales, int block) {
  return __float_as_int(__uint_as_float(scales << (20 - 8 * block) & 0x7F00000) * 0x1p-20F);
}

// Bit 7 of each byte is set where it is NaN.
__device__ uint32_t NanFlags(uint32_t scales) { return (scales & 0x7F7F) + 0x0101; }

// A lane's pieces of one turn.
struct Turn {
  Reader::Piece rows[kRows];
  Reader::Piece vector;
};

struct Sums {
  int64_t totals[kRows] = {};
  uint32_t flags[kRows] = {};

  __device__ void Add(const Turn& turn, uint32_t table) {
    const Reader::Piece& v = turn.vector;
    int elements[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // Bit 7 of each byte stops the borrow.
      elements[i] = ((Positive(table, v, i) | 0x80808080) - Negative(table, v, i)) ^ 0x80808080;
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const Reader::Piece& row = turn.rows[r];
      flags[r] |= NanFlags(row.scales) | NanFlags(v.scales);
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        int plus = 0;
        int minus = 0;
#pragma unroll
        for (int i = 4 * block; i < 4 * block + 4; ++i) {
          plus = __dp4a(Positive(table, row, i), elements[i], plus);
          minus = __dp4a(Negative(table, row, i), elements[i], minus);
        }
        const int scaled = (plus - minus) * ScaleUnits(row.scales, block);
        asm("mad.wide.s32 %0, %1, %2, %0;"
            : "+l"(totals[r])
            : "r"(scaled), "r"(ScaleUnits(v.scales, block)));
      }
    }
  }
};

// A is the matrix, and B the vector. Warps along y share rows, and those along z have their own.
__global__ void __launch_bounds__(32 * kGemvWarps, 4)
    GemvKernel(const __grid_constant__ Product p, const Divisor blocks_per_batch) {
  __shared__ int64_t partials[kGemvWarps][kGemvRows];
  __shared__ uint32_t nans[kGemvWarps][kGemvRows];
  const int lane = threadIdx.x % kLanes;
  const int group = threadIdx.x / kLanes;
  const int warp = threadIdx.z * blockDim.y + threadIdx.y;
  unsigned block = blockIdx.x;
  const int batch = blocks_per_batch.TakeFrom(block);
  const int task = block * blockDim.z + threadIdx.z;
  const int first_row = task / 8 * 128 + task % 8 * 4 + group;

  const Reader::Place vector_place = Reader::At(p.b, batch, 0, lane);
  Reader::Place places[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    places[r] = Reader::At(p.a, batch, min(first_row + 32 * r, p.out.m - 1), lane);
  }
  const int pieces = CeilDiv(p.k, Reader::kWidth);
  const int stride = kLanes * blockDim.y;
  const auto load = [&](int first) {
    __builtin_assume(first % kLanes == 0);
    const bool inside = first + lane < pieces;
    Turn turn;
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      turn.rows[r] = Reader::Load(Reader::Advance(p.a, places[r], first), inside);
    turn.vector = Reader::Load(Reader::Advance(p.b, vector_place, first), inside);
    return turn;
  };

  // In a register of its own, which a constant would have to be moved into for every use.
  const uint32_t table = kSmallMagnitudes + threadIdx.x / 32;
  Sums sums;
  ForEachTurn<true>(load(kLanes * threadIdx.y), kLanes * threadIdx.y, stride, pieces, load,
                    [&](const Turn& turn) { sums.Add(turn, table); });

#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      sums.totals[r] += __shfl_xor_sync(~0U, sums.totals[r], distance);
    }
    const uint32_t nan = __ballot_sync(~0U, sums.flags[r] & 0x8080) >> (kLanes * group) & 0xFF;
    if (lane == 0) {
      partials[warp][kRows * group + r] = sums.totals[r];
      nans[warp][kRows * group + r] = nan;
    }
  }
  __syncthreads();
  if (threadIdx.y != 0 || lane >= kRows) return;
  int64_t total = 0;
  uint32_t nan = 0;
#pragma unroll 1
  for (int way = 0; way < blockDim.y; ++way) {
    total += partials[warp + way][kRows * group + lane];
    nan |= nans[warp + way][kRows * group + lane];
  }
  float sum[] = {nan != 0 ? __uint_as_float(0x7FFFFFFF) : __ll2float_rn(total) * 0x1p-20F};
  const int row = first_row + 32 * lane;
  StoreValues<false>(p.out, {batch, row, 0, p.out.m - row, 1}, sum);
}

}  // namespace

void Gemv(Product product, int ways, cudaStream_t stream) {
  Output& out = product.out;
  if (out.n != 1) {
    std::swap(product.a, product.b);
    std::swap(out.m, out.n);
    out.codes.row_stride = out.codes.column_stride;
    out.alpha.row_stride = out.alpha.column_stride;
    out.bias.row_stride = out.bias.column_stride;
  }
  const int tasks = CeilDiv(out.m, 128) * (128 / kGemvRows);
  const dim3 threads(32, ways, kGemvWarps / ways);
  const int64_t blocks_per_batch = tasks / threads.z;
  GemvKernel<<<Blocks(blocks_per_batch * out.batches), threads, 0, stream>>>(
      product, Divisor(blocks_per_batch));
  Check(cudaGetLastError(), "launching the GEMV");
}

}  // namespace fpemu::cuda
