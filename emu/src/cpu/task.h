#pragma once

#include "cpu/kernel.h"

namespace fpemu::cpu {

// A block of outputs in one batch. The lanes of a vector hold consecutive rows from `across`.
// Normally `down` is rows of A and `across` is rows of B. Where B has too few rows to fill the
// vectors, the two are `swapped`.
struct Task {
  int64_t batch = 0;
  Range down;
  Range across;
  bool swapped = false;

  // Padded, since rows that are a power of two apart would compete for the same cache sets.
  int64_t stride() const { return RoundUp(across.count, kColumnMultiple) + kRowMultiple; }
  int64_t size() const { return RoundUp(down.count, kRowMultiple) * stride(); }
  Position At(int64_t r, int64_t c) const {
    return swapped ? Position{batch, across.first + c, down.first + r}
                   : Position{batch, down.first + r, across.first + c};
  }
};

}  // namespace fpemu::cpu
