// The copy behind every layout: the same nest of loops with two sets of strides.
#pragma once

#include <cstdint>
#include <vector>

namespace fpemu::layout {

// Strides count bytes.
struct Loop {
  int64_t size;
  int64_t from;
  int64_t to;
};

// Copies one byte for each combination of the loops' indices, in any order. No two may be written
// to the same place.
void Rearrange(std::vector<Loop> loops, const uint8_t* from, uint8_t* to);

}  // namespace fpemu::layout
