// NumPy's .npy: a Python dictionary as text, then the items.
#include <fmt/format.h>

#include <algorithm>

#include "files/tensor_writer.h"
#include "fpemu/formats/files.h"
#include "fpemu/formats/limits.h"

namespace fpemu::files {
namespace {

// ml_dtypes saves bfloat16 as V2, float8_e5m2 as f1, and its other types as V1.
constexpr std::pair<std::string_view, DType> kCodes[] = {
    {"b1", DType::kBool}, {"u1", DType::kU8},   {"i1", DType::kI8},  {"u2", DType::kU16},
    {"i2", DType::kI16},  {"u4", DType::kU32},  {"i4", DType::kI32}, {"u8", DType::kU64},
    {"i8", DType::kI64},  {"f2", DType::kF16},  {"f4", DType::kF32}, {"f8", DType::kF64},
    {"c8", DType::kC64},  {"V2", DType::kBf16}, {"V1", DType::kU8},  {"f1", DType::kE5M2}};

// The text from the value of `key` to the end of the header.
std::string_view ValueOf(std::string_view header, std::string_view key) {
  const size_t start = header.find_first_not_of(": ", header.find(':', header.find(key)));
  if (start == std::string_view::npos) Fail("its NumPy header has no {}", key);
  return header.substr(start);
}

Shape ShapeIn(std::string_view header) {
  std::string_view sizes = ValueOf(header, "shape");
  sizes = sizes.substr(0, sizes.find(')'));
  sizes = sizes.substr(0, sizes.find_last_not_of(", (") + 1);
  return sizes.empty() ? Shape() : ParseShape(sizes);
}

Tensor ByteSwapped(const Tensor& tensor) {
  const NewTensor swapped(tensor.dtype, tensor.shape);
  const int bytes = tensor.dtype == DType::kC64 ? 4 : tensor.item_bytes();
  for (int64_t i = 0, end = tensor.byte_count(); i < end; i += bytes) {
    std::reverse_copy(tensor.data + i, tensor.data + i + bytes, swapped.data + i);
  }
  return swapped.tensor;
}

struct Header {
  DType dtype;
  Shape shape;
  bool fortran;
  bool big_endian;
  bool untyped;
  uint64_t end;
};

std::string_view TakeDictionary(Cursor& cursor) {
  if (cursor.Take(6) != "\x93NUMPY") Fail("this is not a .npy file");
  const bool short_length = cursor.Take(2)[0] == 1;
  const uint64_t length = short_length ? cursor.Read<uint16_t>() : cursor.Read<uint32_t>();
  if (length > kMaxNpyHeaderBytes) {
    Fail("its header is over the limit of {} bytes", kMaxNpyHeaderBytes);
  }
  return cursor.Take(length);
}

// "<f4"
std::string_view TypeIn(std::string_view header) {
  const std::string_view value = ValueOf(header, "descr");
  return value.substr(1, value.find(value[0], 1) - 1);
}

const std::pair<std::string_view, DType>* FindNpyCode(std::string_view type) {
  const std::string_view code = type.substr(std::min<size_t>(1, type.size()));
  const auto* known = std::ranges::find(kCodes, code, [](const auto& row) { return row.first; });
  return known == std::end(kCodes) ? nullptr : known;
}

Header ReadHeader(const Bytes& file) {
  Cursor cursor(file.text());
  const std::string_view header = TakeDictionary(cursor);
  const std::string_view type = TypeIn(header);
  const auto* known = FindNpyCode(type);
  if (known == nullptr) {
    Fail("{}. Save each array by itself, or a dictionary with numpy.savez.", NpyObstacle(file));
  }
  const bool fortran = ValueOf(header, "fortran_order").starts_with("True");
  return {known->second,  ShapeIn(header),      fortran,
          type[0] == '>', known->first == "V1", cursor.position()};
}

}  // namespace

std::string NpyObstacle(const Bytes& start) {
  Cursor cursor(start.text());
  const std::string_view type = TypeIn(TakeDictionary(cursor));
  if (FindNpyCode(type) != nullptr) return "";
  return fmt::format("its dtype \"{:.20}\" is not a plain number type", type);
}

uint64_t NpyBytes(const Bytes& start) {
  const Header header = ReadHeader(start);
  return header.end + Tensor{header.dtype, header.shape}.byte_count();
}

void AddNpy(Container& container, const std::string& name, const Bytes& file) {
  Header header = ReadHeader(file);
  if (header.fortran) std::ranges::reverse(header.shape);
  Tensor tensor = ViewOf(file, header.end, header.dtype, header.shape);
  if (header.big_endian) tensor = ByteSwapped(tensor);
  if (header.fortran) {
    std::ranges::reverse(tensor.shape);
    std::ranges::reverse(tensor.strides);
  }
  AddTensor(container, name, tensor);
  if (header.untyped) container.untyped.insert(name);
}

// FP8 and packed FP4 are written as bytes.
std::string NpyHeader(const TensorHeading& tensor) {
  const bool one_byte = Info(tensor.dtype).item_bytes == 1;
  const DType dtype = one_byte && Info(tensor.dtype).format ? DType::kU8 : tensor.dtype;
  const auto* row = std::ranges::find(kCodes, dtype, [](const auto& r) { return r.second; });
  std::string text = fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                                 one_byte ? '|' : '<', row->first, fmt::join(tensor.shape, ", "),
                                 tensor.shape.size() == 1 ? "," : "");
  text.append(63 - (10 + text.size()) % 64, ' ').push_back('\n');
  std::string header("\x93NUMPY\1\0", 8);
  AppendBytes(header, static_cast<uint16_t>(text.size()));
  return header + text;
}

}  // namespace fpemu::files
