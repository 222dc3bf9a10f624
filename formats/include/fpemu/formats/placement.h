// Where the items of a batch of matrices lie in memory. Plain data, also for device code.
#pragma once

#include <array>
#include <cstdint>

namespace fpemu {

// How many pieces of `size` it takes to cover `count`.
template <typename Count, typename Size>
constexpr auto CeilDiv(Count count, Size size) {
  return (count + size - 1) / size;
}

// One digit of an index.
struct Mode {
  int64_t shape = 1;
  int64_t stride = 0;

  constexpr bool operator==(const Mode&) const = default;
};

// The digits of a row or column index, least significant first. The last takes whatever is left.
struct Axis {
  static constexpr int kMaxModes = 6;

  std::array<Mode, kMaxModes> modes = {};
  int rank = 1;

  constexpr int64_t Offset(int64_t index) const {
    int64_t offset = 0;
    for (int i = 0; i + 1 < rank; ++i) {
      offset += index % modes[i].shape * modes[i].stride;
      index /= modes[i].shape;
    }
    return offset + index * modes[rank - 1].stride;
  }

  constexpr bool operator==(const Axis&) const = default;
};

constexpr Axis StridedAxis(int64_t size, int64_t stride) { return {{Mode{size, stride}}, 1}; }

// Offsets count items. Every layout is a sum of one term for each of the three indices.
struct Placement {
  Axis row;
  Axis column;
  int64_t batch_stride = 0;

  constexpr int64_t Offset(int64_t batch, int64_t r, int64_t c) const {
    return batch * batch_stride + row.Offset(r) + column.Offset(c);
  }

  constexpr bool operator==(const Placement&) const = default;
};

constexpr Placement RowMajor(int64_t rows, int64_t columns) {
  return {StridedAxis(rows, columns), StridedAxis(columns, 1), rows * columns};
}

}  // namespace fpemu
