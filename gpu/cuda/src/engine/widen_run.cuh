// Eight positions of an operand's row: their values for the tile kernels, and their size.
#pragma once

#include <cuda_fp16.h>

#include "engine/jobs.h"
#include "rows.cuh"
#include "store.cuh"

namespace fpemu::cuda {

inline constexpr int kRun = 8;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Decode, by moving the code's fields to where an f32 has them.
class Decoder {
 public:
  explicit Decoder(const FloatFormat& format)
      : sign_(SignBit(format)),
        magnitudes_((1U << MagnitudeBits(format)) - 1),
        largest_(MaxFiniteCode(format)),
        infinity_(format.specials == Specials::kIeee ? OverflowCode(format, false) : ~0U),
        negative_zero_(format.specials == Specials::kNanAtNegativeZero ? sign_ : ~0U),
        shift_(23 - format.mantissa_bits),
        least_(format.has_zero ? 0 : 1U << 22),
        factor_(static_cast<float>(PowerOfTwo(127 - format.bias))),
        smallest_normal_(static_cast<float>(PowerOfTwo(MinExponent(format)))) {}

  __device__ float operator()(uint32_t code) const {
    const uint32_t magnitude = code & magnitudes_;
    float size = __uint_as_float(max(magnitude << shift_, least_)) * factor_;
    if (magnitude > largest_ || code == negative_zero_)
      size = __uint_as_float(magnitude == infinity_ ? 0x7F800000 : 0x7FFFFFFF);
    return Signed(code, size);
  }

  __device__ uint32_t Magnitude(uint32_t code) const { return code & magnitudes_; }
  // Whether all codes up to this magnitude are numbers. Size and Signed decode those more quickly.
  __device__ bool AreNumbers(uint32_t magnitude) const {
    return magnitude <= largest_ && negative_zero_ == ~0U;
  }
  __device__ float Size(uint32_t magnitude) const {
    return __uint_as_float(magnitude << shift_) * factor_;
  }
  __device__ float Signed(uint32_t code, float size) const {
    return (code & sign_) != 0 ? -size : size;
  }

  // Subnormals count with the exponent of the smallest normal number.
  __device__ float Nominal(float value) const { return fmaxf(fabsf(value), smallest_normal_); }

 private:
  uint32_t sign_, magnitudes_, largest_, infinity_, negative_zero_;
  int shift_;
  uint32_t least_;
  float factor_, smallest_normal_;
};

struct Widening {
  RawOperand from;
  Order order;
  WideOperand to;
  uint8_t* values;
  Decoder element;
  Decoder scale;
  int code_bits;
  int block_shift;       // 0: no scales
  int widened_mantissa;  // 0: the reading does not widen
  // A run's elements are evenly spaced and share their scale. Measuring them needs no rounding.
  bool in_runs;
};

// Of some elements. Sums are rounded up, so the bounds that rest on them hold.
struct Size {
  float squares = 0;
  float quantum = kInfinity;

