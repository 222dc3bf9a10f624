// Algorithm G on the tensor cores of older GPUs. The 16 products of a group share their scales, so
// their sum has at most 20 bits, and any matrix unit gives it exactly.
#include <climits>

#include "rows.cuh"
#include "tiles.cuh"

namespace fpemu::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kGroups = kMaxStep / kGroupSize;

// With the scales of non-zero blocks within 2^±40, every term and every accumulator is a multiple
// of 2^-82 and below 2^120. So E_min, subnormals and overflow play no part.
constexpr int kLargestExponent = 40;
constexpr int kLowestLead = -90;
constexpr int kGridBits = 35;

// ---- Widening

// A bit for each non-zero code of two words, in an order that is the same for both operands.
__device__ uint32_t NonZeroBits(uint32_t first, uint32_t second) {
  const auto bits = [](uint32_t word) { return (word | word >> 1 | word >> 2) & 0x11111111; };
  const uint32_t spread = bits(first) | bits(second) << 1;
  return (spread | spread >> 14) & 0xFFFF;
}

// Of some elements. Sums are rounded up, so the bounds that rest on them hold.
struct Size {
  float squares = 0;
  int quantum = INT_MAX;  // as an exponent

  __device__ void Add(const Size& other) {
    squares = __fadd_ru(squares, other.squares);
    quantum = min(quantum, other.quantum);
  }
  __device__ void AddLane(int distance) {
    Add({__shfl_xor_sync(~0U, squares, distance), __shfl_xor_sync(~0U, quantum, distance)});
  }
  __device__ float Spread() const {
    return squares == 0 ? 0 : squares * __int_as_float((127 - 2 * quantum) << 23);
  }
};

// Non-negative floats are ordered as their bits are.
__device__ void Raise(float* bound, float value) {
  const int largest = __reduce_max_sync(~0U, __float_as_int(value));
  if (threadIdx.x == 0) atomicMax(reinterpret_cast<int*>(bound), largest);
}

// A warp takes a row.
template <typename Reader>
__global__ void __launch_bounds__(32 * kWarps)
    WidenKernel(const __grid_constant__ Rows rows, int64_t lines, int count, int k, WideOperand to,
                Fp4Range* range) {
  constexpr FloatFormat kScale = Reader::kE8m0 ? kE8M0 : kUE4M3;
  __shared__ uint4 turned[kWarps][32][5];
  const int lane = threadIdx.x;
  const int64_t line = blockIdx.x * int64_t{kWarps} + threadIdx.y;
  if (line >= lines) return;
  const auto place = Reader::At(rows, line / count, line % count, lane);
  const int pieces = 2 * to.steps;
  auto* values = reinterpret_cast<uint4*>(to.values) + line * pieces * 4;
  auto* groups = reinterpret_cast<uint2*>(to.groups) + line * pieces;
  Size row;
  float step_spread = 0;
  bool extreme = false;
  for (int first = 0; first < pieces; first += 32) {
    const auto piece = Reader::Load(rows, place, first, first + lane < CeilDiv(k, Reader::kWidth));
    Size step;
    uint32_t words[2];
#pragma unroll
    for (int g = 0; g < 2; ++g) {
      float squares = 0;  // exact
#pragma unroll
      for (int j = 2 * g; j < 2 * g + 2; ++j) {
        uint32_t pairs[4];
        Reader::Widen(piece, j, {}, pairs);
        turned[threadIdx.y][lane][j] = {pairs[0], pairs[1], pairs[2], pairs[3]};
#pragma unroll
        for (const uint32_t pair : pairs) {
          const float even = __uint_as_float(pair << 16);
          const float odd = __uint_as_float(pair & 0xFFFF0000);
          squares = fmaf(even, even, fmaf(odd, odd, squares));
        }
      }
      const Unpacked scale = Unpack(kScale, Reader::ScaleByte(piece, 2 * g));
      const uint32_t bits = NonZeroBits(Word(piece.codes, 2 * g), Word(piece.codes, 2 * g + 1));
      const bool live = bits != 0 && scale.significand != 0;
      extreme |= scale.kind == Kind::kNan || (live && abs(scale.exponent) > kLargestExponent);
      words[g] = live ? scale.exponent << 23 | bits : 0;
      if (!live) continue;
      step.Add({squares, scale.exponent - kScale.mantissa_bits + __ffs(scale.significand) - 2});
      // The row's norm must also bound the nominal exponents.
      row.Add({__int_as_float((127 + 2 * scale.exponent) << 23)});
    }
    row.Add(step);
    step.AddLane(1);
    step_spread = fmaxf(step_spread, step.Spread());
    if (first + lane < pieces) groups[first + lane] = {words[0], words[1]};
    __syncwarp();
    for (int i = lane; i < 128 && first + i / 4 < pieces; i += 32) {
      values[int64_t{4} * first + i] = turned[threadIdx.y][i / 4][i % 4];
    }
    __syncwarp();
  }
  for (int distance = 1; distance < 32; distance *= 2) row.AddLane(distance);
  Raise(&range->step_spread, step_spread);
  Raise(&range->row_spread, row.Spread());
  if (extreme) atomicOr(&range->extreme, 1);
}

