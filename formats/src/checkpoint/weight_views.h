// Smaller weights that share the bytes of a larger one.
#pragma once

#include "fpemu/formats/checkpoint.h"

namespace fpemu::checkpoint {

// The same weight with its layouts undone, which is a copy if it has any. The others need this.
Weight WithoutLayouts(Weight weight);
// [N, K] of [E, N, K].
Weight MatrixOf(Weight stack, int64_t index);
// [count, K] of [N, K].
Weight RowsOf(Weight matrix, int64_t first, int64_t count);

}  // namespace fpemu::checkpoint
