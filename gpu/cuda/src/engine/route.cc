#include "engine/route.h"

#include <algorithm>
#include <array>

#include "operands.h"
#include "selftest/selftest.h"

namespace fpemu::cuda {
namespace {

int64_t RoundUp(int64_t count, int64_t multiple) { return CeilDiv(count, multiple) * multiple; }

// What the matrix instruction gets.
BlockFormat FactorFormat(const Reading& reading) {
  return reading.mode == Reading::Mode::kWidened ? Unscaled(reading.widened) : reading.format;
}

bool IsNative(const Datapath& datapath) {
  if (datapath.algorithm != Algorithm::kT) return false;
  std::optional<Datapath> own =
      ConfirmedDatapath(FactorFormat(datapath.a), FactorFormat(datapath.b));
  if (!own) return false;
  own->a = datapath.a;
  own->b = datapath.b;
  return *own == datapath;
}

Storage StorageOf(Rung rung, const Reading& reading) {
  const BlockFormat format = FactorFormat(reading);
  if (rung == Rung::kNative && format.item_bytes() == 1) return Storage::kBytes;
  return rung != Rung::kGroups && format.element == kF16 ? Storage::kF16 : Storage::kBf16;
}

// None if the zeros would make the operands many times as long.
std::optional<Order> OrderOf(const SumsJob& job, Storage storage) {
  Order order = {.path = job.path, .k = job.k};
  if (job.promotion.block != 0) {
    order.path = Promotion::Within(job.path);
    order.path.k_slice = job.promotion.Length(job.path);
  }
  const Path& path = order.path;
  const int64_t length = path.SliceLength(job.k);
  const int64_t segments = path.Accumulators(job.k);
  const int stage = storage == Storage::kBytes ? kStageBytes : kStageBytes / 2;
  // Each slice starts a step, and a step of G starts a stage.
  const bool grouped = job.datapath.algorithm == Algorithm::kG;
  order.step = grouped ? job.datapath.step : storage == Storage::kBytes ? 32 : 16;
  order.step_positions = grouped ? static_cast<int>(RoundUp(order.step, stage)) : order.step;
  const int64_t slice = CeilDiv(path.Positions(length), order.step) * order.step_positions;
  const int64_t segment = RoundUp(slice * CeilDiv(CeilDiv(job.k, length), segments), stage);
  if (segment * segments > std::min<int64_t>(int64_t{4} * job.k + 1024, 1 << 30))
    return std::nullopt;
  order.length = static_cast<int>(length);
  order.segments = static_cast<int>(segments);
  order.slice_positions = static_cast<int>(slice);
  order.segment_positions = static_cast<int>(segment);
  return order;
}

Rung RungByArithmetic(const SumsJob& job) {
  const Datapath& datapath = job.datapath;
  const Path& path = job.path;
  const BlockFormat& a = datapath.a.format;
  const BlockFormat& b = datapath.b.format;
  const auto is_wide = [](const Reading& reading) {
    return reading.format.item_bytes() > 2 || FactorFormat(reading).item_bytes() > 2;
  };
  if (CurrentCard().capability < 80 || datapath.accumulator != kF32 || is_wide(datapath.a) ||
      is_wide(datapath.b) || (job.promotion.block != 0 && job.promotion.Across(path) != Path{})) {
    return Rung::kScalar;
  }
  if (IsNative(datapath)) return Rung::kNative;
  // Moderate rows have no lead below this.
  constexpr int kLowestLead = -90;
  const bool aligns =
      (datapath.algorithm == Algorithm::kT || datapath.algorithm == Algorithm::kG) &&
      datapath.min_exponent <= kLowestLead && job.acc.data == nullptr;
  if (datapath.algorithm != Algorithm::kExact && !aligns) return Rung::kScalar;
  const bool in_groups = a.element == kE2M1 && b.element == kE2M1 &&
                         path.k_slice % kGroupSize == 0 && path.k_width == 0 && path.k_residue == 0;
  return in_groups ? Rung::kGroups : Rung::kDoubles;
}

template <typename T>
T ReadBack(const T* on_device, cudaStream_t stream) {
  T value;
  Check(cudaMemcpyAsync(&value, on_device, sizeof value, cudaMemcpyDeviceToHost, stream),
        "emulating");
  Check(cudaStreamSynchronize(stream), "emulating");
  return value;
}

// One product on tensor cores.
class Climb {
 public:
  Climb(const SumsJob& job, Rung first, cudaStream_t stream)
      : job_{job}, first_(first), stream_(stream), scratch_(stream) {
    const Datapath& datapath = job.datapath;
    job_.order = OrderOf(job, StorageOf(first, datapath.a)).value();
    // With spreads below 2^(F + 1), the grid divides the quantum in every step, and a step of G is
    // C <- RZ(C + sum). Below 2^(P + 1), no step's result is cut either.
    job_.cuts = datapath.algorithm == Algorithm::kG;
    const int bits =
        job_.cuts ? datapath.grid_bits : std::min(datapath.grid_bits, datapath.result_bits);
    job_.most_spread = static_cast<float>(PowerOfTwo(bits + 1));
    if (first == Rung::kNative) return;
    found_ = scratch_.Take<Found>(1);
    Check(cudaMemsetAsync(found_, 0, sizeof(Found), stream), "emulating");
  }

