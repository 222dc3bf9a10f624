// The way in which a kernel walks along K, and the reference sum for one output.
#pragma once

#include <cstdint>

#include "fpemu/emu/datapath.h"
#include "fpemu/emu/epilogue.h"
#include "fpemu/emu/step.h"

namespace fpemu {

// K is cut into slices, which are dealt in turn to accumulators. Each accumulator starts from zero,
// the first from `acc`, and yields a partial sum. The partials are added in order.
struct Path {
  int64_t k_slice = 0;  // 0: one slice
  int64_t k_ways = 0;   // the number of accumulators; 0: one for each slice
  // Each of the four lanes that share a row holds this many consecutive elements, and gives four
  // of them to each instruction of depth 16: two to its first half and two to its second, as
  // mma.sync takes them. 0: index order. Only for algorithm T.
  int k_width = 0;
  FloatFormat partial = kF32;  // each partial is rounded to this...
  FloatFormat total = kF32;    // ...and so is each sum of partials
  // What is left of a slice after whole tiles of this length comes first, in steps of its own, as
  // in CUTLASS 2. 0: it comes last. Only for algorithm T, and not with k_width.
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

// One slice of a row, in the order of a path.
template <typename Row>
struct SliceInOrder {
  const Row& row;
  const Path& path;
  int64_t first;
  int64_t length;

  constexpr Unpacked operator[](int64_t position) const {
    const int64_t k = path.Source(position, length);
    return k < length ? row[first + k] : Unpacked{};
  }
};

template <typename A, typename B>
FPEMU_HOST_DEVICE uint32_t RunSteps(const Datapath& unit, const A& a, const B& b, int64_t first,
                                    int64_t end, uint32_t c) {
  for (int64_t k = first; k < end; k += unit.step) {
    c = Step(unit, a, b, k, static_cast<int>(end - k < unit.step ? end - k : unit.step), c);
  }
  return c;
}

// What accumulator number `index` yields, starting from the code `c`.
template <typename A, typename B>
FPEMU_HOST_DEVICE uint32_t Partial(const Datapath& unit, const Path& path, const A& a, const B& b,
                                   int64_t k, int64_t index, uint32_t c) {
  const int64_t length = path.SliceLength(k);
  const int64_t stride = length * path.Accumulators(k);
  if (unit.algorithm == Algorithm::kExact) {
    ExactSum sum;
    sum.Add(Unpack(unit.accumulator, c), unit.accumulator.mantissa_bits);
    const int fraction_bits = unit.fraction_bits();
    for (int64_t first = index * length; first < k; first += stride) {
      const int64_t end = first + length < k ? first + length : k;
      for (int64_t i = first; i < end; ++i) sum.AddProduct(a[i], b[i], fraction_bits);
    }
    return sum.Result(unit.accumulator);
  }
  for (int64_t first = index * length; first < k; first += stride) {
    const int64_t count = first + length < k ? length : k - first;
    c = path.k_width == 0 && path.k_residue == 0
            ? RunSteps(unit, a, b, first, first + count, c)
            : RunSteps(unit, SliceInOrder<A>{a, path, first, count},
                       SliceInOrder<B>{b, path, first, count}, 0, path.Positions(count), c);
  }
  return c;
}

// `acc` plus the dot product of two rows of k factors, as this unit gives it along this path.
// `factor` multiplies each partial sum before the sum is stored.
template <typename A, typename B>
FPEMU_HOST_DEVICE float Dot(const Datapath& unit, const Path& path, const A& a, const B& b,
                            int64_t k, float acc, float factor = 1) {
  float total = 0;
  const int64_t accumulators = path.Accumulators(k);
  for (int64_t index = 0; index < accumulators; ++index) {
    const uint32_t c = index == 0 ? Cast(unit.accumulator, acc) : 0;
    const uint32_t partial = Partial(unit, path, a, b, k, index, c);
    total =
        Join(path, index, total, factor * static_cast<float>(Decode(unit.accumulator, partial)));
  }
  return total;
}

}  // namespace fpemu
