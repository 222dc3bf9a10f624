#include "fpemu/formats/tensor.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <new>

#include "fpemu/formats/error.h"
#include "layout/rearrange.h"

namespace fpemu {
namespace {

// In the order of DType.
constexpr DTypeInfo kDTypes[] = {
    {DType::kBool, "BOOL", 1, {}},
    {DType::kU8, "U8", 1, {}, true},
    {DType::kI8, "I8", 1, {}, true},
    {DType::kU16, "U16", 2, {}, true},
    {DType::kI16, "I16", 2, {}, true},
    {DType::kU32, "U32", 4, {}, true},
    {DType::kI32, "I32", 4, {}, true},
    {DType::kU64, "U64", 8, {}, true},
    {DType::kI64, "I64", 8, {}, true},
    {DType::kF4, "F4", 1, kE2M1},
    {DType::kE4M3, "F8_E4M3", 1, kE4M3},
    {DType::kE5M2, "F8_E5M2", 1, kE5M2},
    {DType::kE4M3Fnuz, "F8_E4M3FNUZ", 1, kE4M3Fnuz},
    {DType::kE5M2Fnuz, "F8_E5M2FNUZ", 1, kE5M2Fnuz},
    {DType::kE8M0, "F8_E8M0", 1, kE8M0},
    {DType::kF16, "F16", 2, kF16},
    {DType::kBf16, "BF16", 2, kBf16},
    {DType::kF32, "F32", 4, kF32},
    {DType::kF64, "F64", 8, {}},
    {DType::kC64, "C64", 8, {}},
};

template <typename T>
std::vector<double> PlainValues(const Tensor& tensor) {
  std::vector<T> items(tensor.items());
  std::ranges::copy(tensor.bytes(), reinterpret_cast<uint8_t*>(items.data()));
  return {items.begin(), items.end()};
}

}  // namespace

std::span<const DTypeInfo> DTypes() { return kDTypes; }

const DTypeInfo& Info(DType dtype) { return kDTypes[static_cast<int>(dtype)]; }

DType DTypeOf(const FloatFormat& format) {
  if (format == kUE4M3) return DType::kE4M3;
  if (format == kTf32) return DType::kF32;
  for (const DTypeInfo& info : kDTypes) {
    if (info.format == format) return info.dtype;
  }
  return DType::kU8;
}

int64_t ItemCount(const Shape& shape) {
  constexpr int64_t kLimit = int64_t{1} << 59;  // leaves room for a size in bytes
  int64_t count = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    empty |= size == 0;
    if (size < 0 || size > kLimit / count) Fail("no tensor can have the shape {}", ToString(shape));
    count *= std::max<int64_t>(size, 1);
  }
  return empty ? 0 : count;
}

Shape RowMajorStrides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t i = shape.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * shape[i - 1];
  return strides;
}

std::string ToString(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

bool Tensor::is_contiguous() const {
  int64_t expected = 1;
  for (int i = rank() - 1; i >= 0; --i) {
    if (shape[i] != 1 && strides[i] != expected) return items() == 0;
    expected *= shape[i];
  }
  return true;
}

NewTensor::NewTensor(DType dtype, const Shape& shape)
    : data(static_cast<uint8_t*>(std::calloc(ItemCount(shape) + 1, Info(dtype).item_bytes))) {
  if (data == nullptr) throw std::bad_alloc();
  tensor = {dtype, shape, RowMajorStrides(shape), data, std::shared_ptr<void>(data, std::free)};
}

Tensor CopyTensor(DType dtype, const Shape& shape, std::span<const uint8_t> bytes) {
  const NewTensor copy(dtype, shape);
  if (std::ssize(bytes) != copy.tensor.byte_count()) {
    Fail("{} needs {} bytes, not {}", Describe(copy.tensor), copy.tensor.byte_count(),
         bytes.size());
  }
  std::ranges::copy(bytes, copy.data);
  return copy.tensor;
}

Tensor Contiguous(const Tensor& tensor) {
  tensor.RequireOnHost();
  if (tensor.is_contiguous()) return tensor;
  const NewTensor copy(tensor.dtype, tensor.shape);
  const int bytes = tensor.item_bytes();
  std::vector<layout::Loop> loops = {{bytes, 1, 1}};
  for (int i = 0; i < tensor.rank(); ++i) {
    loops.push_back({tensor.shape[i], tensor.strides[i] * bytes, copy.tensor.strides[i] * bytes});
  }
  layout::Rearrange(std::move(loops), tensor.data, copy.data);
  return copy.tensor;
}

Tensor Reinterpret(const Tensor& tensor, DType dtype, const Shape& shape) {
  if (ItemCount(shape) * Info(dtype).item_bytes != tensor.byte_count()) {
    Fail("{} cannot be read as {} {}", Describe(tensor), Info(dtype).name, ToString(shape));
  }
  const Tensor source = tensor.is_contiguous() ? tensor : Contiguous(tensor);
  return {dtype, shape, RowMajorStrides(shape), source.data, source.owner, source.on_device};
}

Tensor Permute(const Tensor& tensor, const std::vector<int>& order) {
  Tensor view = tensor;
  for (int i = 0; i < tensor.rank(); ++i) {
    view.shape[i] = tensor.shape.at(order.at(i));
    view.strides[i] = tensor.strides[order[i]];
  }
  return view;
}

Tensor Narrow(Tensor tensor, int dimension, int64_t first, int64_t count) {
  if (count > 0) tensor.data += first * tensor.strides[dimension] * tensor.item_bytes();
  tensor.shape[dimension] = count;
  return tensor;
}

Tensor Transposed(Tensor matrices) {
  if (matrices.rank() < 2) Fail("{} is not a matrix", Describe(matrices));
  std::swap(matrices.shape.end()[-2], matrices.shape.back());
  std::swap(matrices.strides.end()[-2], matrices.strides.back());
  return matrices;
}

std::vector<double> Values(const Tensor& tensor) {
  const Tensor flat = Contiguous(tensor);
  if (tensor.dtype == DType::kF32) return PlainValues<float>(flat);
  if (const std::optional<FloatFormat>& format = Info(tensor.dtype).format) {
    const int bytes = flat.item_bytes();
    const int64_t items = flat.items();
    std::vector<double> values;
    for (int64_t i = 0; i < items; ++i) {
      const uint32_t item = LoadItem(flat.data + i * bytes, bytes);
      values.push_back(Decode(*format, item));
      if (tensor.dtype == DType::kF4) values.push_back(Decode(*format, item >> 4));
    }
    return values;
  }
  switch (tensor.dtype) {
    case DType::kBool:
    case DType::kU8:
      return PlainValues<uint8_t>(flat);
    case DType::kI8:
      return PlainValues<int8_t>(flat);
    case DType::kU16:
      return PlainValues<uint16_t>(flat);
    case DType::kI16:
      return PlainValues<int16_t>(flat);
    case DType::kU32:
      return PlainValues<uint32_t>(flat);
    case DType::kI32:
      return PlainValues<int32_t>(flat);
    case DType::kU64:
      return PlainValues<uint64_t>(flat);
    case DType::kI64:
      return PlainValues<int64_t>(flat);
    case DType::kF64:
      return PlainValues<double>(flat);
    default:
      Fail("{} does not hold real numbers", Describe(tensor));
  }
}

std::string Describe(const Tensor& tensor) {
  Shape shape = tensor.shape;
  if (tensor.dtype == DType::kF4 && !shape.empty()) shape.back() *= 2;
  return fmt::format("{} {}", Info(tensor.dtype).name, ToString(shape));
}

}  // namespace fpemu
