// cuBLAS's split-K with partial sums in the output's 16 bits, which PyTorch allows by default.
// Its slices are multiples of 8, finer than the partial sums on which diagnosis works.
#pragma once

#include <optional>

#include "comparison.h"
#include "search.h"

namespace fpemu {

struct NarrowSplit {
  SearchResult found;
  Cause cause;
};

// Only if it reproduces nearly all outputs, and the rest are within the bound that it implies.
std::optional<NarrowSplit> FindNarrowSplit(const Case& input, const Comparison& comparison,
                                           Engine& engine, const Progress& progress);

}  // namespace fpemu
