// The reference sum for one output: the steps of step.h, taken along a path.
#pragma once

#include <cstdint>

#include "fpemu/emu/path.h"
#include "fpemu/emu/step.h"

namespace fpemu {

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
FPEMU_HOST_DEVICE uint32_t RunSteps(const Datapath& datapath, const A& a, const B& b, int64_t first,
                                    int64_t end, uint32_t c) {
  for (int64_t k = first; k < end; k += datapath.step) {
    c = Step(datapath, a, b, k, static_cast<int>(end - k < datapath.step ? end - k : datapath.step),
             c);
  }
  return c;
}

// What accumulator number `index` yields, starting from the code `c`.
template <typename A, typename B>
FPEMU_HOST_DEVICE uint32_t Partial(const Datapath& datapath, const Path& path, const A& a,
                                   const B& b, int64_t k, int64_t index, uint32_t c) {
  const int64_t length = path.SliceLength(k);
  const int64_t stride = length * path.Accumulators(k);
  if (datapath.algorithm == Algorithm::kExact) {
    ExactSum sum;
    sum.Add(Unpack(datapath.accumulator, c), datapath.accumulator.mantissa_bits);
    const int fraction_bits = datapath.fraction_bits();
    for (int64_t first = index * length; first < k; first += stride) {
      const int64_t end = first + length < k ? first + length : k;
      for (int64_t i = first; i < end; ++i) sum.AddProduct(a[i], b[i], fraction_bits);
    }
    return sum.Result(datapath.accumulator);
  }
  for (int64_t first = index * length; first < k; first += stride) {
    const int64_t count = first + length < k ? length : k - first;
    c = path.k_width == 0 && path.k_residue == 0
            ? RunSteps(datapath, a, b, first, first + count, c)
            : RunSteps(datapath, SliceInOrder<A>{a, path, first, count},
                       SliceInOrder<B>{b, path, first, count}, 0, path.Positions(count), c);
  }
  return c;
}

// `acc` plus the dot product of two rows of k factors, as this unit gives it along this path.
// `factor` multiplies each partial sum before the sum is stored.
template <typename A, typename B>
FPEMU_HOST_DEVICE float Dot(const Datapath& datapath, const Path& path, const A& a, const B& b,
                            int64_t k, float acc, float factor = 1) {
  float total = 0;
  const int64_t accumulators = path.Accumulators(k);
  for (int64_t index = 0; index < accumulators; ++index) {
    const uint32_t c = index == 0 ? Cast(datapath.accumulator, acc) : 0;
    const uint32_t partial = Partial(datapath, path, a, b, k, index, c);
    total = Join(path, index, total,
                 factor * static_cast<float>(Decode(datapath.accumulator, partial)));
  }
  return total;
}

}  // namespace fpemu
