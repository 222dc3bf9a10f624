// What a model's folder holds besides the weights that were read and their configuration.
#pragma once

#include <string>
#include <vector>

#include "fpemu/formats/checkpoint.h"

namespace fpemu::checkpoint {

// Names are relative to the folder.
struct FolderContents {
  std::vector<std::string> folders;  // each after its parent
  std::vector<std::string> files;
  // Records of where the source's files came from, such as .git. They would be false of a copy.
  std::vector<std::string> records;
};

// Links are followed, since every file in Hugging Face's cache is one. `output` is passed over.
FolderContents ListOtherContents(const Checkpoint& model, const std::filesystem::path& output);

// A file of the model, relative to its folder.
std::string NameInFolder(const Checkpoint& model, const std::filesystem::path& file);

}  // namespace fpemu::checkpoint
