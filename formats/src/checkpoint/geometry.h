// The scheme in which codes and scales of given dtypes and shapes go together.
#pragma once

#include "fpemu/formats/checkpoint.h"

namespace fpemu::checkpoint {

// Each takes a weight with its `data` and `scales`, fills in the rest, and says whether they fit.

// One scale byte for each block of a row. Bytes alone do not tell the kinds of FP6 and FP8 apart,
// so such codes fit only the `known` format. With `swizzled`, the scales are in blocked_128x4.
bool FitBlocks(Weight& weight, const std::optional<BlockFormat>& known, bool swizzled = false);

// FP8 with a scale for the tensor, each channel or each tile. The shapes alone may leave the size
// of a tile in doubt, so the `declared` one is tried first.
bool FitTiles(Weight& weight, const std::optional<Scheme>& declared);

}  // namespace fpemu::checkpoint
