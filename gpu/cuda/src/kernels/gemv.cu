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

// The magnitudes of the positive ones among the four lowest codes, and 0 for the others: each code
// is its own selector, and its sign bit asks for the top bit of a small number.
__device__ int Positive(uint32_t table, uint32_t codes) {
  return Permute(table, kLargeMagnitudes, codes);
}

__device__ uint32_t Negated(uint32_t codes) { return codes ^ 0x88888888; }

// codes >> 16, by the pipeline that multiplies. The other one is the busier.
__device__ uint32_t UpperCodes(uint32_t codes) { return __dp2a_lo(codes, 0x0100U, 0U); }

// Placed so, the byte is an f32 of 2^-120 times its value; the product is a subnormal whose bits
// count units of 2^-9.
__device__ int ScaleUnits(uint32_t scales, int block) {
  return __float_as_int(__uint_as_float(scales << (20 - 8 * block) & 0x7F00000) * 0x1p-20F);
}

constexpr int kNanUnits = 480 << 9;  // more than any number has

// A lane's pieces of one turn. The four groups of a warp need the same pieces of the vector, so
// each loads and converts only one word of them.
struct Turn {
  Reader::Piece rows[kRows];
  uint32_t vector_codes;
  uint32_t vector_scales;
};

struct Sums {
  int64_t totals[kRows] = {};
  int largest_units[kRows] = {};
  int largest_of_vector = 0;

  __device__ void Add(const Turn& turn, uint32_t table, int lane) {
    int elements[8];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t codes = turn.vector_codes >> (16 * half);
      // Bit 7 of each byte stops the borrow.
      const uint32_t own =
          ((Positive(table, codes) | 0x80808080) - Positive(table, Negated(codes))) ^ 0x80808080;
#pragma unroll
      for (int word = 0; word < 4; ++word)
        elements[2 * word + half] = __shfl_sync(~0U, own, kLanes * word + lane);
    }
    const int vector_units[] = {ScaleUnits(turn.vector_scales, 0),
                                ScaleUnits(turn.vector_scales, 1)};
    largest_of_vector = max(largest_of_vector, max(vector_units[0], vector_units[1]));
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const Reader::Piece& row = turn.rows[r];
      const int units[] = {ScaleUnits(row.scales, 0), ScaleUnits(row.scales, 1)};
      largest_units[r] = max(largest_units[r], max(units[0], units[1]));
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        int plus = 0;
        int minus = 0;
#pragma unroll
        for (int word = 2 * block; word < 2 * block + 2; ++word) {
          const uint32_t codes = Word(row.codes, word);
          plus = __dp4a(Positive(table, codes), elements[2 * word], plus);
          plus = __dp4a(Positive(table, UpperCodes(codes)), elements[2 * word + 1], plus);
          minus = __dp4a(Positive(table, Negated(codes)), elements[2 * word], minus);
          minus = __dp4a(Positive(table, Negated(codes) >> 16), elements[2 * word + 1], minus);
        }
        asm("mad.wide.s32 %0, %1, %2, %0;"
            : "+l"(totals[r])
            : "r"((plus - minus) * units[block]), "r"(vector_units[block]));
      }
    }
  }

  // A bit for each row.
  __device__ uint32_t Nans() const {
    uint32_t nans = 0;
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      nans |= max(largest_units[r], largest_of_vector) == kNanUnits ? 1 << r : 0;
    return nans;
  }
};

// Adds up the totals of a group's lanes. Lanes 2r and 2r + 1 get that of row r: in each of the
// first two exchanges, a lane gives away half of the rows that it still has.
__device__ int64_t AddLanes(const int64_t (&totals)[kRows], int lane) {
  const auto exchange = [&](int64_t first, int64_t second, int distance) {
    const bool upper = (lane & distance) != 0;
    return (upper ? second : first) + __shfl_xor_sync(~0U, upper ? first : second, distance);
  };
  const int64_t total =
      exchange(exchange(totals[0], totals[2], 4), exchange(totals[1], totals[3], 4), 2);
  return total + __shfl_xor_sync(~0U, total, 1);
}

// A lane's piece of turn number `turn`, from its piece of the first.
__device__ const uint8_t* InTurn(const uint8_t* first, const View& view, uint32_t turn) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(first) : "r"(turn), "r"(view.pieces.strides[3]));
  return first;
}

