// Quantize and convert: decides what becomes of each layer, and describes the new model.
#pragma once

#include "checkpoint/write/checkpoint_writer.h"

namespace fpemu::checkpoint {

// `options` has its recipe and convention settled. With `quantizes_floats`, this is `quantize`.
Outcome RewriteCheckpoint(const Checkpoint& source, const std::filesystem::path& output,
                          OutputKind kind, const ConversionOptions& options, bool quantizes_floats,
                          const Progress& progress);

// The convention's own recipe for a format; empty if fpemu does not quantize to that for it.
std::string_view RecipeNameFor(const Convention& convention, const BlockFormat& format);

}  // namespace fpemu::checkpoint
