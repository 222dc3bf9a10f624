// Command-line arguments that name files and tensors.
#include <algorithm>
#include <set>

#include "fpemu/formats/error.h"
#include "fpemu/formats/files.h"
#include "fpemu/formats/names.h"

namespace fpemu {
namespace {

namespace fs = std::filesystem;

bool Exists(std::string_view path) {
  std::error_code error;
  return fs::exists(path, error);
}

std::string SomeNames(const TensorMap& tensors) {
  constexpr size_t kShown = 12;
  std::vector<std::string> names;
  for (const auto& [name, tensor] : tensors) {
    if (names.size() == kShown) {
      names.push_back(fmt::format("{} more", tensors.size() - kShown));
      break;
    }
    names.push_back(name);
  }
  return names.empty() ? "no tensor" : ListNames(names, "and");
}

// The name in `file` of the tensor that a source asks for.
std::string Choose(const TensorSource& source, const TensorFile& file) {
  if (source.tensor.empty() && file.tensors.size() == 1) return file.tensors.begin()->first;
  std::string wanted = source.tensor.empty() ? source.name : source.tensor;
  if (!file.tensors.contains(wanted)) {
    Fail("{0} has no tensor \"{1}\". It holds {2}. Choose one with {3}={0}:TENSOR.",
         source.path.string(), wanted, SomeNames(file.tensors), source.name);
  }
  return wanted;
}

class Merger {
 public:
  explicit Merger(const std::vector<std::string>& strict_keys) : strict_keys_(strict_keys) {}

  void Add(const std::string& name, const Tensor& tensor, const fs::path& path) {
    if (!merged_.tensors.emplace(name, tensor).second) {
      Fail(
          "the tensor \"{}\" is given twice, by {} and by {}. Leave one out, or rename it with "
          "NAME=FILE:TENSOR.",
          name, tensor_origins_[name], path.string());
    }
    tensor_origins_[name] = path.string();
  }

  void Add(const Metadata& metadata, const fs::path& path) {
    for (const auto& [key, value] : metadata) {
      merged_.metadata.emplace(key, value);
      const std::string name = CanonicalName(key);
      if (std::ranges::find(strict_keys_, name) == strict_keys_.end()) continue;
      const auto& [first, origin] = settings_.try_emplace(name, value, path.string()).first->second;
      if (CanonicalName(first) != CanonicalName(value)) {
        Fail(
            "{} is \"{}\" in {} but \"{}\" in {}. Take only tensors from one of them, with "
            "NAME=FILE:TENSOR.",
            name, first, origin, value, path.string());
      }
    }
  }

  TensorFile Take() { return std::move(merged_); }

 private:
  const std::vector<std::string>& strict_keys_;
  TensorFile merged_;
  std::map<std::string, std::string> tensor_origins_;
  std::map<std::string, std::pair<std::string, std::string>> settings_;  // value and file
};

}  // namespace

TensorSource ParseTensorSource(std::string_view argument) {
  // Paths may hold `=` and `:` themselves, so a file that exists wins.
  const size_t equals = argument.find('=');
  if (equals == std::string_view::npos || argument.find('/') < equals || Exists(argument)) {
    return {"", argument, ""};
  }
  const std::string name(argument.substr(0, equals));
  const std::string_view rest = argument.substr(equals + 1);
  if (name.empty() || rest.empty()) {
    Fail("\"{}\" is none of FILE, NAME=FILE and NAME=FILE:TENSOR", argument);
  }
  size_t colon = Exists(rest) ? std::string_view::npos : rest.find(':');
  for (size_t i = colon; i != std::string_view::npos; i = rest.find(':', i + 1)) {
    if (Exists(rest.substr(0, i))) colon = i;
  }
  if (colon == std::string_view::npos) return {name, rest, ""};
  return {name, rest.substr(0, colon), std::string(rest.substr(colon + 1))};
}

TensorFile ReadTensorSources(const std::vector<std::string>& arguments,
                             const std::vector<std::string>& strict_keys) {
  std::map<fs::path, TensorFile> files;
  const auto read = [&](const TensorSource& source) -> const TensorFile& {
    std::error_code error;
    const fs::path key = fs::weakly_canonical(source.path, error);
    if (!files.contains(key)) files[key] = ReadTensors(source.path);
    return files[key];
  };
  Merger merger(strict_keys);
  std::set<const Tensor*> renamed;
  std::vector<TensorSource> whole;
  for (const std::string& argument : arguments) {
    const TensorSource source = ParseTensorSource(argument);
    if (source.name.empty()) {
      whole.push_back(source);
      continue;
    }
    const TensorFile& file = read(source);
    const Tensor& tensor = file.tensors.at(Choose(source, file));
    renamed.insert(&tensor);
    merger.Add(source.name, tensor, source.path);
  }
  for (const TensorSource& source : whole) {
    const TensorFile& file = read(source);
    for (const auto& [name, tensor] : file.tensors) {
      if (!renamed.contains(&tensor)) merger.Add(name, tensor, source.path);
    }
    merger.Add(file.metadata, source.path);
  }
  return merger.Take();
}

void RefuseToOverwrite(const fs::path& output, const std::vector<std::string>& arguments) {
  for (const std::string& argument : arguments) {
    std::error_code error;
    if (fs::equivalent(output, ParseTensorSource(argument).path, error)) {
      Fail("the output {} is also an input. Choose another name.", output.string());
    }
  }
}

}  // namespace fpemu
