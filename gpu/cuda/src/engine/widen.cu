// Copies an operand into the form that the tile kernels take, and measures its rows on the way.
#include <cuda_fp16.h>

#include "engine/jobs.h"
#include "store.cuh"

namespace fpemu::cuda {
namespace {

constexpr int kWidenThreads = 128;  // a block takes one row
constexpr int kRun = 8;             // the positions that a thread takes at a time
constexpr float kInfinity = std::numeric_limits<float>::infinity();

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
  Decoder element;
  Decoder scale;
  int code_bits;
  int block_shift;       // 0: no scales
  int widened_mantissa;  // 0: the reading does not widen
  bool in_runs;          // the elements of a run lie side by side, and share their scale
};

struct Run {
  uint32_t codes[kRun] = {};
  float scales[kRun];
};

__device__ inline uint32_t LoadCode(const Region& region, int batch, int row, int column) {
  const uint8_t* item = region.At(batch, row, column);
  return region.item_bytes == 1 ? item[0] : item[0] | item[1] << 8;
}

// The code, and the scale's code in the upper half.
__device__ __noinline__ uint32_t ElementAt(const Widening& job, int batch, int row, int64_t k) {
  const int pair = job.code_bits == 4 ? 1 : 0;
  const uint32_t item = LoadCode(job.from.codes, batch, row, k >> pair);
  const uint32_t code = pair == 1 ? item >> k % 2 * 4 & 15 : item;
  if (job.block_shift == 0) return code;
  return code | LoadCode(job.from.scales, batch, row, k >> job.block_shift) << 16;
}

__device__ __noinline__ int64_t SourceOf(const Path& path, int position, int length) {
  return position < path.Positions(length) ? path.Source(position, length) : length;
}

// False, with nothing read, if the items are not aligned.
__device__ bool ReadAligned(const Widening& job, int batch, int row, int k, Run& run) {
  const int bits = job.code_bits;
  const uint8_t* items = job.from.codes.At(batch, row, bits == 4 ? k / 2 : k);
  if ((reinterpret_cast<uintptr_t>(items) & (bits - 1)) != 0) return false;
  const float scale =
      job.block_shift == 0 ? 1 : job.scale(*job.from.scales.At(batch, row, k >> job.block_shift));
  const auto unpack = [&]<int Words>(std::array<uint32_t, Words> words) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      run.codes[i] = words[i * Words / kRun] >> (4 * Words * i % 32) & ((1U << 4 * Words) - 1);
      run.scales[i] = scale;
    }
  };
  if (bits == 4) {
    unpack.operator()<1>({*reinterpret_cast<const uint32_t*>(items)});
  } else if (bits == 8) {
    const uint2 words = *reinterpret_cast<const uint2*>(items);
    unpack.operator()<2>({words.x, words.y});
  } else {
    const uint4 words = *reinterpret_cast<const uint4*>(items);
    unpack.operator()<4>({words.x, words.y, words.z, words.w});
  }
  return true;
}

__device__ Run ReadRun(const Widening& job, int batch, int row, unsigned position) {
  const Order& order = job.order;
  int64_t first = 0;  // of the slice
  if (order.length < order.k) {
    const unsigned segment = position / order.segment_positions;
    position %= order.segment_positions;
    first = (segment + int64_t{position / order.slice_positions} * order.segments) * order.length;
    position %= order.slice_positions;
  }
  int length = max(min(int64_t{order.length}, order.k - first), int64_t{0});
  if (order.step != order.step_positions) {
    const unsigned within = position % order.step_positions;
    if (within >= order.step) length = 0;
    position = position / order.step_positions * order.step + within;
  }
  Run run;
  if (job.in_runs && position + kRun <= length &&
      ReadAligned(job, batch, row, first + position, run))
    return run;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    run.scales[i] = 1;
    const int64_t k = length == 0 ? 0 : SourceOf(order.path, position + i, length);
    if (k >= length) continue;
    const uint32_t both = ElementAt(job, batch, row, first + k);
    run.codes[i] = both & 0xFFFF;
    if (job.block_shift != 0) run.scales[i] = job.scale(both >> 16);
  }
  return run;
}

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

