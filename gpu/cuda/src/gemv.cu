// The batched NVFP4 GEMV. It is bound by memory, so it can afford the exact sum: doubled, elements
// are integers, and so are scales in units of 2^-9. A block's term is below 2^47, so 2^16 of them
// add up in an int64, in any order.
#include <utility>

#include "rows.cuh"
#include "tiles.cuh"

namespace fpemu::cuda {
namespace {

using Reader = Nvfp4Reader;

// A warp takes the rows r, r + 32, r + 64 and r + 96, whose swizzled scales share a sector.
constexpr int kRows = 4;

// The doubled magnitudes of the positive ones among four codes, and 0 for the others: the code
// itself is the selector, and its sign bit asks for the top bit of a small number.
__device__ uint32_t PositiveParts(uint32_t codes) { return Permute(0x03020100, 0x0C080604, codes); }
__device__ uint32_t NegativeParts(uint32_t codes) { return PositiveParts(codes ^ 0x8888); }

// Placed so, the byte is an f32 of 2^-120 times its value; the product is a subnormal whose bits
// count units of 2^-9.
__device__ int ScaleUnits(uint32_t scales, int block) {
  return __float_as_int(__uint_as_float(scales << (20 - 8 * block) & 0x7F00000) * 0x1p-20F);
}

// Bit 7 of each byte is set where it is NaN.
__device__ uint32_t NanFlags(uint32_t scales) { return (scales & 0x7F7F) + 0x0101; }

__device__ uint32_t Quad(const Reader::Piece& piece, int i) {
  return Word(piece.codes, i / 2) >> (i % 2 * 16);
}

// A is the matrix, and B the vector.
__global__ void __launch_bounds__(32 * kGemvWarps, 7)
    GemvKernel(const __grid_constant__ Product p, unsigned blocks_per_batch) {
  __shared__ int64_t partials[kGemvWarps][kRows];
  __shared__ uint32_t nans[kGemvWarps][kRows];
  const Rows& matrix = p.a;
  const Rows& vector = p.b[0];
  const int lane = threadIdx.x;
  const int warp = threadIdx.z * blockDim.y + threadIdx.y;
  const int batch = blockIdx.x / blocks_per_batch;
  const int task = blockIdx.x % blocks_per_batch * blockDim.z + threadIdx.z;
  const int first_row = task / 32 * 32 * kRows + task % 32;

  const Reader::Place vector_place = Reader::At(vector, batch, 0, lane);
  Reader::Place places[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    places[r] = Reader::At(matrix, batch, min(first_row + 32 * r, p.out.m - 1), lane);
  }

  int64_t sums[kRows] = {};
  uint32_t flags[kRows] = {};
  const int pieces = CeilDiv(p.k, Reader::kWidth);
#pragma unroll 1
  for (int first = 32 * threadIdx.y; first + lane < pieces; first += 32 * blockDim.y) {
    Reader::Piece rows[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) rows[r] = Reader::Load(matrix, places[r], first, true);
    const Reader::Piece v = Reader::Load(vector, vector_place, first, true);
    int elements[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // Bit 7 of each byte stops the borrow.
      const uint32_t difference =
          (PositiveParts(Quad(v, i)) | 0x80808080) - NegativeParts(Quad(v, i));
      elements[i] = static_cast<int>(difference ^ 0x80808080);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      flags[r] |= NanFlags(rows[r].scales) | NanFlags(v.scales);
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        int plus = 0;
        int minus = 0;
#pragma unroll
        for (int i = 4 * block; i < 4 * block + 4; ++i) {
          plus = __dp4a(static_cast<int>(PositiveParts(Quad(rows[r], i))), elements[i], plus);
          minus = __dp4a(static_cast<int>(NegativeParts(Quad(rows[r], i))), elements[i], minus);
        }
        sums[r] += int64_t{(plus - minus) * ScaleUnits(rows[r].scales, block)} *
                   ScaleUnits(v.scales, block);
      }
    }
  }

#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    for (int distance = 16; distance > 0; distance /= 2) {
      sums[r] += __shfl_xor_sync(~0U, sums[r], distance);
    }
    const uint32_t nan = __any_sync(~0U, flags[r] & 0x8080);
    if (lane == 0) {
      partials[warp][r] = sums[r];
      nans[warp][r] = nan;
    }
  }
  __syncthreads();
  if (threadIdx.y != 0 || lane >= kRows) return;
  int64_t total = 0;
  uint32_t nan = 0;
#pragma unroll 1
  for (int way = 0; way < blockDim.y; ++way) {
    total += partials[warp + way][lane];
    nan |= nans[warp + way][lane];
  }
  StoreOutput<false>(p.out, batch, first_row + 32 * lane, 0,
                     nan != 0 ? NAN : __ll2float_rn(total) * 0x1p-20F);
}

}  // namespace

void Gemv(Product product, int ways, cudaStream_t stream) {
  Output& out = product.out;
  if (out.n != 1) {
    std::swap(product.a, product.b[0]);
    std::swap(out.m, out.n);
    out.codes.row_stride = out.codes.column_stride;
    out.alpha.row_stride = out.alpha.column_stride;
    out.bias.row_stride = out.bias.column_stride;
  }
  const int tasks = CeilDiv(out.m, 32 * kRows) * 32;
  const dim3 threads(32, ways, kGemvWarps / ways);
  const int64_t blocks_per_batch = tasks / threads.z;
  GemvKernel<<<Blocks(blocks_per_batch * out.batches), threads, 0, stream>>>(product,
                                                                             blocks_per_batch);
  Check(cudaGetLastError(), "launching the GEMV");
}

}  // namespace fpemu::cuda