__device__ void Prefetch(const uint8_t* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A is the matrix, and B the vector. Warps along y share rows, and those along z have their own.
// With `Prefetches`, each warp asks for its turns `ahead` turns before it loads them.
template <bool Prefetches>
__global__ void __launch_bounds__(32 * kGemvWarps, 4)
    GemvKernel(const __grid_constant__ Product p, const Divisor blocks_per_batch, const int ahead) {
  __shared__ int64_t partials[kGemvWarps][32];
  __shared__ uint32_t partial_nans[kGemvWarps];
  const int lane = threadIdx.x % kLanes;
  const int group = threadIdx.x / kLanes;
  const int warp = threadIdx.z * blockDim.y + threadIdx.y;
  unsigned block = blockIdx.x;
  const int batch = blocks_per_batch.TakeFrom(block);
  const int task = block * blockDim.z + threadIdx.z;
  const int first_row = task / 8 * 128 + task % 8 * 4 + group;

  // Beyond the end of K, a lane reads the matrix at its last piece again, and the vector as zeros.
  // The matrix then needs no conditions.
  const int pieces = CeilDiv(p.k, Reader::kWidth);
  const int first_piece = min(lane, pieces - 1);
  const int last_turn = (pieces - 1 - first_piece) / static_cast<unsigned>(kLanes);
  Reader::Place vector = Reader::At(p.b, batch, 0, first_piece);
  vector.codes += 4 * group;
  const Reader::Place top = Reader::At(p.a, batch, min(first_row, p.out.m - 1), first_piece);
  const auto place_of = [&](int r) {
    return r > 0 && first_row + 32 * r < p.out.m ? Reader::Beside(top, p.steps[max(r, 1) - 1])
                                                 : top;
  };
  const Reader::Place places[kRows] = {top, place_of(1), place_of(2), place_of(3)};
  const auto load = [&](int index) {
    const int read = min(index, last_turn);
    Turn turn;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      turn.rows[r] = {LoadWords(InTurn(places[r].codes, p.a.codes, read)),
                      LoadBytes<2>(InTurn(places[r].scales, p.a.scales, read))};
    }
    turn.vector_codes =
        LoadBytes<4>(InTurn(vector.codes, p.b.codes, read), kLanes * index + lane < pieces);
    turn.vector_scales = LoadBytes<2>(InTurn(vector.scales, p.b.scales, read));
    return turn;
  };

  // In a register of its own, which a constant would have to be moved into for every use.
  const uint32_t table = kSmallMagnitudes + threadIdx.x / 32;
  const int turns = CeilDiv(pieces, kLanes);
  const int ways = blockDim.y;
  Sums sums;
  // The compiled code waits for all its loads together, so only one turn can be under way to the
  // registers. Later ones can only be fetched into L2. Between them, the lanes touch every sector.
  const uint8_t* const codes_ahead[] = {place_of(lane % 2).codes, place_of(2 + lane % 2).codes};
  const uint8_t* const scales_ahead = place_of(lane % kRows).scales;
  const auto prefetch = [&](int index) {
    if (Prefetches && index <= last_turn) {
      Prefetch(InTurn(codes_ahead[0], p.a.codes, index));
      Prefetch(InTurn(codes_ahead[1], p.a.codes, index));
      Prefetch(InTurn(scales_ahead, p.a.scales, index));
    }
  };
  const int first = threadIdx.y;
  const Turn first_turn = load(first);
#pragma unroll 1
  for (int turn = 1; Prefetches && turn <= ahead; ++turn) prefetch(first + turn * ways);
  const auto load_and_prefetch = [&](int index) {
    const Turn turn = load(index);
    prefetch(index + ahead * ways);
    return turn;
  };
  ForEachTurn<true>(first_turn, first, ways, turns, load_and_prefetch,
                    [&](const Turn& turn) { sums.Add(turn, table, lane); });

  int64_t total = AddLanes(sums.totals, lane);
  uint32_t nans = __reduce_or_sync(~0U, sums.Nans() << (kRows * group));
  if (ways > 1) {
    partials[warp][threadIdx.x] = total;
    if (threadIdx.x == 0) partial_nans[warp] = nans;
    __syncthreads();
    if (threadIdx.y != 0) return;
#pragma unroll 1
    for (int way = 1; way < ways; ++way) {
      total += partials[warp + way][threadIdx.x];
      nans |= partial_nans[warp + way];
    }
  }
  const Output& out = p.out;
  const int row = first_row + 32 * (lane / 2);
  if (lane % 2 != 0 || row >= out.m) return;
  const bool nan = (nans >> (threadIdx.x / 2) & 1) != 0;
  float sum[] = {nan ? __uint_as_float(0x7FFFFFFF) : __ll2float_rn(total) * 0x1p-20F};
  if (!out.direct) return StoreValues<false>(out, {batch, row, 0, 1, 1}, sum);
  static_cast<uint16_t*>(out.codes.data)[out.codes.Offset(batch, row, 0)] =
      CastPair(out, sum[0], 0);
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
  // Here the steps lead from a lane's first row of A to its others.
  for (int r = 1; r < kRows; ++r) {
    product.steps[r - 1] = {static_cast<int64_t>(product.a.codes.row.Offset(32 * r)),
                            static_cast<int64_t>(product.a.scales.row.Offset(32 * r))};
  }
  const int tasks = CeilDiv(out.m, 128) * (128 / kGemvRows);
  const dim3 threads(32, ways, kGemvWarps / ways);
  const int64_t blocks_per_batch = tasks / threads.z;
  const unsigned blocks = Blocks(blocks_per_batch * out.batches);
  // More blocks than this keep the memory busy by themselves, and fetching ahead slows them down.
  const bool few = blocks <= 2 * CurrentCard().multiprocessors;
  const auto kernel = few ? GemvKernel<true> : GemvKernel<false>;
  kernel<<<blocks, threads, 0, stream>>>(product, Divisor(blocks_per_batch), /*ahead=*/2);
  Check(cudaGetLastError(), "launching the GEMV");
}

}  // namespace fpemu::cuda
