// Files of any kind that fpemu reads or writes.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "fpemu/formats/tensor.h"

namespace fpemu {

TensorFile ReadTensors(const std::filesystem::path& path);

// One command-line argument: FILE, NAME=FILE or NAME=FILE:TENSOR.
struct TensorSource {
  std::string name;  // empty: all tensors of the file, with its metadata
  std::filesystem::path path;
  std::string tensor;  // empty: the file's only tensor, or the one called `name`
};

TensorSource ParseTensorSource(std::string_view argument);

// Merges the arguments. A name given twice is an error, and so is a metadata key of `strict_keys`
// with two values. NAME=FILE:TENSOR renames a tensor of a FILE that is also given whole.
TensorFile ReadTensorSources(const std::vector<std::string>& arguments,
                             const std::vector<std::string>& strict_keys = {});

// The file appears whole or not at all.
void WriteTextFile(const std::filesystem::path& path, std::string_view text);

// Fails if writing `output` would replace one of the files that `arguments` name.
void RefuseToOverwrite(const std::filesystem::path& output,
                       const std::vector<std::string>& arguments);

}  // namespace fpemu
