// Finding the quantized weights among a file's tensors.
#pragma once

#include <filesystem>

#include "files/containers.h"
#include "fpemu/formats/checkpoint.h"

namespace fpemu::checkpoint {

Checkpoint RecognizeWeights(files::Container container, const std::filesystem::path& path,
                            ModelConfig config);

}  // namespace fpemu::checkpoint
