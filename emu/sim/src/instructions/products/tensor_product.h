#pragma once

#include "decoder.h"

namespace fpemu::sim {

// A tensor memory address is its lane times 2^16, plus its column. The top two bits do not count:
// CUTLASS keeps the number of a scale's byte there.
constexpr int64_t LaneOf(uint64_t address) { return static_cast<int64_t>(Low(address >> 16, 14)); }
constexpr int64_t ColumnOf(uint64_t address) { return static_cast<int64_t>(Low(address, 16)); }

// tcgen05.mma, for one block or a pair of them.
Operation DecodeTensorProduct(Decoder& d, int blocks);

}  // namespace fpemu::sim
