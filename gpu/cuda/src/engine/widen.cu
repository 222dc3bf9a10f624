// Copies an operand into the form that the tile kernels take, and measures its rows on the way.
#include "engine/widen_run.cuh"

namespace fpemu::cuda {
namespace {

constexpr int kWidenThreads = 128;  // a block takes one row

// A run as it has been loaded.
struct Loaded {
  int first = 0;  // see CarefulRun
  int length = 0;
  int position = 0;
  bool whole = false;  // `words` and `scale` hold the run
  uint4 words = {};
  uint32_t scale = 0;
};

template <int Bits>
class RunReader {
 public:
  __device__ RunReader(const Widening& job, int batch, int row)
      : job_(job),
        batch_(batch),
        row_(row),
        codes_(job.from.codes.At(batch, row, 0)),
        scales_(job.from.scales.At(batch, row, 0)) {}

  __device__ Loaded Load(unsigned position) const {
    Loaded run = Locate(position);
    if (!job_.in_runs || run.position + kRun > run.length) return run;
    const unsigned k = run.first + run.position;
    const Axis& columns = job_.from.codes.placement.column;
    const int64_t stride = columns.modes[0].stride;
    using Item = std::conditional_t<Bits == 16, uint16_t, uint8_t>;
    const uint8_t* items = codes_ + OffsetOf(columns, Bits == 4 ? k / 2 : k) * sizeof(Item);
    const auto address = reinterpret_cast<uintptr_t>(items);
    if (stride == 1 && address % Bits == 0) {
      if constexpr (Bits == 4) run.words.x = *reinterpret_cast<const uint32_t*>(items);
      if constexpr (Bits == 8)
        reinterpret_cast<uint2&>(run.words) = *reinterpret_cast<const uint2*>(items);
      if constexpr (Bits == 16) run.words = *reinterpret_cast<const uint4*>(items);
    } else {
      if (address % sizeof(Item) != 0) return run;
      uint32_t words[4] = {};
#pragma unroll
      for (int byte = 0; byte < Bits; byte += sizeof(Item))
        words[byte / 4] |= uint32_t{*reinterpret_cast<const Item*>(items + byte * stride)}
                           << byte % 4 * 8;
      run.words = {words[0], words[1], words[2], words[3]};
    }
    if (job_.block_shift != 0)
      run.scale = scales_[OffsetOf(job_.from.scales.placement.column, k >> job_.block_shift)];
    run.whole = true;
    return run;
  }

  __device__ Run Convert(const Loaded& loaded) const {
    if (loaded.length == 0) return {};
    const float scale = job_.block_shift == 0 ? 1 : job_.scale(loaded.scale);
    // Within this range, bf16 holds any element of up to 8 bits times its scale.
    if (loaded.whole && scale < 0x1p60F && (scale > 0x1p-60F || scale == 0)) {
      if (Bits == 8 && job_.to.storage == Storage::kBytes) return {loaded.words};
      if constexpr (Bits == 4) {
        if (job_.to.storage == Storage::kBf16) return QuickFp4Run(job_, loaded.words.x, scale);
      }
      Run run;
      if (QuickRun<Bits>(job_, loaded.words, scale, run)) return run;
    }
    return CarefulRun(job_, batch_, row_, loaded.first, loaded.length, loaded.position);
  }

 private:
  // Axis::Offset, in 32 bits.
  __device__ static int64_t OffsetOf(const Axis& axis, unsigned index) {
    if (axis.rank == 1) return index * axis.modes[0].stride;
    int64_t offset = 0;
#pragma unroll 1
    for (int i = 0; i + 1 < axis.rank; ++i) {
      const auto shape = static_cast<unsigned>(axis.modes[i].shape);
      offset += index % shape * axis.modes[i].stride;
      index /= shape;
    }
    return offset + index * axis.modes[axis.rank - 1].stride;
  }

  __device__ Loaded Locate(unsigned position) const {
    const Order& order = job_.order;
    if (position >= order.positions()) return {};
    int64_t first = 0;
    if (order.length < order.k) {
      const unsigned segment = position / order.segment_positions;
      position %= order.segment_positions;
      first = (segment + int64_t{position / order.slice_positions} * order.segments) * order.length;
      position %= order.slice_positions;
    }
    if (order.step != order.step_positions) {
      const unsigned within = position % order.step_positions;
      if (within >= order.step) return {};
      position = position / order.step_positions * order.step + within;
    }
    if (first >= order.k) return {};
    return {static_cast<int>(first), min(order.length, static_cast<int>(order.k - first)),
            static_cast<int>(position)};
  }

