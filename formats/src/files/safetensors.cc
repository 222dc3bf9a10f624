#include "fpemu/formats/safetensors.h"

#include <algorithm>

#include "files/containers.h"
#include "files/json.h"
#include "files/tensor_writer.h"
#include "fpemu/formats/names.h"

namespace fpemu::files {
namespace {

constexpr std::string_view kMetadataKey = "__metadata__";

Shape Sizes(const Json& entry, const char* key) {
  const auto list = entry.find(key);
  const auto is_size = [](const Json& size) {
    return size.is_number_unsigned() && size.get<uint64_t>() < uint64_t{1} << 62;
  };
  if (list == entry.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_size)) {
    Fail("its \"{}\" is not a list of sizes", key);
  }
  return list->get<Shape>();
}

DType DTypeIn(const Json& entry) {
  const auto name = entry.find("dtype");
  if (name == entry.end() || !name->is_string()) Fail("it has no \"dtype\"");
  const auto& text = name->get_ref<const std::string&>();
  for (const DTypeInfo& info : DTypes()) {
    if (info.name == text) return info.dtype;
  }
  if (text.starts_with("F6_")) {
    Fail("packed {:.20} is not supported. Store FP6 as U8, one element to a byte.", text);
  }
  Fail("its dtype \"{:.20}\" is none of {}", text, ListNames(NamesOf(DTypes())));
}

Tensor TensorIn(const Json& entry, const Bytes& file, uint64_t data_start) {
  const DType dtype = DTypeIn(entry);
  Shape shape = Sizes(entry, "shape");
  const Shape range = Sizes(entry, "data_offsets");
  if (range.size() != 2) Fail("its \"data_offsets\" are not a beginning and an end");
  if (dtype == DType::kF4) {
    if (shape.empty() || shape.back() % 2 != 0) {
      Fail("F4 needs an even last dimension, not the shape {}", ToString(shape));
    }
    shape.back() /= 2;
  }
  CheckRank(shape.size());
  const int64_t bytes = ItemCount(shape) * Info(dtype).item_bytes;
  if (bytes != range[1] - range[0]) {
    Fail("{} needs {} bytes, but its offsets span {}", Describe({dtype, shape}), bytes,
         range[1] - range[0]);
  }
  return ViewOf(file, data_start + range[0], dtype, shape);
}

Metadata MetadataIn(const Json& entry) {
  Metadata metadata;
  if (!entry.is_object() && !entry.is_null()) Fail("its {} is not an object", kMetadataKey);
  for (const auto& [key, value] : entry.items()) {
    if (!value.is_string()) Fail("the metadata {} is not a string", Quoted(key));
    metadata[key] = value.get<std::string>();
  }
  return metadata;
}

// As in the reference reader, the tensors must cover the data with no gap and no overlap.
void CheckCoverage(const TensorMap& tensors, std::span<const uint8_t> data) {
  std::vector<std::tuple<int64_t, int64_t, std::string_view>> ranges;
  for (const auto& [name, tensor] : tensors) {
    ranges.emplace_back(tensor.data - data.data(), tensor.byte_count(), name);
  }
  std::ranges::sort(ranges);
  int64_t end = 0;
  for (const auto& [start, size, name] : ranges) {
    if (start != end) {
      Fail("the file is damaged: \"{}\" {} the tensor before it", name,
           start < end ? "overlaps" : "leaves a gap after");
    }
    end += size;
  }
  if (end != std::ssize(data)) {
    Fail("the file is damaged: {} bytes follow its last tensor", std::ssize(data) - end);
  }
}

// Replacing the bytes that JSON cannot hold could make two names one.
void CheckUtf8(const std::string& name) {
  try {
    Json(name).dump();
  } catch (const Json::type_error&) {
    Fail("the name \"{}\" is not UTF-8, which safetensors needs. Rename the tensor.", name);
  }
}

}  // namespace

TensorFile ParseSafetensors(const Bytes& file) {
  if (file.size() < 9) FailTruncated(10, file.size());
  if (file.span[8] != '{') Fail("this is not a safetensors file");
  uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, file.span.data(), 8);
  CheckHeaderBytes("header", header_bytes);
  const uint64_t data_start = 8 + header_bytes;
  if (data_start > file.span.size()) FailTruncated(data_start, file.size());

  TensorFile result;
  const Json header = ParseJsonHeader(file.text().substr(8, header_bytes));
  for (auto entry = header.begin(); entry != header.end(); ++entry) {
    if (entry.key() == kMetadataKey) {
      result.metadata = MetadataIn(*entry);
    } else {
      AddTensor(result, entry.key(), About("tensor " + Quoted(entry.key()), [&] {
                  return TensorIn(*entry, file, data_start);
                }));
    }
  }
  CheckCoverage(result.tensors, file.span.subspan(data_start));
  return result;
}

FilePlan PlanSafetensors(std::vector<TensorHeading> tensors, const Metadata& metadata) {
  // Widest first, which aligns every tensor to its items.
  std::ranges::stable_sort(tensors, {}, [](const auto& t) { return -Info(t.dtype).item_bytes; });
  Json header = Json::object();
  if (!metadata.empty()) header[std::string(kMetadataKey)] = metadata;
  FilePlan plan;
  int64_t end = 0;
  for (auto& [name, dtype, shape, ggml] : tensors) {
    if (name == kMetadataKey) Fail("no tensor can be called {}. Rename it.", name);
    CheckUtf8(name);
    plan.Place({name, dtype, shape}, end);
    const int64_t start = std::exchange(end, end + ItemCount(shape) * Info(dtype).item_bytes);
    if (dtype == DType::kF4) {
      if (shape.empty()) shape = {1};
      shape.back() *= 2;
    }
    header[name] = {{"dtype", Info(dtype).name}, {"shape", shape}, {"data_offsets", {start, end}}};
  }
  std::string text = header.dump(-1, ' ', false, Json::error_handler_t::replace);
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  CheckHeaderBytes("header", length);
  plan.header = std::string(reinterpret_cast<const char*>(&length), 8) + text;
  for (auto& [name, range] : plan.ranges) range.start += std::ssize(plan.header);
  return plan;
}

}  // namespace fpemu::files

namespace fpemu {

TensorFile ReadSafetensors(const std::filesystem::path& path) {
  const files::Bytes file = files::MapFile(path);
  return files::About(path.string(), [&] { return files::ParseSafetensors(file); });
}

void WriteSafetensors(const std::filesystem::path& path, const TensorFile& file) {
  files::WriteWhole(path, files::PlanSafetensors(files::HeadingsOf(file.tensors), file.metadata),
                    file.tensors);
}

}  // namespace fpemu
