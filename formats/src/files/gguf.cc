// GGUF, the file format of llama.cpp.
#include <algorithm>

#include "files/tensor_writer.h"
#include "fpemu/formats/ggml_blocks.h"
#include "fpemu/formats/limits.h"

namespace fpemu::files {
namespace {

constexpr std::pair<uint32_t, DType> kPlainTypes[] = {
    {0, DType::kF32},  {1, DType::kF16},  {24, DType::kI8},  {25, DType::kI16},
    {26, DType::kI32}, {27, DType::kI64}, {28, DType::kF64}, {30, DType::kBf16}};

constexpr GgmlType kBlockTypes[] = {
    {2, "Q4_0", 32, 18},
    {3, "Q4_1", 32, 20},
    {6, "Q5_0", 32, 22},
    {7, "Q5_1", 32, 24},
    {8, "Q8_0", 32, 34},
    {9, "Q8_1", 32, 36},
    {10, "Q2_K", 256, 84},
    {11, "Q3_K", 256, 110},
    {12, "Q4_K", 256, 144},
    {13, "Q5_K", 256, 176},
    {14, "Q6_K", 256, 210},
    {15, "Q8_K", 256, 292},
    {16, "IQ2_XXS", 256, 66},
    {17, "IQ2_XS", 256, 74},
    {18, "IQ3_XXS", 256, 98},
    {19, "IQ1_S", 256, 50},
    {20, "IQ4_NL", 32, 18},
    {21, "IQ3_S", 256, 110},
    {22, "IQ2_S", 256, 82},
    {23, "IQ4_XS", 256, 136},
    {29, "IQ1_M", 256, 56},
    {34, "TQ1_0", 256, 54},
    {35, "TQ2_0", 256, 66},
    {41, "Q1_0", 128, 18},
    {39, "MXFP4", GgmlBlockElements(kMxfp4), GgmlBlockBytes(kMxfp4), kMxfp4},
    {40, "NVFP4", GgmlBlockElements(kNvfp4), GgmlBlockBytes(kNvfp4), kNvfp4}};

// The types of metadata values, by their numbers. 8 is a string and 9 an array.
constexpr std::optional<DType> kValueTypes[] = {
    DType::kU8,   DType::kI8, DType::kU16, DType::kI16, DType::kU32, DType::kI32, DType::kF32,
    DType::kBool, {},         {},          DType::kU64, DType::kI64, DType::kF64};
constexpr uint32_t kString = 8;
constexpr uint32_t kArray = 9;
constexpr std::string_view kNestedArray("\x09\0\0\0\x09\0\0\0", 8);
constexpr int64_t kAlignment = 32;
constexpr size_t kLongestGgmlName = 63;
constexpr size_t kMostGgmlDimensions = 4;
constexpr std::string_view kAlignmentKey = "general.alignment";

int64_t Aligned(uint64_t offset, uint64_t alignment) {
  return static_cast<int64_t>((offset + alignment - 1) / alignment * alignment);
}

std::string_view TakeOfHeader(Cursor& cursor, uint64_t bytes) {
  CheckHeaderBytes("header", std::max(cursor.position() + bytes, bytes));
  return cursor.Take(bytes);
}

std::string_view ReadString(Cursor& cursor) {
  return TakeOfHeader(cursor, cursor.Read<uint64_t>());
}

void AppendString(std::string& bytes, std::string_view text) {
  AppendBytes(bytes, uint64_t{text.size()});
  bytes += text;
}

// Passes over `count` values.
void Skip(Cursor& cursor, uint32_t type, uint64_t count, int depth) {
  if (type >= std::size(kValueTypes)) Fail("its metadata has the unknown type {}", type);
  if (depth > kMaxNesting) Fail("its metadata is nested more than {} deep", kMaxNesting);
  CheckHeaderBytes("header", count);
  if (kValueTypes[type]) {
    TakeOfHeader(cursor, count * Info(*kValueTypes[type]).item_bytes);
    return;
  }
  for (uint64_t i = 0; i < count; ++i) {
    if (type == kString) {
      ReadString(cursor);
    } else {
      const auto inner = cursor.Read<uint32_t>();
      Skip(cursor, inner, cursor.Read<uint64_t>(), depth + 1);
    }
  }
}

std::string ReadValue(Cursor& cursor) {
  const auto type = cursor.Read<uint32_t>();
  Cursor start = cursor;
  Skip(cursor, type, 1, 0);
  if (type == kString) return std::string(ReadString(start));
  if (type == kArray) return fmt::format("{} values", Cursor(start.Take(12), 4).Read<uint64_t>());
  const DType dtype = *kValueTypes[type];
  const auto* item = reinterpret_cast<const uint8_t*>(start.Take(Info(dtype).item_bytes).data());
  const double value = Values({dtype, {}, {}, item})[0];
  return dtype == DType::kF32 ? fmt::format("{}", static_cast<float>(value))
                              : fmt::format("{}", value);
}

// These describe one file, and would be wrong in another.
bool DescribesFile(std::string_view key) {
  return key == kAlignmentKey || key == "general.file_type" || key.starts_with("split.");
}

// Nothing for a tensor of an unknown type, which goes into `unreadable`.
std::optional<TensorHeading> ReadHeading(Cursor& cursor,
                                         std::map<std::string, std::string>& unreadable) {
  TensorHeading tensor{std::string(ReadString(cursor)), DType::kU8};
  CheckName(tensor.name);
  const auto rank = cursor.Read<uint32_t>();
  CheckRank(rank);
  tensor.shape.resize(rank);
  for (uint32_t i = rank; i-- > 0;) tensor.shape[i] = cursor.Read<int64_t>();
  ItemCount(tensor.shape);
  const auto id = cursor.Read<uint32_t>();
  for (const auto& [plain, dtype] : kPlainTypes) {
    if (plain == id) return TensorHeading{tensor.name, dtype, tensor.shape};
  }
  const GgmlType* type = std::ranges::find(kBlockTypes, id, &GgmlType::id);
  if (type == std::end(kBlockTypes)) {
    unreadable[tensor.name] = fmt::format("it has the unknown type {}", id);
    return std::nullopt;
  }
  if (rank == 0 || tensor.shape.back() % type->elements != 0) {
    Fail("\"{}\" has the shape {}, but {} needs rows of a multiple of {}", tensor.name,
         ToString(tensor.shape), type->name, type->elements);
  }
  tensor.shape.back() = tensor.shape.back() / type->elements * type->bytes;
  tensor.ggml_type = type;
  return tensor;
}

void AppendHeading(std::string& header, const TensorHeading& tensor) {
  Shape shape = tensor.shape.empty() ? Shape{1} : tensor.shape;
  const GgmlType* blocks = tensor.ggml_type;
  const auto* plain =
      std::ranges::find(kPlainTypes, tensor.dtype, [](auto& t) { return t.second; });
  if (blocks == nullptr && plain == std::end(kPlainTypes)) {
    Fail("GGUF has no type for \"{}\", which is {}. Write safetensors instead.", tensor.name,
         Info(tensor.dtype).name);
  }
  CheckName(tensor.name);
  CheckRank(shape.size());
  if (tensor.name.size() > kLongestGgmlName) {
    Fail("ggml takes names of at most {} bytes, and {} has {}. Write safetensors instead.",
         kLongestGgmlName, Quoted(tensor.name), tensor.name.size());
  }
  if (shape.size() > kMostGgmlDimensions) {
    Fail("ggml takes at most {} dimensions, and {} has {}. Write safetensors instead.",
         kMostGgmlDimensions, Quoted(tensor.name), shape.size());
  }
  if (blocks != nullptr) shape.back() = shape.back() / blocks->bytes * blocks->elements;
  AppendString(header, tensor.name);
  AppendBytes(header, static_cast<uint32_t>(shape.size()));
  for (size_t i = shape.size(); i-- > 0;) AppendBytes(header, shape[i]);
  AppendBytes(header, blocks != nullptr ? blocks->id : plain->first);
}

}  // namespace

const GgmlType& GgmlTypeOf(const BlockFormat& format) {
  return *std::ranges::find_if(kBlockTypes, [&](const GgmlType& t) { return t.format == format; });
}

Container ParseGguf(const Bytes& file) {
  Cursor cursor(file.text(), 4);
  const auto version = cursor.Read<uint32_t>();
  if (version != 2 && version != 3) {
    Fail("its GGUF version is {}; fpemu reads little-endian files of versions 2 and 3", version);
  }
  const auto [tensors, entries] = cursor.Read<std::array<uint64_t, 2>>();
  CheckTensorCount(tensors);
  if (entries > kMaxTensors) Fail("its metadata is over the limit of {} entries", kMaxTensors);
  Container container;
  uint64_t alignment = kAlignment;
  for (uint64_t i = 0; i < entries; ++i) {
    const uint64_t start = cursor.position();
    const std::string_view key = ReadString(cursor);
    const bool nested = file.text().substr(cursor.position()).starts_with(kNestedArray);
    const std::string& value = container.metadata[std::string(key)] = ReadValue(cursor);
    if (key == kAlignmentKey) alignment = std::strtoull(value.c_str(), nullptr, 10);
    if (nested) container.gguf_nested.emplace_back(key);
    if (nested || DescribesFile(key)) continue;
    container.gguf_entries.emplace_back(file.text().substr(start, cursor.position() - start));
  }
  if (!std::has_single_bit(alignment) || alignment > 1U << 30) {
    Fail("its alignment {} is not a power of two below 2^31", alignment);
  }
  std::vector<std::pair<TensorHeading, uint64_t>> headings;
  for (uint64_t i = 0; i < tensors; ++i) {
    std::optional<TensorHeading> heading = ReadHeading(cursor, container.unreadable);
    const uint64_t offset = std::min(cursor.Read<uint64_t>(), uint64_t{1} << 62);
    if (heading) headings.emplace_back(std::move(*heading), offset);
  }
  const uint64_t data = Aligned(cursor.position(), alignment);
  int64_t bytes = 0;
  for (const auto& [tensor, offset] : headings) {
    AddTensor(container, tensor.name, ViewOf(file, data + offset, tensor.dtype, tensor.shape));
    // Tensors that shared their bytes could make a small file any amount of work.
    bytes += tensor.byte_count();
    if (bytes > file.size()) Fail("the file is damaged: its tensors overlap");
    if (tensor.ggml_type != nullptr) container.ggml_types[tensor.name] = tensor.ggml_type;
  }
  return container;
}

void SplitGgmlStream(Container& container, const std::string& name) {
  const auto type = container.ggml_types.find(name);
  if (type == container.ggml_types.end() || !type->second->format) return;
  const Quantized split = FromGgmlBlocks(container.tensors.at(name), *type->second->format);
  container.ggml_types.erase(type);
  container.tensors[name] = split.codes;
  AddTensor(container, name + "_scale", split.scales);
}

void SplitGgmlStreams(Container& container) {
  for (const auto& [name, type] : std::map(container.ggml_types)) SplitGgmlStream(container, name);
}

FilePlan PlanGguf(const std::vector<TensorHeading>& tensors, const Metadata& metadata,
                  std::vector<std::string> entries) {
  Metadata strings = metadata;
  strings.emplace("general.architecture", "unknown");
  if (strings.contains("")) Fail("ggml refuses metadata with an empty key");
  std::set<std::string> keys;
  for (const std::string& entry : entries) {
    Cursor cursor(entry);
    const std::string key(ReadString(cursor));
    if (!keys.insert(key).second) Fail("ggml refuses the metadata {} twice", Quoted(key));
    strings.erase(key);
  }
  for (const auto& [key, value] : strings) {
    if (DescribesFile(key)) continue;
    AppendString(entries.emplace_back(), key);
    AppendBytes(entries.back(), kString);
    AppendString(entries.back(), value);
  }
  FilePlan plan{"GGUF"};
  AppendBytes(plan.header, uint32_t{3});
  AppendBytes(plan.header, std::array<uint64_t, 2>{tensors.size(), entries.size()});
  for (const std::string& entry : entries) plan.header += entry;
  int64_t end = 0;
  for (const TensorHeading& tensor : tensors) {
    const int64_t start = Aligned(end, kAlignment);
    AppendHeading(plan.header, tensor);
    AppendBytes(plan.header, start);
    plan.Place(tensor, start);
    end = start + tensor.byte_count();
  }
  CheckHeaderBytes("header", plan.header.size());
  plan.header.resize(Aligned(plan.header.size(), kAlignment));
  for (auto& [name, range] : plan.ranges) range.start += std::ssize(plan.header);
  // ggml reads whole aligned pieces, so every tensor is followed by its padding.
  plan.finish = [](OutputFile& output, const FilePlan::Ranges& ranges) {
    for (const auto& [name, range] : ranges) {
      output.Write(range.start + range.size,
                   std::string(Aligned(range.size, kAlignment) - range.size, '\0'));
    }
  };
  return plan;
}

}  // namespace fpemu::files
