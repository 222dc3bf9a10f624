#pragma once

#include <filesystem>

#include "fpemu/formats/tensor.h"

namespace fpemu {

// The tensors are views of the file, which is mapped into memory.
TensorFile ReadSafetensors(const std::filesystem::path& path);

// The file appears whole or not at all.
void WriteSafetensors(const std::filesystem::path& path, const TensorFile& file);

}  // namespace fpemu
