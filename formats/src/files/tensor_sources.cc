// Command-line arguments that name files and tensors.
#include <algorithm>
#include <charconv>
#include <set>

#include "files/containers.h"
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

// Takes safetensors' names, fpemu's, and those of NumPy and PyTorch.
std::optional<DType> FindDType(std::string_view typed) {
  const std::string name = CanonicalTypeName(typed);
  if (name == "ue4m3") return DType::kE4M3;
  for (const DTypeInfo& info : DTypes()) {
    if (CanonicalName(info.name) == name || (info.format && info.format->name == name)) {
      return info.dtype;
    }
  }
  return std::nullopt;
}

// What stands before the last colon, and what follows it.
std::pair<std::string, std::string> SplitLast(const std::string& text) {
  const size_t colon = text.rfind(':');
  if (colon == std::string::npos) return {"", text};
  return {text.substr(0, colon), text.substr(colon + 1)};
}

Tensor ReadRaw(const fs::path& path, DType dtype, Shape shape) {
  const files::Bytes file = files::MapFile(path);
  if (dtype == DType::kF4) {
    if (shape.back() % 2 != 0) Fail("FP4 needs an even last size, not {}", ToString(shape));
    shape.back() /= 2;
  }
  const Tensor wanted{dtype, shape};
  if (wanted.byte_count() != file.size()) {
    Fail("{} has {} bytes, but {} takes {}. Check the dtype and the shape{}.", path.string(),
         file.size(), Describe(wanted), wanted.byte_count(),
         file.size() < wanted.byte_count() ? ", and that the file is not truncated" : "");
  }
  return files::ViewOf(file, 0, dtype, shape);
}

bool HoldsOnlyNibbles(const Tensor& tensor) {
  return tensor.items() > 0 &&
         std::ranges::all_of(Contiguous(tensor).bytes(), [](uint8_t byte) { return byte < 16; });
}

// ml_dtypes keeps FP4 one element to a byte.
Tensor PackNibbles(const Tensor& tensor) {
  if (tensor.rank() == 0 || tensor.shape.back() % 2 != 0) {
    Fail("FP4 needs an even last size, not {}", ToString(tensor.shape));
  }
  Shape shape = tensor.shape;
  shape.back() /= 2;
  const Tensor source = Contiguous(tensor);
  const NewTensor packed(DType::kF4, shape);
  for (int64_t i = 0, count = packed.tensor.items(); i < count; ++i) {
    packed.data[i] = (source.data[2 * i] & 15) | source.data[2 * i + 1] << 4;
  }
  return packed.tensor;
}

Tensor Typed(const files::Container& file, const std::string& name, std::optional<DType> dtype,
             const fs::path& path) {
  Tensor tensor = file.tensors.at(name);
  if (file.untyped.contains(name) && dtype.value_or(DType::kF4) == DType::kF4 &&
      HoldsOnlyNibbles(tensor)) {
    if (dtype) return PackNibbles(tensor);
    Fail(
        "NumPy did not record the type of \"{0}\" in {1}, and its bytes could be FP4, one element "
        "to a byte. If so, write NAME={1}:{0}:e2m1, and otherwise NAME={1}:{0}:u8.",
        name, path.string());
  }
  if (!dtype || dtype == tensor.dtype) return tensor;
  const int bytes = Info(*dtype).item_bytes;
  if (bytes == tensor.item_bytes() && (Info(tensor.dtype).is_integer || *dtype == DType::kU8)) {
    tensor.dtype = *dtype;
    return tensor;
  }
  if (!Info(tensor.dtype).is_integer || tensor.rank() == 0 ||
      tensor.shape.back() * tensor.item_bytes() % bytes != 0) {
    Fail("\"{}\" in {} is {}, which is no integer view of {}", name, path.string(),
         Describe(tensor), Info(*dtype).name);
  }
  Shape shape = tensor.shape;
  shape.back() = shape.back() * tensor.item_bytes() / bytes;
  return Reinterpret(tensor, *dtype, shape);
}

