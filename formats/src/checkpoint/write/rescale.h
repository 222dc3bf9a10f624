// Moves FP4 codes, unchanged, under another kind of scale, where that keeps every value.
#pragma once

#include <optional>

#include "fpemu/formats/recipe.h"

namespace fpemu::checkpoint {

// The largest finite block scale, times the global one, among blocks that are not all zero.
double LargestScaleInUse(const Quantized& quantized);

// A power of two that, as NVFP4's multiplier, leaves the most room below `largest_scale`.
float MultiplierFor(double largest_scale);

// The block scales of `format` that, with `multiplier`, give the same values; nothing if none do.
std::optional<Tensor> ExactScales(const Quantized& quantized, const BlockFormat& format,
                                  float multiplier);

// The global scale in another form. `change` grows to the relative change of its worth.
GlobalScale InForm(const GlobalScale& scale, GlobalForm form, double& change);

}  // namespace fpemu::checkpoint
