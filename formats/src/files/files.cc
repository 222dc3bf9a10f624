// Tells the kinds of file apart.
#include "fpemu/formats/files.h"

#include <algorithm>

#include "files/zip.h"
#include "fpemu/formats/limits.h"

namespace fpemu::files {
namespace {

Container ParseZip(const Bytes& file, const std::string& stem) {
  ZipArchive archive(file);
  const std::vector<std::string> names = archive.names();
  for (const std::string& name : names) {
    const std::string folder = name.substr(0, name.find('/') + 1);
    if (name != folder + "data.pkl") continue;
    const auto read = [&](const std::string& part, uint64_t most) {
      return archive.Read(folder + part, most);
    };
    return {ParseTorch(read, stem), "PyTorch"};
  }
  Container container{{}, "NumPy"};
  const auto is_array = [](const std::string& name) { return name.ends_with(".npy"); };
  if (!names.empty() && std::ranges::none_of(names, is_array)) {
    Fail("this zip archive holds {}, so it is neither .npz nor .pt. Unpack it.", Quoted(names[0]));
  }
  for (const std::string& name : names) {
    if (!is_array(name)) {
      container.unreadable[name] = "it is not a NumPy array";
      continue;
    }
    const std::string array = name.substr(0, name.size() - 4);
    // The header comes first, so that nothing is unpacked only to be refused or passed over.
    const Bytes start = archive.Read(name, kMaxNpyHeaderBytes + 12).value();
    const std::string obstacle = About(Quoted(name), [&] { return NpyObstacle(start); });
    if (!obstacle.empty()) {
      container.unreadable[array] = obstacle;
      continue;
    }
    const Bytes member =
        archive.Read(name, About(Quoted(name), [&] { return NpyBytes(start); })).value();
    About(Quoted(name), [&] { AddNpy(container, array, member); });
  }
  return container;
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

}  // namespace fpemu::files

namespace fpemu {

TensorFile ReadTensors(const std::filesystem::path& path) {
  files::Container container = files::ReadContainer(path);
  files::SplitGgmlStreams(container);
  return {std::move(container.tensors), std::move(container.metadata)};
}

}  // namespace fpemu