  // Returns kScalar if outputs are left.
  Rung Run(const RawOperand& a, const RawOperand& b, const Output* direct) {
    job_.a = Widened(job_.datapath.a, a, 0);
    job_.b = Widened(job_.datapath.b, b, 1);
    if (first_ == Rung::kNative) {
      (job_.a.storage == Storage::kBytes ? NativeFp8Sums : NativeSums)(job_, stream_);
      return first_;
    }
    if (MayGoStepwise() && TryStepwise(direct)) return Rung::kStepwise;
    job_.unproven = &found_->unproven[0];
    ProvenSums(job_, first_ == Rung::kGroups, stream_);
    if (ReadBack(job_.unproven, stream_) == 0) return first_;
    if (!IsUsualG()) return Rung::kScalar;
    job_.unproven = &found_->unproven[1];
    AlignedSums(job_, stream_);
    return ReadBack(job_.unproven, stream_) == 0 ? Rung::kAligned : Rung::kScalar;
  }

 private:
  struct Found {
    std::array<LargestSpreads, 2> largest;
    std::array<int, 2> unproven;
  };

  bool IsUsualG() const { return job_.cuts && job_.datapath.step == kUsualStep; }

  // That kernel is twice as quick, but costs a wait, and has large tiles.
  bool MayGoStepwise() const {
    constexpr int64_t kManyOutputs = 1 << 20;
    return IsUsualG() && job_.order.length == job_.k && job_.promotion.block == 0 &&
           job_.path.partial == kF32 && job_.path.total == kF32 &&
           int64_t{job_.batches} * job_.m * job_.n >= kManyOutputs &&
           CurrentCard().capability == 90;
  }

  bool TryStepwise(const Output* direct) {
    const auto [a, b] = ReadBack(&found_->largest, stream_);
    if (!(double{a.step} * b.step < 0x1p24 && double{a.row} * b.row < job_.most_spread))
      return false;
    const auto dense = [](const WideOperand& wide, int64_t rows) {
      return Dense{wide.values, wide.pitch, wide.pitch * rows};
    };
    const Output bare = {job_.batches,
                         job_.m,
                         job_.n,
                         sizeof(float),
                         {job_.sums, int64_t{job_.m} * job_.n, job_.n, 1}};
    WgmmaStepwise(dense(job_.a, job_.m), dense(job_.b, job_.n), job_.k,
                  direct != nullptr ? *direct : bare, stream_);
    return true;
  }

  // Its rows, if the operand lies just as a copy of it would.
  std::optional<Dense> InPlace(const Reading& reading, const RawOperand& raw,
                               Storage storage) const {
    const Order& order = job_.order;
    const bool same_items = reading.mode == Reading::Mode::kDirect && !reading.format.scaled() &&
                            (storage == Storage::kBytes || reading.format.item_bytes() == 2);
    const bool same_order = order.positions() == order.k &&
                            order.slice_positions == order.segment_positions &&
                            order.path.k_width == 0 && order.path.k_residue == 0;
    const std::optional<Dense> dense = same_items && same_order ? AsDense(raw.codes) : std::nullopt;
    const bool stacked =
        dense && dense->row_stride < INT32_MAX &&
        (job_.batches == 1 || dense->batch_stride == dense->row_stride * raw.codes.rows);
    return stacked ? dense : std::nullopt;
  }

  WideOperand Widened(const Reading& reading, const RawOperand& raw, int operand) {
    const int64_t lines = int64_t{job_.batches} * raw.codes.rows;
    const int positions = job_.order.positions();
    WideOperand wide = {StorageOf(first_, reading)};
    wide.pitch = static_cast<uint32_t>(positions) * (wide.storage == Storage::kBytes ? 1 : 2);
    job_.stages = static_cast<int>(wide.pitch / kStageBytes / job_.order.segments);
    uint8_t* copy = nullptr;
    if (const std::optional<Dense> dense = InPlace(reading, raw, wide.storage)) {
      wide.values = static_cast<const uint8_t*>(dense->data);
      wide.pitch = dense->row_stride;
    } else {
      wide.values = copy = scratch_.Take<uint8_t>(lines * wide.pitch);
    }
    if (first_ != Rung::kNative) wide.sizes = scratch_.Take<RowSize>(lines);
    if (MayGoStepwise()) wide.largest = &found_->largest[operand];
    if (IsUsualG()) wide.groups = scratch_.Take<uint32_t>(lines * positions / kGroupSize);
    if (job_.promotion.block != 0)
      wide.float_scales =
          scratch_.Take<float>(InWholeTiles(raw.codes.rows) * job_.batches * job_.order.segments);
    Widen(job_, operand, raw, job_.order, wide, copy, stream_);
    return wide;
  }

  TileJob job_;
  Rung first_;
  cudaStream_t stream_;
  Scratch scratch_;
  Found* found_ = nullptr;
};

}  // namespace

Rung FirstRung(const SumsJob& job) {
  const Rung rung = RungByArithmetic(job);
  return rung == Rung::kScalar || OrderOf(job, StorageOf(rung, job.datapath.a)) ? rung
                                                                                : Rung::kScalar;
}

Rung ComputeSums(const SumsJob& job, const RawOperand& a, const RawOperand& b, const Output* direct,
                 cudaStream_t stream) {
  // Nothing can wait for a stream that is being captured into a graph.
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  Check(cudaStreamIsCapturing(stream, &capture), "emulating");
  const Rung first = capture == cudaStreamCaptureStatusNone ? FirstRung(job) : Rung::kScalar;
  const Rung last = first == Rung::kScalar ? first : Climb(job, first, stream).Run(a, b, direct);
  if (last != Rung::kScalar) return last;
  SumsJob rest = job;
  rest.only_unproven = first != Rung::kScalar;
  Scratch scratch(stream);
  ScalarSums(rest, a, b, scratch);
  return last;
}

}  // namespace fpemu::cuda