// ---- Aligning and cutting

// One step for one output. Exponents stay where an f32 has them, so that a power of two costs one
// subtraction; the sum of the bits below them is too small to carry that far.
__device__ float AlignedStep(float c, const float (&terms)[kGroups], const uint4& a,
                             const uint4& b) {
  constexpr int kOne = 127 << 23;
  constexpr int kField = 0xFF << 23;
  int lead = max((__float_as_int(c) & kField) - kOne, kLowestLead * (1 << 23));
#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
    if ((Word(a, g) & Word(b, g) & 0xFFFF) != 0)
      lead = max(lead, static_cast<int>(Word(a, g) + Word(b, g)));
  }
  const int grid = (lead & ~0x7FFFFF) - (kGridBits << 23);
  const float to_grid = __int_as_float(kOne - grid);
  long long sum = __float2ll_rz(c * to_grid);
#pragma unroll
  for (const float term : terms) sum += __float2ll_rz(term * to_grid);
  return __ll2float_rz(sum) * __int_as_float(kOne + grid);
}

// A warp makes 16 x 32 outputs, and a block 64 x 32.
__global__ void __launch_bounds__(32 * kWarps)
    AlignedKernel(WideOperand a, WideOperand b, int rows, int columns, const Tiling tiling,
                  float* out) {
  constexpr int kFragments = 4;
  const Tile tile = tiling[blockIdx.x];
  const int lane = threadIdx.x;
  const int m = tile.m + 16 * threadIdx.y + lane / 4;
  const int n = tile.n + lane % 4 * 2;
  const auto first_step = [&](int count, int row) {
    return (int64_t{tile.batch} * count + min(row, count - 1)) * a.steps;
  };
  const auto values = [&](const WideOperand& from, int64_t step, int g) {
    return __ldg(reinterpret_cast<const uint2*>(from.values) + 16 * step + 4 * g + lane % 4);
  };
  const auto groups = [](const WideOperand& from, int64_t step) {
    return __ldg(reinterpret_cast<const uint4*>(from.groups) + step);
  };

  float sums[kFragments][4] = {};
  for (int step = 0; step < a.steps; ++step) {
    const int64_t upper = first_step(rows, m) + step;
    const int64_t lower = first_step(rows, m + 8) + step;
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      float terms[4][kGroups];
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        float4 c = {};
        Mma<true>(c, values(a, upper, g), values(a, lower, g),
                  values(b, first_step(columns, tile.n + 8 * f + lane / 4) + step, g));
        terms[0][g] = c.x, terms[1][g] = c.y, terms[2][g] = c.z, terms[3][g] = c.w;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[f][i] = AlignedStep(sums[f][i], terms[i], groups(a, i < 2 ? upper : lower),
                                 groups(b, first_step(columns, n + 8 * f + i % 2) + step));
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * kFragments; ++i) {
    const int row = m + i / 2 % 2 * 8;
    const int column = n + i / 4 * 8 + i % 2;
    if (row < rows && column < columns) {
      out[(int64_t{tile.batch} * rows + row) * columns + column] = sums[i / 4][i % 4];
    }
  }
}

}  // namespace

WideOperand WidenFp4(const Rows& rows, const BlockFormat& format, int batches, int count, int k,
                     Fp4Range* range, Scratch& scratch) {
  const int64_t lines = int64_t{batches} * count;
  const int steps = CeilDiv(k, kMaxStep);
  const WideOperand wide = {scratch.Take<uint16_t>(lines * steps * kMaxStep),
                            scratch.Take<uint32_t>(lines * steps * kGroups), steps};
  const auto kernel = format == kNvfp4   ? WidenKernel<Nvfp4Reader>
                      : format == kMxfp4 ? WidenKernel<Mxfp4Reader>
                                         : WidenKernel<Fp4Reader<16, true>>;
  kernel<<<Blocks(CeilDiv(lines, kWarps)), dim3(32, kWarps), 0, scratch.stream()>>>(
      rows, lines, count, k, wide, range);
  Check(cudaGetLastError(), "widening an operand");
  return wide;
}

void AlignedSums(const WideOperand& a, const WideOperand& b, const Output& shape, float* sums,
                 cudaStream_t stream) {
  const Tiling tiling(shape, 16 * kWarps, 32);
  AlignedKernel<<<tiling.count, dim3(32, kWarps), 0, stream>>>(a, b, shape.m, shape.n, tiling,
                                                               sums);
  Check(cudaGetLastError(), "launching the emulation");
}

}  // namespace fpemu::cuda
