// What the kernels for the units that align single products have in common.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "cpu/kernel.h"
#include "fpemu/emu/step.h"

namespace fpemu::cpu {

// The lead of a step must lie between these, and so must a non-zero C at the start. Every later C
// is then zero or at least 2^(kLowestLead - 32), so the grid and its inverse are normal f32s.
inline constexpr int kLowestLead = -70;
inline constexpr int kHighestLead = 100;
// Stands in for the exponent of a step that has no non-zero term.
inline constexpr int kIdleLead = -102;

// Turns each first C that lies below that range into NaN.
void GiveUpTinySums(const Block& block);

// Goes through the block's slices in whole steps, at most `length` positions at a time. `visit`
// gets the element at each position, or -1 for a zero. Within a step of H, each half of the
// products comes together, within one of R8 the even products come first, and within one of X4 or
// X8 the products come in the order in which they are added.
void ForEachChunk(const Block& block, const Datapath& datapath, const Path& path, int length,
                  const std::function<void(std::span<const int64_t>)>& visit);

}  // namespace fpemu::cpu
