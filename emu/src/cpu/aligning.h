// What cut_kernel.cc and aligned_kernel.cc share. Both align each product to the lead, the largest
// exponent of its step. kernel.h defines grid and chunk.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "cpu/kernel.h"
#include "fpemu/emu/step.h"

namespace fpemu::cpu {

// The kernels scale terms in f32, so the grid and its inverse must be normal f32 numbers. They are
// if every step's lead, and the exponent of a non-zero starting C, lie between these limits: every
// later C is then zero or at least 2^(kLowestLead - 32).
inline constexpr int kLowestLead = -70;
inline constexpr int kHighestLead = 100;
// Stands in for the exponent of a step that has no non-zero term.
inline constexpr int kIdleLead = -102;

// Turns each non-zero starting C below 2^kLowestLead into NaN, which gives it up.
void GiveUpTinySums(const Block& block);

// Goes through the block's slices in whole steps, at most `length` positions at a time. `visit`
// gets the index along K for each position, or -1 for a zero that pads the step. The indices follow
// the path, and are reordered so that the products that an algorithm adds together are adjacent:
//   H       0 1 4 5 8 9 ..., then 2 3 6 7 10 11 ...
//   R8      0 2 4 6 ..., then 1 3 5 7 ...
//   X4, X8  0 1 2 3, 8 9 10 11, 4 5 6 7, 12 13 14 15
void ForEachChunk(const Block& block, const Datapath& datapath, const Path& path, int length,
                  const std::function<void(std::span<const int64_t>)>& visit);

}  // namespace fpemu::cpu
