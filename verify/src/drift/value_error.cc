#include "drift/value_error.h"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>

#include "fpemu/formats/block_quantizer.h"
#include "fpemu/formats/parallel.h"

namespace fpemu::drift {
namespace {

constexpr int64_t kChunk = 2048;  // stays in the first cache between the passes
using Chunk = Eigen::Array<float, Eigen::Dynamic, 1, 0, kChunk>;

double SumOfSquares(const Chunk& x) {
  // f32 sums of so few are good to six digits, unless the squares leave its range.
  const float quick = x.square().sum();
  return quick > 0x1p-80F && std::isfinite(quick) ? quick : x.cast<double>().square().sum();
}

ValueError CompareChunk(const ValueRun& original, int64_t x_first, const ValueRun& approximation,
                        int64_t q_first, int64_t count) {
  Chunk x(count);
  Chunk q(count);
  original.Read(x_first, count, x.data());
  approximation.Read(q_first, count, q.data());
  ValueError result;
  Chunk error = q - x;
  result.noise = SumOfSquares(error);
  if (!std::isfinite(result.noise)) {
    result.nonfinite = count - error.isFinite().count();
    for (Chunk* values : {&x, &q, &error}) *values = error.isFinite().select(*values, 0);
    result.noise = SumOfSquares(error);
  }
  result.elements = count - result.nonfinite;
  result.signal = SumOfSquares(x);
  result.max_error = error.abs().maxCoeff();
  result.clipped = approximation.Beyond(q_first, count, x.data());
  // Eigen's count() is not vectorized; this loop is.
  int changed = 0;
  int flushed = 0;
  for (int i = 0; i < count; ++i) {
    const int differs = x[i] != q[i] ? 1 : 0;
    changed += differs;
    flushed += q[i] == 0 ? differs : 0;
  }
  result.changed = changed;
  result.flushed = flushed;
  return result;
}

}  // namespace

ValueRun::ValueRun(const Tensor& values) : values_(Contiguous(values)) {}

ValueRun::ValueRun(const Quantized& quantized)
    : values_(Dequantize(quantized)),
      scales_(Contiguous(quantized.scales)),
      block_(quantized.format.block) {
  // The largest element of a tensor is meant to land on its limit, and misses it only by the
  // roundings of the global scale.
  const double largest = MaxFinite(quantized.format.element) * (1 + 0x1p-20) *
                         std::abs(quantized.global.value_or(GlobalScale()).Multiplier());
  for (size_t byte = 0; byte < limits_.size(); ++byte)
    limits_[byte] = static_cast<float>(largest * Decode(quantized.format.scale, byte));
}

void ValueRun::Read(int64_t first, int64_t count, float* values) const {
  WidenToFloat(values_.dtype, values_.data + first * values_.item_bytes(), count, values);
}

int64_t ValueRun::Beyond(int64_t first, int64_t count, const float* x) const {
  if (block_ == 0) return 0;
  // Runs are cut only between rows, or at whole chunks, so they hold whole blocks.
  const uint8_t* scale = scales_.data + first / block_;
  int beyond = 0;
  for (const float* end = x + count; x < end; x += block_) {
    const float limit = limits_[*scale++];
    for (int i = 0; i < block_; ++i) beyond += std::abs(x[i]) > limit ? 1 : 0;
  }
  return beyond;
}

ValueError Compare(const ValueRun& x, int64_t x_first, const ValueRun& q, int64_t q_first,
                   int64_t count) {
  constexpr int64_t kTask = 64 * kChunk;
  std::vector<ValueError> errors((count + kTask - 1) / kTask);
  ParallelFor(std::ssize(errors), [&](int64_t task, int /*thread*/) {
    ValueError sum;
    for (int64_t i = task * kTask; i < std::min(count, (task + 1) * kTask); i += kChunk)
      sum += CompareChunk(x, x_first + i, q, q_first + i, std::min(kChunk, count - i));
    errors[task] = sum;
  });
  ValueError total;
  for (const ValueError& error : errors) total += error;
  return total;
}

}  // namespace fpemu::drift

namespace fpemu {

double ValueError::snr() const {
  if (elements == 0) return NAN;
  return noise == 0 ? HUGE_VAL : 10 * std::log10(signal / noise);
}

double ValueError::rms_error() const { return std::sqrt(noise * Share(1)); }

double ValueError::Share(int64_t count) const {
  return static_cast<double>(count) / static_cast<double>(std::max<int64_t>(elements, 1));
}

ValueError& ValueError::operator+=(const ValueError& other) {
  elements += other.elements;
  nonfinite += other.nonfinite;
  changed += other.changed;
  clipped += other.clipped;
  flushed += other.flushed;
  signal += other.signal;
  noise += other.noise;
  max_error = std::max(max_error, other.max_error);
  return *this;
}

}  // namespace fpemu
