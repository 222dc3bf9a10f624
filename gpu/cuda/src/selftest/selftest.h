#pragma once

#include <optional>

#include "fpemu/emu/datapath.h"
#include "fpemu/gpu/selftest.h"

namespace fpemu::cuda {

SelfTestReport RunSelfTest(int index, const SelfTestOptions& options, const Progress& progress);

// The datapath of the current card's instruction for these factors and an f32 accumulator: mma.sync
// for 16 bits, and wgmma for FP8. None unless a short self-test, run once, has confirmed its model.
std::optional<Datapath> ConfirmedDatapath(const BlockFormat& a, const BlockFormat& b);

}  // namespace fpemu::cuda
