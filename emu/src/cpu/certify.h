// The unit `exact` rounds the exact sum once. The kernels add in doubles instead, and Certify
// proves for each output that the result is the same.
#pragma once

#include <cstdint>

#include "cpu/kernel.h"

namespace fpemu::cpu {

// The quantum of a row of zeros: above the exponent of any factor's lowest bit.
inline constexpr int kNoQuantum = 4000;

// Bounds for each row of one operand, over all slices of the block.
struct RowSizes {
  const double* norm_squared;  // an upper bound; NaN if the row is not finite
  const int32_t* quantum;      // every factor is a multiple of 2^quantum
};

// Rounds `totals` into block.sums, with NaN wherever the error of adding in doubles could change
// the f32. `totals` has the layout of block.sums. Each total is the starting sum plus all products,
// where each product was exact and went through at most `roundings` additions.
void Certify(const Block& block, const double* totals, const RowSizes& a, const RowSizes& b,
             int64_t roundings);

// The same from `sizes`, the sum of the magnitudes of each total's terms, which bounds the error
// far better where a row's large factors meet small ones. It marks block.doubts in place of writing
// NaN.
void CertifyBySizes(const Block& block, const double* totals, const double* sizes,
                    int64_t roundings);

}  // namespace fpemu::cpu
