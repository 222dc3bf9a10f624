// Which files a path stands for: itself, the shards of an index, or those of a model's folder.
#include <algorithm>
#include <charconv>
#include <climits>

#include "files/json.h"
#include "files/tensor_writer.h"
#include "fpemu/formats/files.h"
#include "fpemu/formats/limits.h"

namespace fpemu::files {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<fs::path>;

Container ReadFile(const fs::path& path) {
  const Bytes file = MapFile(path);
  Container container = About(path.string(), [&] { return ParseContainer(file, path.stem()); });
  container.files = {path};
  return container;
}

void CheckShardCount(const fs::path& model, size_t count) {
  if (count > kMaxShards) Fail("{} is over the limit of {} shards", model.string(), kMaxShards);
}

Container JoinShards(const fs::path& model, const Paths& paths) {
  CheckShardCount(model, paths.size());
  Container joined;
  for (const fs::path& path : paths) {
    Container shard = ReadFile(path);
    for (auto& [name, tensor] : shard.tensors) {
      if (const auto [other, added] = joined.shards.emplace(name, joined.files.size()); !added) {
        Fail("\"{}\" is in both {} and {}. Name one file, or remove the one that does not belong.",
             name, joined.files[other->second].string(), path.string());
      }
    }
    if (joined.files.empty()) joined.gguf_entries = shard.gguf_entries;
    joined.kind = shard.kind;
    joined.files.push_back(path);
    joined.tensors.merge(shard.tensors);
    joined.metadata.merge(shard.metadata);
    for (const std::string& key : shard.gguf_nested) joined.gguf_nested.push_back(key);
    joined.unreadable.merge(shard.unreadable);
    joined.ggml_types.merge(shard.ggml_types);
  }
  return joined;
}

// The test is on the name alone, since Hugging Face's cache makes every shard a link to elsewhere.
fs::path ShardBeside(const fs::path& index, const std::string& name) {
  const fs::path shard = fs::path(name).lexically_normal();
  if (shard.empty() || shard.is_absolute() || *shard.begin() == ".." ||
      name.find('\0') != std::string::npos) {
    Fail("{} names the shard {}, which is not a file inside its folder", index.string(),
         Quoted(name.c_str()));
  }
  return index.parent_path() / shard;
}

Container ReadIndex(const fs::path& path) {
  const Json index = ReadJsonFile(path);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object() || map->empty()) {
    Fail("{} has no \"weight_map\", so it is no index of shards. Name the model's folder.",
         path.string());
  }
  std::set<std::string> names;
  for (const Json& entry : *map) {
    names.insert(entry.is_string() ? entry.get<std::string>().substr(0, PATH_MAX) : "");
    CheckShardCount(path, names.size());
  }
  std::set<fs::path> shards;
  for (const std::string& name : names) shards.insert(ShardBeside(path, name));
  Container joined = JoinShards(path, {shards.begin(), shards.end()});
  for (auto entry = map->begin(); entry != map->end(); ++entry) {
    if (!joined.tensors.contains(entry.key())) {
      Fail("{} lists {} in {}, but no shard has it", path.string(), Quoted(entry.key()),
           entry->dump());
    }
  }
  joined.index = path;
  return joined;
}

// The 3 of NAME-00001-of-00003.EXTENSION; 0 for other names.
size_t CountInName(const fs::path& path) {
  const std::string stem = path.stem();
  size_t count = 0;
  if (stem.size() >= 14 && stem.substr(stem.size() - 9, 4) == "-of-") {
    std::from_chars(&stem.end()[-5], stem.data() + stem.size(), count);
  }
  return count;
}

// Any one of the parts that llama.cpp's gguf-split makes stands for all.
Container WithOtherParts(Container part, const fs::path& path) {
  const size_t count = CountInName(path);
  if (part.kind != "GGUF" || !part.metadata.contains("split.count") || count < 2) return part;
  std::string name = path.string();
  const size_t number = name.size() - path.extension().string().size() - 14;
  Paths paths;
  for (size_t i = 1; i <= count; ++i) {
    paths.emplace_back(name.replace(number, 5, fmt::format("{:05}", i)));
  }
  return JoinShards(path, paths);
}