void RefuseUnreadable(const files::Container& file, const std::string& name, const fs::path& path) {
  const auto found = file.unreadable.find(name);
  if (found != file.unreadable.end())
    Fail("{}: {} cannot be read: {}", path.string(), files::Quoted(name), found->second);
}

// Reads each file once, and remembers which of its tensors were asked for by name.
class Reader {
 public:
  Tensor One(const TensorSource& source) {
    const auto [front, last] = SplitLast(source.tensor);
    if (const auto raw = FindDType(front); raw && !FindDType(last)) {
      return ReadRaw(source.path, *raw, ParseShape(last));
    }
    files::Container& file = Open(source.path);
    const auto dtype = file.tensors.contains(source.tensor) ? std::nullopt : FindDType(last);
    std::string name = dtype ? front : source.tensor;
    if (name.empty()) {
      const bool lone = file.tensors.size() == 1 && !file.unreadable.contains(source.name);
      name = lone ? file.tensors.begin()->first : source.name;
    }
    RefuseUnreadable(file, name, source.path);
    files::SplitGgmlStream(file, name);
    if (name.ends_with("_scale")) files::SplitGgmlStream(file, name.substr(0, name.size() - 6));
    if (!file.tensors.contains(name)) {
      Fail("{0} has no tensor \"{1}\". It holds {2}. Choose one with {3}={0}:TENSOR.",
           source.path.string(), name, SomeNames(file.tensors), source.name);
    }
    taken_.emplace(&file, name);
    return Typed(file, name, dtype, source.path);
  }

  // Entries that cannot be read are passed over, unless one has the name of a setting.
  TensorFile Rest(const fs::path& path, const std::vector<std::string>& settings) {
    files::Container& file = Open(path);
    for (const std::string& name : settings) RefuseUnreadable(file, name, path);
    files::SplitGgmlStreams(file);
    TensorFile rest{{}, file.metadata};
    for (const auto& [name, tensor] : file.tensors) {
      if (!taken_.contains({&file, name})) rest.tensors[name] = Typed(file, name, {}, path);
    }
    return rest;
  }

 private:
  files::Container& Open(const fs::path& path) {
    std::error_code error;
    const fs::path canonical = fs::canonical(path, error);
    const fs::path& key = error ? path : canonical;
    if (!files_.contains(key)) files_[key] = files::ReadContainer(path);
    return files_[key];
  }

  std::map<fs::path, files::Container> files_;
  std::set<std::pair<const files::Container*, std::string>> taken_;
};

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

Shape ParseShape(std::string_view text) {
  Shape shape;
  std::string_view rest = text;
  const auto skip = [&](std::string_view characters) {
    rest.remove_prefix(std::min(rest.find_first_not_of(characters), rest.size()));
  };
  for (skip(" [("); shape.empty() || !rest.empty(); skip(" ])")) {
    if (!shape.empty() && std::string_view("xX,*").find(rest[0]) != std::string_view::npos) {
      rest.remove_prefix(1);
      skip(" ");
    }
    int64_t size = -1;
    rest.remove_prefix(std::from_chars(rest.data(), rest.data() + rest.size(), size).ptr -
                       rest.data());
    if (size < 0)
      Fail("{} is not a list of whole numbers such as 128x64 or 128,64", files::Quoted(text));
    shape.push_back(size);
    files::CheckRank(shape.size());
  }
  ItemCount(shape);
  return shape;
}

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
  Reader reader;
  Merger merger(strict_keys);
  std::vector<fs::path> whole;
  for (const std::string& argument : arguments) {
    const TensorSource source = ParseTensorSource(argument);
    if (source.name.empty()) {
      whole.push_back(source.path);
    } else {
      merger.Add(source.name, reader.One(source), source.path);
    }
  }
  for (const fs::path& path : whole) {
    const TensorFile file = reader.Rest(path, strict_keys);
    for (const auto& [name, tensor] : file.tensors) merger.Add(name, tensor, path);
    merger.Add(file.metadata, path);
  }
  return merger.Take();
}

}  // namespace fpemu
