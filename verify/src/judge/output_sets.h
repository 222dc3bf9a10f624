// Choosing among the outputs of a set.
#pragma once

#include <cstdint>
#include <vector>

#include "fpemu/emu/resident.h"

namespace fpemu::judge {

// Which of `available` things are taken, in rising order, to have up to `count` from all over.
std::vector<int64_t> SpreadRanks(int64_t available, int64_t count);

// The indices of the outputs that have these rising ranks among those in the set or, if not
// `within`, among the others. Of the set {3, 8, 9}, the ranks 0 and 2 are the outputs 3 and 9.
std::vector<int64_t> IndicesAt(const OutputSet& set, std::vector<int64_t> ranks, bool within);

// The indices of the set's first outputs, up to `most`.
std::vector<int64_t> FirstOf(const OutputSet& set, int64_t most);

}  // namespace fpemu::judge
