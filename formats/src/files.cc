// Tells the kinds of file apart, and joins the shards of a model.
#include "fpemu/formats/files.h"

#include <algorithm>

#include "fpemu/formats/names.h"
#include "json.h"
#include "zip.h"

namespace fpemu {
namespace {

namespace fs = std::filesystem;

Container ParseZip(const Bytes& file, const std::string& stem) {
  ZipArchive archive(file);
  const std::vector<std::string> names = archive.names();
  for (const std::string& name : names) {
    const std::string folder = name.substr(0, name.find('/') + 1);
    if (name != folder + "data.pkl") continue;
    return {ParseTorch([&](const std::string& part) { return archive.Read(folder + part); }, stem),
            "PyTorch"};
  }
  Container container{{}, "NumPy"};
  for (const std::string& name : names) {
    if (!name.ends_with(".npy")) {
      Fail("this zip archive holds \"{:.200}\", so it is neither .npz nor .pt. Unpack it.", name);
    }
    const Bytes member = archive.Read(name).value();
    About(name.substr(0, 200), [&] { AddNpy(container, name.substr(0, name.size() - 4), member); });
  }
  return container;
}

Container ReadFile(const fs::path& path) {
  const Bytes file = MapFile(path);
  Container container = About(path.string(), [&] { return ParseContainer(file, path.stem()); });
  container.files = {path};
  return container;
}

Container JoinShards(const std::vector<fs::path>& paths) {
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
    joined.ggml_types.merge(shard.ggml_types);
  }
  return joined;
}

Container ReadIndex(const fs::path& path) {
  const Json index = ReadJsonFile(path);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object() || map->empty()) {
    Fail("{} has no \"weight_map\", so it is no index of shards. Name the model's folder.",
         path.string());
  }
  std::set<fs::path> shards;
  for (const Json& entry : *map) {
    const fs::path shard =
        fs::path(entry.is_string() ? entry.get<std::string>() : "").lexically_normal();
    if (shard.empty() || shard.is_absolute() || *shard.begin() == "..") {
      Fail("{} names the shard {:.200}, which is not a file inside its folder", path.string(),
           entry.dump());
    }
    shards.insert(path.parent_path() / shard);
  }
  Container joined = JoinShards({shards.begin(), shards.end()});
  for (auto entry = map->begin(); entry != map->end(); ++entry) {
    if (!joined.tensors.contains(entry.key())) {
      Fail("{} lists \"{:.200}\" in {}, but no shard has it", path.string(), entry.key(),
           entry->dump());
    }
  }
  return joined;
}

// llama.cpp's gguf-split calls the parts NAME-00001-of-00003.gguf, and so on.
Container WithOtherParts(Container part, const fs::path& path) {
  const auto entry = part.metadata.find("split.count");
  if (part.kind != "GGUF" || entry == part.metadata.end()) return part;
  const auto count = static_cast<uint16_t>(std::strtoul(entry->second.c_str(), nullptr, 10));
  const std::string ending = fmt::format("-of-{:05}.gguf", count);
  const std::string name = path.string();
  if (count < 2 || !name.ends_with(ending) || name.size() < ending.size() + 5) return part;
  std::vector<fs::path> paths;
  for (int i = 1; i <= count; ++i) {
    paths.emplace_back(
        fmt::format("{}{:05}{}", name.substr(0, name.size() - ending.size() - 5), i, ending));
  }
  return JoinShards(paths);
}

Container ReadFolder(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (!entry.path().filename().string().starts_with('.')) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  // The usual names first, since other files may lie beside them.
  for (const std::string_view ending :
       {"/model.safetensors", ".safetensors.index.json", "/model.gguf", ".safetensors", ".gguf",
        ".bin.index.json", "/pytorch_model.bin"}) {
    std::vector<fs::path> found = files;
    std::erase_if(found, [&](const fs::path& file) { return !file.string().ends_with(ending); });
    if (found.empty()) continue;
    if (found.size() == 1) return ReadContainer(found[0]);
    if (ending.ends_with(".json")) Fail("{} has several indexes. Name one.", folder.string());
    return JoinShards(found);
  }
  Fail("the folder {} has no .safetensors, .gguf or pytorch_model.bin file", folder.string());
}

}  // namespace

Container ParseContainer(const Bytes& file, const std::string& stem) {
  const std::string_view text = file.text();
  if (text.starts_with("\x93NUMPY")) {
    Container container{{}, "NumPy"};
    AddNpy(container, stem, file);
    return container;
  }
  if (text.starts_with("GGUF")) {
    Container container = ParseGguf(file);
    container.kind = "GGUF";
    return container;
  }
  // The length of a safetensors header can begin with any bytes, but its upper half is zero.
  if (text.size() > 8 && text[8] == '{' &&
      (text.substr(4, 4) == std::string(4, '\0') || text[0] != 'P')) {
    return {ParseSafetensors(file), "safetensors"};
  }
  if (text.starts_with("PK\3\4") || text.starts_with("PK\5\6")) return ParseZip(file, stem);
  if (text.size() <= 8) Fail("the file is truncated: it has only {} bytes", text.size());
  if (text.starts_with("\x80\x02\x8A\x0A")) {
    Fail("this is torch.save's format from before PyTorch 1.6. Load it and save it again.");
  }
  Fail(
      "this is none of safetensors, .npy, .npz, .pt and GGUF. If it holds raw bytes, say what they "
      "are, as in NAME=FILE:f16:128x64.");
}

Container ReadContainer(const fs::path& path) {
  std::error_code error;
  if (fs::is_directory(path, error)) return ReadFolder(path);
  if (path.extension() == ".json") return ReadIndex(path);
  return WithOtherParts(ReadFile(path), path);
}

TensorFile ReadTensors(const fs::path& path) {
  Container container = ReadContainer(path);
  for (const auto& [name, type] : std::map(container.ggml_types)) SplitGgmlStream(container, name);
  return {std::move(container.tensors), std::move(container.metadata)};
}

}  // namespace fpemu
