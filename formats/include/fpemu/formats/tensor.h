// A typed, read-only view of memory that keeps its owner alive. Copies share the bytes.
#pragma once

#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "fpemu/formats/float_format.h"

namespace fpemu {

enum class DType : uint8_t {
  kBool,
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kU64,
  kI64,
  kF4,  // an item is one byte of two elements, as PyTorch's float4_e2m1fn_x2
  kE4M3,
  kE5M2,
  kE4M3Fnuz,
  kE5M2Fnuz,
  kE8M0,
  kF16,
  kBf16,
  kF32,
  kF64,
  kC64,
};

struct DTypeInfo {
  DType dtype;
  std::string_view name;  // as safetensors spells it
  int item_bytes;
  std::optional<FloatFormat> format;
  bool is_integer = false;
};

std::span<const DTypeInfo> DTypes();
const DTypeInfo& Info(DType dtype);
// The dtype that stores a format: U8 for FP6, F8_E4M3 for ue4m3, F32 for tf32.
DType DTypeOf(const FloatFormat& format);

// Sizes in items, so the last size of an F4 tensor counts bytes.
using Shape = std::vector<int64_t>;

// The product of the sizes. Fails on a negative size or on overflow.
int64_t ItemCount(const Shape& shape);
Shape RowMajorStrides(const Shape& shape);
// "[4096, 128]"
std::string ToString(const Shape& shape);

// Thrown by whatever would read a tensor that is `on_device`. The caller can copy its tensors to
// the host and try again.
class NeedsHost : public std::logic_error {
 public:
  NeedsHost() : std::logic_error("the host cannot read a tensor in a GPU's memory") {}
};

// Little-endian. `data` need not be aligned.
struct Tensor {
  DType dtype = DType::kU8;
  Shape shape;
  Shape strides;  // in items, never negative
  const uint8_t* data = nullptr;
  std::shared_ptr<const void> owner;
  bool on_device = false;  // `data` is an address in a GPU's memory

  int rank() const { return static_cast<int>(shape.size()); }
  int item_bytes() const { return Info(dtype).item_bytes; }
  int64_t items() const { return ItemCount(shape); }
  int64_t byte_count() const { return items() * item_bytes(); }
  bool is_contiguous() const;
  // Only for a contiguous tensor.
  std::span<const uint8_t> bytes() const { return {data, static_cast<size_t>(byte_count())}; }
  void RequireOnHost() const {
    if (on_device) throw NeedsHost();
  }
};

using TensorMap = std::map<std::string, Tensor>;
using Metadata = std::map<std::string, std::string>;

// What a file holds.
struct TensorFile {
  TensorMap tensors;
  Metadata metadata;
};

// A new row-major tensor of zeros, with the pointer through which its maker fills it.
struct NewTensor {
  NewTensor(DType dtype, const Shape& shape);

  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }

  Tensor tensor;
  uint8_t* data;  // aligned for any scalar
};

// A row-major tensor with a copy of these bytes, of which there must be the right number.
Tensor CopyTensor(DType dtype, const Shape& shape, std::span<const uint8_t> bytes);

template <typename T>
Tensor CopyTensor(DType dtype, const Shape& shape, const std::vector<T>& items) {
  return CopyTensor(dtype, shape,
                    {reinterpret_cast<const uint8_t*>(items.data()), items.size() * sizeof(T)});
}

// The same values in row-major order: `tensor` itself if it already is.
Tensor Contiguous(const Tensor& tensor);
// The row-major bytes of `tensor` under another dtype and shape of the same size.
Tensor Reinterpret(const Tensor& tensor, DType dtype, const Shape& shape);
// A view whose dimension i is dimension order[i] of `tensor`.
Tensor Permute(const Tensor& tensor, const std::vector<int>& order);
// A view of `count` indices of one dimension, from `first` on.
Tensor Narrow(Tensor tensor, int dimension, int64_t first, int64_t count);

// A view with the last two dimensions exchanged.
Tensor Transposed(Tensor matrices);
// The values of a floating-point or integer tensor in row-major order; two for an item of F4.
std::vector<double> Values(const Tensor& tensor);
// "F16 [48, 2048]", as a safetensors header would have it.
std::string Describe(const Tensor& tensor);

// An item of 1, 2 or 4 bytes.
inline uint32_t LoadItem(const uint8_t* item, int item_bytes) {
  if (item_bytes == 1) return *item;
  if (item_bytes == 2) return item[0] | item[1] << 8;
  uint32_t word = 0;
  std::memcpy(&word, item, sizeof word);
  return word;
}

inline void StoreItem(uint8_t* item, int item_bytes, uint32_t code) {
  if (item_bytes == 4) {
    std::memcpy(item, &code, 4);
  } else if (item_bytes == 2) {
    std::memcpy(item, &code, 2);
  } else {
    *item = static_cast<uint8_t>(code);
  }
}

}  // namespace fpemu