__device__ float LowestBit(float size) {
  const uint32_t bits = __float_as_uint(size);
  return (bits & 0x7FFFFF) == 0 ? size : size - __uint_as_float(bits & (bits - 1));
}

__device__ uint32_t Narrowed(bool to_f16, float low, float high) {
  return to_f16 ? CastPair<false>(low, high) : CastPair<true>(low, high);
}

__device__ float HalfOf(bool of_f16, uint32_t pair, int half) {
  const uint32_t code = half == 0 ? pair & 0xFFFF : pair >> 16;
  return of_f16 ? __half2float(__ushort_as_half(code)) : __uint_as_float(code << 16);
}

// What a thread has learned of its row.
struct Measures {
  Size size;
  float step_spread = 0;
  bool has_nan = false;
  bool is_rounded = false;
};

// Returns the run's 16-bit numbers.
template <bool Measuring>
__device__ uint4 Convert(const Widening& job, const Run& run, Size& size, Measures& row,
                         uint32_t& non_zero) {
  const bool stores_f16 = job.to.storage == Storage::kF16;
  const bool widens_to_f16 = job.widened_mantissa == 10;
  uint32_t pairs[kRun / 2];
#pragma unroll
  for (int i = 0; i < kRun; i += 2) {
    const float elements[] = {job.element(run.codes[i]), job.element(run.codes[i + 1])};
    float values[] = {elements[0] * run.scales[i], elements[1] * run.scales[i + 1]};
    if (job.widened_mantissa != 0) {
      const uint32_t pair = Narrowed(widens_to_f16, values[0], values[1]);
      values[0] = HalfOf(widens_to_f16, pair, 0);
      values[1] = HalfOf(widens_to_f16, pair, 1);
    }
    pairs[i / 2] = Narrowed(stores_f16, values[0], values[1]);
#pragma unroll
    for (int h = 0; Measuring && h < 2; ++h) {
      const float magnitude = fabsf(values[h]);
      row.has_nan |= isnan(magnitude);
      row.is_rounded |= (magnitude == kInfinity && fabsf(elements[h]) != kInfinity) ||
                        (!isnan(magnitude) && HalfOf(stores_f16, pairs[i / 2], h) != values[h]);
      if (!(magnitude > 0 && magnitude < kInfinity)) continue;
      const float nominal =
          job.widened_mantissa != 0
              ? fmaxf(magnitude, widens_to_f16 ? 0x1p-14F : 0x1p-126F)
              : job.element.Nominal(elements[h]) * job.scale.Nominal(run.scales[i + h]);
      size.squares = __fmaf_ru(nominal, nominal, size.squares);
      size.quantum = fminf(size.quantum, LowestBit(magnitude));
      non_zero |= 1U << (i + h);
    }
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// Non-negative floats are ordered as their bits are.
__device__ void Raise(float* bound, float value) {
  if (value > *bound) atomicMax(reinterpret_cast<int*>(bound), __float_as_int(value));
}

__device__ void WriteSize(const WideOperand& to, Measures row) {
  __shared__ Size sizes[kWidenThreads / 32];
  __shared__ float step_spreads[kWidenThreads / 32];
  row.size.AddLanes(32);
  const int step_spread = __reduce_max_sync(~0U, __float_as_int(row.step_spread));
  if (threadIdx.x % 32 == 0) {
    sizes[threadIdx.x / 32] = row.size;
    step_spreads[threadIdx.x / 32] = __int_as_float(step_spread);
  }
  const bool has_nan = __syncthreads_or(row.has_nan) != 0;
  const bool is_rounded = __syncthreads_or(row.is_rounded) != 0;
  if (threadIdx.x != 0) return;
  Size all;
  for (int warp = 0; warp < kWidenThreads / 32; ++warp) {
    all.Add(sizes[warp]);
    row.step_spread = fmaxf(row.step_spread, step_spreads[warp]);
  }
  const RowSize size = {__fsqrt_ru(all.squares), all.quantum, all.Spread(),
                        row.step_spread,         has_nan,     is_rounded};
  to.sizes[blockIdx.x] = size;
  if (to.largest == nullptr) return;
  Raise(&to.largest->row, size.is_moderate() ? size.spread : kInfinity);
  Raise(&to.largest->step, size.step_spread);
}

template <bool Measuring>
__global__ void __launch_bounds__(kWidenThreads) WidenKernel(const __grid_constant__ Widening job) {
  const int batch = blockIdx.x / job.from.codes.rows;
  const int row = blockIdx.x % job.from.codes.rows;
  const int positions = job.order.positions();
  uint8_t* const values = job.to.values + int64_t{blockIdx.x} * job.to.pitch;
  Measures measures;
#pragma unroll 1
  for (int first = 0; first < positions; first += kRun * kWidenThreads) {
    const int position = first + kRun * threadIdx.x;
    Size size;
    uint32_t group = 0;
    if (position < positions) {
      const Run run = ReadRun(job, batch, row, position);
      if (!Measuring && job.to.storage == Storage::kBytes) {
        const uint32_t* codes = run.codes;
        *reinterpret_cast<uint2*>(values + position) = {
            codes[0] | codes[1] << 8 | codes[2] << 16 | codes[3] << 24,
            codes[4] | codes[5] << 8 | codes[6] << 16 | codes[7] << 24};
        continue;
      }
      *reinterpret_cast<uint4*>(values + int64_t{2} * position) =
          Convert<Measuring>(job, run, size, measures, group);
      if (group != 0)
        group |= (__float_as_uint(job.scale.Nominal(run.scales[0])) & 0x7F800000) - 0x3F800000;
    }
    if constexpr (Measuring) {
      const uint32_t next = __shfl_down_sync(~0U, group, 1);
      if (job.to.groups != nullptr && position < positions && threadIdx.x % 2 == 0) {
        job.to.groups[(int64_t{blockIdx.x} * positions + position) / kGroupSize] =
            group | (next & 0xFF800000) | (next & 0xFF) << 8;
      }
      measures.size.Add(size);
      size.AddLanes(kUsualStep / kRun);
      measures.step_spread = fmaxf(measures.step_spread, size.Spread());
    }
  }
  if constexpr (Measuring) WriteSize(job.to, measures);
}

}  // namespace

void Widen(const Reading& reading, const RawOperand& from, int batches, const Order& order,
           const WideOperand& to, cudaStream_t stream) {
  const BlockFormat& format = reading.format;
  const Axis& columns = from.codes.placement.column;
  const Widening job = {.from = from,
                        .order = order,
                        .to = to,
                        .element = Decoder(format.element),
                        .scale = Decoder(format.scaled() ? format.scale : kE8M0),
                        .code_bits = 8 * format.item_bytes() / format.elements_per_item(),
                        .block_shift = format.scaled() ? BitWidth(format.block) - 1 : 0,
                        .widened_mantissa = reading.mode == Reading::Mode::kWidened
                                                ? reading.widened.mantissa_bits
                                                : 0,
                        .in_runs = order.path.k_width == 0 && order.path.k_residue == 0 &&
                                   (order.length == order.k || order.length % kRun == 0) &&
                                   columns.modes[0].stride == 1 &&
                                   (columns.rank == 1 || columns.modes[0].shape % kRun == 0)};
  const auto kernel = to.sizes != nullptr ? WidenKernel<true> : WidenKernel<false>;
  kernel<<<Blocks(int64_t{batches} * from.codes.rows), kWidenThreads, 0, stream>>>(job);
  Check(cudaGetLastError(), "widening an operand");
}

}  // namespace fpemu::cuda