  __device__ void Add(const Size& other) {
    squares = __fadd_ru(squares, other.squares);
    quantum = fminf(quantum, other.quantum);
  }
  __device__ void AddLanes(int lanes) {
    for (int distance = 1; distance < lanes; distance *= 2)
      Add({__shfl_xor_sync(~0U, squares, distance), __shfl_xor_sync(~0U, quantum, distance)});
  }
  __device__ float Spread() const { return __fdiv_ru(__fsqrt_ru(squares), quantum); }
};

__device__ inline float LowestBit(float size) {
  const uint32_t bits = __float_as_uint(size);
  return (bits & 0x7FFFFF) == 0 ? size : size - __uint_as_float(bits & (bits - 1));
}

__device__ inline uint32_t Narrowed(bool to_f16, float low, float high) {
  return to_f16 ? CastPair<false>(low, high) : CastPair<true>(low, high);
}

__device__ inline float HalfOf(bool of_f16, uint32_t pair, int half) {
  const uint32_t code = half == 0 ? pair & 0xFFFF : pair >> 16;
  return of_f16 ? __half2float(__ushort_as_half(code)) : __uint_as_float(code << 16);
}

enum Oddity : uint32_t { kHasNan = 1, kHasInfinity = 2, kIsRounded = 4 };

struct Run {
  uint4 stored = {};  // bytes take only x and y
  Size size;
  uint32_t group = 0;  // as in WideOperand::groups
  uint32_t oddities = 0;
};

__device__ inline uint32_t GroupOf(uint32_t non_zero, float nominal_scale) {
  return non_zero == 0 ? 0
                       : non_zero | ((__float_as_uint(nominal_scale) & 0x7F800000) - 0x3F800000);
}

// From the size of some elements to that of their products with a scale.
__device__ inline Size Scaled(const Size& size, float scale, float nominal_scale) {
  if (scale == 0) return {};
  return {__fmul_ru(__fmul_ru(size.squares, nominal_scale), nominal_scale),
          size.quantum * LowestBit(scale)};
}

// For FP4 into bf16. Each code selects its doubled magnitude from a table of bytes.
__device__ inline Run QuickFp4Run(const Widening& job, uint32_t word, float scale) {
  const auto widened = [&](int half) {
    return Multiply(Multiply(Nvfp4Reader::Tiny({{word}}, half), Bf16Power(126)),
                    CastPair<true>(scale, scale));
  };
  const uint2 low = widened(0);
  const uint2 high = widened(1);
  const uint32_t magnitudes = word & 0x77777777;
  uint32_t squares = 0;
  uint32_t bits = 0;
#pragma unroll
  for (const uint32_t four : {magnitudes, magnitudes >> 16}) {
    const uint32_t nominal = Permute(0x03020200, 0x0C080604, four);
    squares = __dp4a(nominal, nominal, squares);
    bits |= Permute(0x03020100, 0x0C080604, four);
  }
  bits |= bits >> 16;
  bits = (bits | bits >> 8) & 0xFF;
  uint32_t non_zero = (magnitudes | magnitudes >> 1 | magnitudes >> 2) & 0x11111111;
  non_zero = (non_zero | non_zero >> 3) & 0x03030303;
  non_zero = (non_zero | non_zero >> 6) & 0x000F000F;
  non_zero = (non_zero | non_zero >> 12) & 0xFF;
  const float nominal_scale = job.scale.Nominal(scale);
  const Size size = {0.25F * squares, bits == 0 ? kInfinity : 0.5F * (bits & -bits)};
  return {{low.x, low.y, high.x, high.y},
          Scaled(size, scale, nominal_scale),
          scale == 0 ? 0 : GroupOf(non_zero, nominal_scale)};
}

// False if some code is no number.
template <int Bits>
__device__ bool QuickRun(const Widening& job, const uint4& words, float scale, Run& run) {
  float values[kRun];
  uint32_t largest = 0;
  uint32_t below_quantum =
      __float_as_uint(kInfinity) - 1;  // so that a zero wraps, and is passed over
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const uint32_t code = Word(words, i * Bits / 32) >> (i * Bits % 32);
    const uint32_t magnitude = job.element.Magnitude(code);
    const float size = job.element.Size(magnitude);
    largest = max(largest, magnitude);
    values[i] = job.element.Signed(code, size) * scale;
    squares = __fmaf_ru(job.element.Nominal(size), job.element.Nominal(size), squares);
    below_quantum = min(below_quantum, __float_as_uint(LowestBit(size)) - 1);
  }
  const auto pair = [&](int i) {
    return Narrowed(job.to.storage == Storage::kF16, values[i], values[i + 1]);
  };
  if (job.values != nullptr) run.stored = {pair(0), pair(2), pair(4), pair(6)};
  run.size = Scaled({squares, __uint_as_float(below_quantum + 1)}, scale, job.scale.Nominal(scale));
  return job.element.AreNumbers(largest);
}

// For any layout, order and value. `position` counts from the start of a slice, which has `length`
// elements from `first` on.
__device__ __noinline__ inline Run CarefulRun(const Widening& job, int batch, int row,
                                              int64_t first, int length, int position) {
  const Path& path = job.order.path;
  const auto load = [&](const Region& region, int64_t column) -> uint32_t {
    const uint8_t* item = region.At(batch, row, column);
    return region.item_bytes == 1 ? item[0] : item[0] | item[1] << 8;
  };
  const bool stores_f16 = job.to.storage == Storage::kF16;
  const bool widens_to_f16 = job.widened_mantissa == 10;
  const int stored_bits = job.to.storage == Storage::kBytes ? 8 : 16;
  Run run;
  uint64_t halves[2] = {};
#pragma unroll 1
  for (int i = 0; i < kRun && position + i < path.Positions(length); ++i) {
    int64_t k = path.Source(position + i, length);
    if (k >= length) continue;
    k += first;
    const uint32_t code = job.code_bits == 4 ? load(job.from.codes, k / 2) >> k % 2 * 4 & 15
                                             : load(job.from.codes, k);
    const float element = job.element(code);
    const float scale =
        job.block_shift == 0 ? 1 : job.scale(load(job.from.scales, k >> job.block_shift));
    float value = element * scale;
    if (job.widened_mantissa != 0)
      value = HalfOf(widens_to_f16, Narrowed(widens_to_f16, value, 0), 0);
    const uint32_t narrow = Narrowed(stores_f16, value, 0);
    const uint64_t placed = uint64_t{stored_bits == 8 ? code : narrow} << (i * stored_bits % 64);
    halves[0] |= i * stored_bits < 64 ? placed : 0;
    halves[1] |= i * stored_bits < 64 ? 0 : placed;

    const float size = fabsf(value);
    if (isnan(size)) {
      run.oddities |= kHasNan;
    } else if (size == kInfinity) {
      run.oddities |= isinf(element) ? kHasInfinity : kIsRounded;
    } else if (size != 0) {
      if (HalfOf(stores_f16, narrow, 0) != value) run.oddities |= kIsRounded;
      const float nominal = job.widened_mantissa != 0
                                ? fmaxf(size, widens_to_f16 ? 0x1p-14F : 0x1p-126F)
                                : job.element.Nominal(element) * job.scale.Nominal(scale);
      run.size.Add({__fmul_ru(nominal, nominal), LowestBit(size)});
      run.group |= GroupOf(1U << i, job.scale.Nominal(scale));
    }
  }
  memcpy(&run.stored, halves, sizeof halves);
  return run;
}

}  // namespace fpemu::cuda
