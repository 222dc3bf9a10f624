// Algorithm G on the tensor cores of older GPUs. The 16 products of a group share their scales, so
// their sum has at most 20 bits, and any matrix unit gives it exactly.
#include <climits>

#include "rows.cuh"
#include "store.cuh"
#include "tiles.cuh"

namespace fpemu::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kGroups = kUsualStep / kGroupSize;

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
    const auto piece = Reader::Load(Reader::Advance(rows, place, first),
                                    first + lane < CeilDiv(k, Reader::kWidth));
    const Scale scales = Reader::ScaleOf(piece);
    Size step;
    uint32_t words[2];
#pragma unroll
    for (int g = 0; g < 2; ++g) {
      float squares = 0;  // exact
#pragma unroll
      for (int j = 2 * g; j < 2 * g + 2; ++j) {
        const uint2 low = Restored<Reader>(Reader::Widen(piece, scales, 2 * j));
        const uint2 high = Restored<Reader>(Reader::Widen(piece, scales, 2 * j + 1));
        const uint32_t pairs[] = {low.x, low.y, high.x, high.y};
        turned[threadIdx.y][lane][j] = {low.x, low.y, high.x, high.y};
#pragma unroll
        for (const uint32_t pair : pairs) {
          const float even = __uint_as_float(pair << 16);
          const float odd = __uint_as_float(pair & 0xFFFF0000);
          squares = fmaf(even, even, fmaf(odd, odd, squares));
        }
      }
      const Unpacked scale = Unpack(kScale, Reader::ScaleByte(piece, g));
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
    // Spelled out, because the compiler takes seven instructions where two will do.
    asm("{ .reg .pred live; .reg .b32 x;\n"
        "and.b32 x, %1, %3; setp.ne.b32 live, x, 0; add.s32 x, %2, %3; @live max.s32 %0, %0, x; }"
        : "+r"(lead)
        : "r"(Word(a, g) & 0xFFFF), "r"(Word(a, g)), "r"(Word(b, g)));
  }
  const int grid = (lead & ~0x7FFFFF) - (kGridBits << 23);
  const float to_grid = __int_as_float(kOne - grid);
  long long sum = __float2ll_rz(c * to_grid);
#pragma unroll
  for (const float term : terms) sum += __float2ll_rz(term * to_grid);
  return __ll2float_rz(sum) * __int_as_float(kOne + grid);
}

// A warp makes 32 x 16 outputs, and a block four such tiles side by side.
constexpr int kFragments = 4;

__global__ void __launch_bounds__(32 * kWarps, 4)
    AlignedKernel(WideOperand a, WideOperand b, const __grid_constant__ Output out,
                  const Tiling tiling) {
  Tile tile = tiling[blockIdx.x];
  tile.n += 16 * threadIdx.y;
  const int lane = threadIdx.x;
  const auto first_step = [&](int count, int row) {
    return (int64_t{tile.batch} * count + min(row, count - 1)) * a.steps;
  };
  const auto values = [&](const WideOperand& from, int64_t step, int g) {
    return __ldg(reinterpret_cast<const uint2*>(from.values) + 16 * step + 4 * g + lane % 4);
  };
  const auto groups = [](const WideOperand& from, int64_t step) {
    return __ldg(reinterpret_cast<const uint4*>(from.groups) + step);
  };

  float sums[4 * kFragments] = {};
  for (int step = 0; step < a.steps; ++step) {
    const int64_t upper = first_step(out.n, tile.n + lane / 4) + step;
    const int64_t lower = first_step(out.n, tile.n + lane / 4 + 8) + step;
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const int m = tile.m + 8 * f;
      float terms[4][kGroups];
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        float4 c = {};
        Mma<true>(c, values(b, upper, g), values(b, lower, g),
                  values(a, first_step(out.m, m + lane / 4) + step, g));
        terms[0][g] = c.x, terms[1][g] = c.y, terms[2][g] = c.z, terms[3][g] = c.w;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[4 * f + i] =
            AlignedStep(sums[4 * f + i], terms[i], groups(b, i < 2 ? upper : lower),
                        groups(a, first_step(out.m, m + lane % 4 * 2 + i % 2) + step));
      }
    }
  }
  StoreFragments(out, tile.batch, tile.m, tile.n, lane, sums);
}

}  // namespace

WideOperand WidenFp4(const Rows& rows, const BlockFormat& format, int batches, int count, int k,
                     Fp4Range* range, Scratch& scratch) {
  const int64_t lines = int64_t{batches} * count;
  const int steps = CeilDiv(k, kUsualStep);
  const WideOperand wide = {scratch.Take<uint16_t>(lines * steps * kUsualStep),
                            scratch.Take<uint32_t>(lines * steps * kGroups), steps};
  const auto kernel = format == kNvfp4   ? WidenKernel<Nvfp4Reader>
                      : format == kMxfp4 ? WidenKernel<Mxfp4Reader>
                                         : WidenKernel<Fp4Reader<16, true>>;
  kernel<<<Blocks(CeilDiv(lines, kWarps)), dim3(32, kWarps), 0, scratch.stream()>>>(
      rows, lines, count, k, wide, range);
  Check(cudaGetLastError(), "widening an operand");
  return wide;
}

void AlignedProduct(const WideOperand& a, const WideOperand& b, const Output& out,
                    cudaStream_t stream) {
  const Tiling tiling(out, 8 * kFragments, 16 * kWarps);
  AlignedKernel<<<tiling.count, dim3(32, kWarps), 0, stream>>>(a, b, out, tiling);
  Check(cudaGetLastError(), "launching the emulation");
}

}  // namespace fpemu::cuda
