// How large the partial sums of one output get, which is what rounding errors grow with.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "fpemu/emu/row_reader.h"

namespace fpemu::judge {

struct PartialSums {
  double sum = 0;
  double spread = 0;  // the root of the sum of the squared products
  // Deal the products to 16 lanes. This is the sum, over the lanes, of the RMS size of the lane's
  // running total, forwards or backwards, whichever is larger.
  double walk = 0;
};

// A row of an operand in f32, scaled so that no product or square leaves the range.
struct ScaledRow {
  ScaledRow() = default;
  ScaledRow(const RowReader& reader, int64_t batch, int64_t row);

  // Whole cache lines, as a load that straddles two takes twice as long.
  struct alignas(64) Line {
    std::array<float, 16> values;
  };

  const float* values() const { return reinterpret_cast<const float*>(lines.data()); }
  int64_t size() const { return std::ssize(lines) * 16; }

  std::vector<Line> lines;  // padded with zeros
  double unit = 1;          // what a value of 1 stands for
  bool finite = true;
  PartialSums roots;  // the roots of the figures of its product with itself
};

PartialSums MeasurePartialSums(const ScaledRow& a, const ScaledRow& b);
// At least as large in each figure, and far cheaper.
PartialSums LargestPartialSums(const ScaledRow& a, const ScaledRow& b);
// The largest `spread` that two such rows can have. Within one case, it tells how large a sum's
// running total gets to within a small factor.
inline double SpreadRoots(const ScaledRow& a, const ScaledRow& b) {
  return a.roots.spread * b.roots.spread;
}

}  // namespace fpemu::judge
