// The way in which a kernel walks along K.
#pragma once

#include <cstdint>

#include "fpemu/emu/datapath.h"
#include "fpemu/emu/epilogue.h"

namespace fpemu {

// Describes split-K and its relatives. K is cut into slices, which are dealt in turn to
// accumulators: with k_slice = 64 and k_ways = 2, the first accumulator sums k = 0-63, 128-191, ...
// and the second 64-127, 192-255, ... The first accumulator starts from `acc` and the others from
// zero. Each yields a partial sum, and the partials are added in order. dot.h defines the sum.
struct Path {
  int64_t k_slice = 0;  // 0: one slice
  int64_t k_ways = 0;   // the number of accumulators; 0: one for each slice
  // Some kernels have each thread load k_width elements in one piece and hand them to mma.sync as
  // they lie, which changes the order of the sum. With k_width = 8, the first instruction takes the
  // elements 0 1 8 9 16 17 24 25 2 3 10 11 18 19 26 27. 0 is index order. Only for algorithm T.
  int k_width = 0;
  FloatFormat partial = kF32;  // each partial is rounded to this...
  FloatFormat total = kF32;    // ...and so is each sum of partials
  // CUTLASS 2 sums the incomplete tile of K first, in steps of its own. This is the tile's length:
  // with k_residue = 32, a slice of 80 goes as 0-15, 16-47, 48-79. 0: the incomplete tile comes
  // last. Only for algorithm T, and not with k_width.
  int k_residue = 0;

  constexpr int64_t SliceLength(int64_t k) const {
    return k_slice > 0 && k_slice < k ? k_slice : k;
  }
  constexpr int64_t Accumulators(int64_t k) const {
    const int64_t slices = (k + SliceLength(k) - 1) / SliceLength(k);
    return k_ways > 0 && k_ways < slices ? k_ways : slices;
  }
  // A slice of `length` elements takes this many positions; the others hold zeros.
  constexpr int64_t Positions(int64_t length) const {
    if (k_residue != 0) return length + ResiduePadding(length);
    const int64_t tile = k_width > 0 ? 4 * k_width : 1;
    return (length + tile - 1) / tile * tile;
  }
  // The zeros after the residue fill it up to the longest step. A step of zeros changes nothing.
  constexpr int64_t ResiduePadding(int64_t length) const { return (32 - length % 32) % 32; }
  // Which element of a slice comes at `position`; `length` or more for a zero.
  constexpr int64_t Source(int64_t position, int64_t length) const {
    if (k_residue != 0) {
      const int64_t residue = length % k_residue;
      const int64_t element = position - ResiduePadding(length);
      return position < residue ? position : element < residue ? length : element;
    }
    if (k_width == 0) return position;
    const int64_t i = position % (4 * k_width);
    return position - i + i / 2 % 4 * k_width + i / 8 * 2 + i % 2;
  }
  constexpr bool operator==(const Path&) const = default;
};

// The total once accumulator number `index` has yielded `partial`.
constexpr float Join(const Path& path, int64_t index, float total, float partial) {
  partial = RoundTo(path.partial, partial);
  return RoundTo(path.total, index == 0 ? partial : total + partial);
}

}  // namespace fpemu
