// When a sum that was added up in doubles is the exact sum, rounded once.
#pragma once

#include <cstdint>

#include "cpu/kernel.h"

namespace fpemu::cpu {

// Above the exponent of any factor's lowest bit.
inline constexpr int kNoQuantum = 4000;

// What is known of each row of a side over all slices.
struct RowSizes {
  const double* norm_squared;  // at least that of the row; NaN if the row is not finite
  const int32_t* quantum;      // every factor is a multiple of 2^quantum
};

// `totals` has the layout of block.sums, and holds them plus all products, each product exact and
// subject to at most `roundings` additions. Rounds them into block.sums, with NaN wherever the
// error of those additions could matter.
void Certify(const Block& block, const double* totals, const RowSizes& a, const RowSizes& b,
             int64_t roundings);

}  // namespace fpemu::cpu