Paths VisibleFiles(const fs::path& folder) {
  Paths files;
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (!entry.path().filename().string().starts_with('.')) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

// Those of a folder's files that hold its model. The usual names win over what lies beside them.
Paths ChooseFiles(const Paths& files) {
  Paths found;
  for (const std::string_view ending :
       {"/model.safetensors", "/model.safetensors.index.json", ".safetensors.index.json",
        "/model.gguf", "/diffusion_pytorch_model.safetensors", ".safetensors", ".gguf",
        ".bin.index.json", "/pytorch_model.bin"}) {
    std::ranges::copy_if(files, std::back_inserter(found),
                         [&](const fs::path& file) { return file.native().ends_with(ending); });
    if (!found.empty()) break;
  }
  return found;
}

Container ReadFolder(const fs::path& folder) {
  const Paths found = ChooseFiles(VisibleFiles(folder));
  if (found.empty()) {
    Fail("the folder {} has no .safetensors, .gguf or pytorch_model.bin file", folder.string());
  }
  for (const fs::path& file : found) {
    if (CountInName(file) <= found.size()) continue;
    Fail("{} is one of {} shards, but the folder has only {}. Download the rest, or name one file.",
         file.string(), CountInName(file), found.size());
  }
  if (found.size() == 1 && !fs::is_directory(found[0])) return ReadContainer(found[0]);
  if (found[0].extension() == ".json") Fail("{} has several indexes. Name one.", folder.string());
  return JoinShards(folder, found);
}

// Every file that reading `input` looks at.
Paths FilesBehind(const fs::path& input) {
  Paths files = {input};
  if (const fs::path folder = ModelFolder(input); !folder.empty()) {
    files.insert(files.end(), {folder / "config.json", folder / "hf_quant_config.json"});
  }
  if (fs::is_directory(input) || ExtensionOf(input) == ".json" || CountInName(input) > 1) {
    const Container container = ReadContainer(input);
    files.insert(files.end(), container.files.begin(), container.files.end());
    files.push_back(container.index);
  }
  return files;
}

// Whether a new file of this name would be read in place of the folder's model.
bool WouldHide(const fs::path& name, const fs::path& folder) {
  Paths files = VisibleFiles(folder);
  const Paths before = ChooseFiles(files);
  files.push_back(folder / name);
  return !before.empty() && ChooseFiles(files)[0] != before[0];
}

}  // namespace

Container ReadContainer(const fs::path& path) {
  std::error_code error;
  if (fs::is_directory(path, error)) return ReadFolder(path);
  if (ExtensionOf(path) == ".json") return ReadIndex(path);
  return WithOtherParts(ReadFile(path), path);
}

fs::path ModelFolder(const fs::path& path) {
  std::error_code error;
  if (fs::is_directory(path, error)) return path;
  if (ExtensionOf(path) != ".json" && path.filename() != "model.safetensors" &&
      path.filename() != "diffusion_pytorch_model.safetensors") {
    return {};
  }
  const fs::path beside = fs::absolute(path).parent_path();
  return fs::exists(fs::symlink_status(beside / "config.json", error)) ? beside : fs::path();
}

}  // namespace fpemu::files

namespace fpemu {

void RefuseToOverwrite(const std::filesystem::path& output,
                       const std::vector<std::string>& arguments) {
  std::error_code error;
  const bool exists = std::filesystem::exists(output, error);
  for (const std::string& argument : arguments) {
    const std::filesystem::path input = ParseTensorSource(argument).path;
    for (const std::filesystem::path& file : exists ? files::FilesBehind(input) : files::Paths()) {
      if (!std::filesystem::equivalent(output, file, error)) continue;
      Fail("the output {} is also an input. Choose another name.", output.string());
    }
    if (std::filesystem::equivalent(std::filesystem::absolute(output, error).parent_path(), input,
                                    error) &&
        files::WouldHide(output.filename(), input)) {
      Fail(
          "the output {} would be read in place of the model in its folder. Choose another folder.",
          output.string());
    }
  }
}

}  // namespace fpemu
