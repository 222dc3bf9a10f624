// Statistics of one run of values against another.
#pragma once

#include <array>
#include <cstdint>

#include "fpemu/verify/checkpoint_drift.h"

namespace fpemu::drift {

// Values in row-major order that can be read from any place.
class ValueRun {
 public:
  // F32, BF16 or F16.
  explicit ValueRun(const Tensor& values);
  explicit ValueRun(const Quantized& quantized);

  int64_t size() const { return values_.items(); }
  void Read(int64_t first, int64_t count, float* values) const;
  // Counts clipped values: how many of `x`, the originals of the elements from `first` on, exceed
  // the largest magnitude that their block's scale allows.
  int64_t Beyond(int64_t first, int64_t count, const float* x) const;

 private:
  Tensor values_;
  Tensor scales_;
  int block_ = 0;                       // 0: not quantized
  std::array<float, 256> limits_ = {};  // by scale byte
};

// Compares `count` elements, from a place in each run. The result does not depend on the threads.
ValueError Compare(const ValueRun& x, int64_t x_first, const ValueRun& q, int64_t q_first,
                   int64_t count);

}  // namespace fpemu::drift
