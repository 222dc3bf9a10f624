// Files of any kind that fpemu reads or writes.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "fpemu/formats/tensor.h"

namespace fpemu {

// Reads safetensors (a file, an index of shards or their folder), .npy, .npz, .pt or GGUF, told
// apart by content. Tensors are views of the mapped file wherever its kind allows. One with no name
// is called after the file. An FP4 tensor X of a GGUF file arrives as codes X and scales X_scale.
TensorFile ReadTensors(const std::filesystem::path& path);

// Writes the kind that the extension names: .npy or .bin (one tensor), .npz, .pt, .pth or .gguf,
// and otherwise safetensors. The file appears whole or not at all.
void WriteTensors(const std::filesystem::path& path, const TensorFile& file);

// "128x4" or "128,4".
Shape ParseShape(std::string_view text);

// One command-line argument: FILE, NAME=FILE or NAME=FILE:TENSOR. The last two may go on with
// :DTYPE, which says what the items are, and a file of raw bytes is NAME=FILE:DTYPE:SHAPE.
struct TensorSource {
  std::string name;  // empty: all tensors of the file, with its metadata
  std::filesystem::path path;
  // What follows the file. With no TENSOR: the file's only tensor, or the one called `name`.
  std::string tensor;
};

TensorSource ParseTensorSource(std::string_view argument);

// Merges the arguments. A name given twice is an error, and so is a metadata key of `strict_keys`
// with two values. NAME=FILE:TENSOR renames a tensor of a FILE that is also given whole.
TensorFile ReadTensorSources(const std::vector<std::string>& arguments,
                             const std::vector<std::string>& strict_keys = {});

// The file appears whole or not at all.
void WriteTextFile(const std::filesystem::path& path, std::string_view text);

// Fails if `output` would replace or hide a file that is read for `arguments`, such as a shard.
void RefuseToOverwrite(const std::filesystem::path& output,
                       const std::vector<std::string>& arguments);

}  // namespace fpemu
