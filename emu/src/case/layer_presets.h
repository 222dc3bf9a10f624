#pragma once

#include <vector>

#include "fpemu/emu/like.h"

namespace fpemu::cases {

// The presets for block FP8, for stacked groups and for MoE layers.
std::vector<Preset> LayerPresets();

}  // namespace fpemu::cases
