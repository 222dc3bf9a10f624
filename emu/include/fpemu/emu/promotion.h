// Float scales along K, as in block FP8. The matrix unit sums each block from zero, and the kernel
// then promotes that partial sum: it multiplies the sum by both scales and adds it to an f32 total.
#pragma once

#include <cmath>

#include "fpemu/emu/path.h"

namespace fpemu {

struct Promotion {
  int64_t block = 0;  // the elements over which no scale changes; 0: there are no such scales
  ScaleOrder order = ScaleOrder::kProduct;
  bool fused = true;  // the last multiplication and the addition round once

  // The elements that the unit sums at a time. A k_slice that divides the block shortens them.
  constexpr int64_t Length(const Path& path) const {
    return path.k_slice > 0 && path.k_slice < block ? path.k_slice : block;
  }

  // The order of the elements within such a sum.
  static constexpr Path Within(const Path& path) {
    return {.k_width = path.k_width, .k_residue = path.k_residue};
  }

  // The totals that the promotions go into. Only split-K has more than one.
  constexpr Path Across(const Path& path) const {
    const bool splits =
        path.k_slice > block || path.k_ways != 0 || !IsF32(path.partial) || !IsF32(path.total);
    return splits ? path : Path{};
  }

  FPEMU_HOST_DEVICE float Add(float total, float partial, float scale_a, float scale_b) const {
    if (order != ScaleOrder::kProduct) partial *= order == ScaleOrder::kAFirst ? scale_a : scale_b;
    const float last = order == ScaleOrder::kProduct  ? scale_a * scale_b
                       : order == ScaleOrder::kAFirst ? scale_b
                                                      : scale_a;
    return fused ? fmaf(partial, last, total) : partial * last + total;
  }

  // One output, for the path `across`. `promote(total, first)` adds the block that starts at the
  // element `first`. `factor` multiplies each total before the total is stored.
  template <typename Promote>
  FPEMU_HOST_DEVICE static float Sum(const Path& across, int64_t length, int64_t k, float acc,
                                     float factor, const Promote& promote) {
    const int64_t totals = across.Accumulators(k);
    float sum = 0;
    for (int64_t index = 0; index < totals; ++index) {
      float total = index == 0 ? acc : 0;
      for (int64_t first = 0; first < k; first += length) {
        if (totals == 1 || first / across.SliceLength(k) % totals == index)
          total = promote(total, first);
      }
      sum = Join(across, index, sum, factor * total);
    }
    return sum;
  }

  constexpr bool operator==(const Promotion&) const = default;
};

}  // namespace fpemu