  const Widening& job_;
  int batch_;
  int row_;
  const uint8_t* codes_;
  const uint8_t* scales_;
};

// What a thread has learned of its row.
struct Measures {
  Size size;
  float step_spread = 0;  // squared
  uint32_t oddities = 0;
};

// Non-negative floats are ordered as their bits are.
__device__ void Raise(float* bound, float value) {
  if (value > *bound) atomicMax(reinterpret_cast<int*>(bound), __float_as_int(value));
}

__device__ void WriteSize(const WideOperand& to, Measures row) {
  __shared__ uint4 by_warp[kWidenThreads / 32];
  row.size.AddLanes(32);
  row.step_spread = __int_as_float(__reduce_max_sync(~0U, __float_as_int(row.step_spread)));
  row.oddities = __reduce_or_sync(~0U, row.oddities);
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = std::bit_cast<uint4>(row);
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < kWidenThreads / 32; ++warp) {
    const auto other = std::bit_cast<Measures>(by_warp[warp]);
    row.size.Add(other.size);
    row.step_spread = fmaxf(row.step_spread, other.step_spread);
    row.oddities |= other.oddities;
  }
  const RowSize size = {__fsqrt_ru(row.size.squares),
                        row.size.quantum,
                        row.size.Spread(),
                        __fsqrt_ru(row.step_spread),
                        (row.oddities & kHasNan) != 0,
                        (row.oddities & kHasInfinity) != 0,
                        (row.oddities & kIsRounded) != 0};
  to.sizes[blockIdx.x] = size;
  if (to.largest == nullptr) return;
  Raise(&to.largest->row, size.is_moderate() ? size.spread : kInfinity);
  Raise(&to.largest->step, size.step_spread);
}

template <int Bits>
__global__ void __launch_bounds__(kWidenThreads, 6)
    WidenKernel(const __grid_constant__ Widening job) {
  const RunReader<Bits> reader(job, blockIdx.x / job.from.codes.rows,
                               blockIdx.x % job.from.codes.rows);
  const int positions = job.order.positions();
  uint8_t* const values = job.values + int64_t{blockIdx.x} * job.to.pitch;
  Measures row;
  Loaded next = reader.Load(kRun * threadIdx.x);
#pragma unroll 1
  for (int first = 0; first < positions; first += kRun * kWidenThreads) {
    const int position = first + kRun * threadIdx.x;
    const Loaded loaded = next;
    next = reader.Load(position + kRun * kWidenThreads);
    Run run = reader.Convert(loaded);
    if (position < positions && job.values != nullptr) {
      if (job.to.storage == Storage::kBytes) {
        *reinterpret_cast<uint2*>(values + position) = {run.stored.x, run.stored.y};
      } else {
        *reinterpret_cast<uint4*>(values + int64_t{2} * position) = run.stored;
      }
    }
    row.size.Add(run.size);
    row.oddities |= run.oddities;
    if (Bits != 4 || job.to.sizes == nullptr) continue;
    const uint32_t second = __shfl_down_sync(~0U, run.group, 1);
    if (job.to.groups != nullptr && position < positions && threadIdx.x % 2 == 0) {
      job.to.groups[(int64_t{blockIdx.x} * positions + position) / kGroupSize] =
          run.group | (second & 0xFF800000) | (second & 0xFF) << 8;
    }
    // The quantum of a moderate row is a normal power of two, so this is its inverse.
    run.size.AddLanes(kUsualStep / kRun);
    const float inverse = __int_as_float(max(0x7F000000 - __float_as_int(run.size.quantum), 0));
    row.step_spread = fmaxf(row.step_spread, run.size.squares * inverse * inverse);
  }
  if (job.to.sizes != nullptr) WriteSize(job.to, row);
}

__global__ void SpreadScalesKernel(const __grid_constant__ SumsJob job, const Order order,
                                   int operand, float* to) {
  const int rows = operand == 0 ? job.m : job.n;
  const int64_t tiles = InWholeTiles(rows) / kTileSide;
  const int64_t block = blockIdx.x / tiles;
  const int row = blockIdx.x % tiles * kTileSide + threadIdx.x;
  to[int64_t{blockIdx.x} * kTileSide + threadIdx.x] = job.FloatScale(
      operand, block / order.segments, min(row, rows - 1), block % order.segments * order.length);
}

}  // namespace

void Widen(const SumsJob& job, int operand, const RawOperand& from, const Order& order,
           const WideOperand& to, uint8_t* values, cudaStream_t stream) {
  if (to.float_scales != nullptr) {
    const int64_t tiles = InWholeTiles(from.codes.rows) / kTileSide * job.batches * order.segments;
    SpreadScalesKernel<<<Blocks(tiles), kTileSide, 0, stream>>>(job, order, operand,
                                                                to.float_scales);
  }
  const Reading& reading = operand == 0 ? job.datapath.a : job.datapath.b;
  const BlockFormat& format = reading.format;
  const Axis& columns = from.codes.placement.column;
  const bool widens = reading.mode == Reading::Mode::kWidened;
  const bool may_round = widens && (reading.widened == kF16 || format.element == kF16);
  const Widening widening = {.from = from,
                             .order = order,
                             .to = to,
                             .values = values,
                             .element = Decoder(format.element),
                             .scale = Decoder(format.scaled() ? format.scale : kE8M0),
                             .code_bits = 8 * format.item_bytes() / format.elements_per_item(),
                             .block_shift = format.scaled() ? BitWidth(format.block) - 1 : 0,
                             .widened_mantissa = widens ? reading.widened.mantissa_bits : 0,
                             .in_runs = order.path.k_width == 0 && order.path.k_residue == 0 &&
                                        !(may_round && to.sizes != nullptr) &&
                                        (order.length == order.k || order.length % kRun == 0) &&
                                        (columns.rank == 1 || columns.modes[0].shape % kRun == 0)};
  const auto kernel = widening.code_bits == 4   ? WidenKernel<4>
                      : widening.code_bits == 8 ? WidenKernel<8>
                                                : WidenKernel<16>;
  if (values != nullptr || to.sizes != nullptr)
    kernel<<<Blocks(int64_t{job.batches} * from.codes.rows), kWidenThreads, 0, stream>>>(widening);
  Check(cudaGetLastError(), "widening an operand");
}

}  // namespace fpemu::cuda
