// How Hopper's copy engine is told where an operand lies.
#pragma once

#include <cuda.h>

#include "launch.h"

namespace fpemu::cuda {

inline constexpr int kDepth = 64;  // of a box: one row is the 128 bytes that the swizzle spans

// For boxes of `box_rows` rows of kDepth numbers. What lies beyond the edges reads as zero.
CUtensorMap MapOf(const Dense& matrix, int batches, int rows, int columns, int box_rows);

}  // namespace fpemu::cuda
