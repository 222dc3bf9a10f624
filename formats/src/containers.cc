#include "containers.h"

#include "fpemu/formats/limits.h"

namespace fpemu {

void CheckRank(uint64_t rank) {
  if (rank > kMaxRank) Fail("a tensor has {} dimensions; the limit is {}", rank, kMaxRank);
}

Tensor ViewOf(const Bytes& file, uint64_t offset, DType dtype, const Shape& shape) {
  CheckRank(shape.size());
  const uint64_t bytes = ItemCount(shape) * Info(dtype).item_bytes;
  if (offset > file.span.size()) FailTruncated(offset, file.span.size());
  if (bytes > file.span.size() - offset) FailTruncated(offset + bytes, file.span.size());
  return {dtype, shape, RowMajorStrides(shape), file.span.data() + offset, file.owner};
}

void AddTensor(TensorFile& file, const std::string& name, Tensor tensor) {
  if (std::ssize(name) > kMaxNameBytes) {
    Fail("the name \"{:.40}...\" has {} bytes; the limit is {}", name, name.size(), kMaxNameBytes);
  }
  if (std::ssize(file.tensors) >= kMaxTensors) Fail("it has more than {} tensors", kMaxTensors);
  if (!file.tensors.emplace(name, std::move(tensor)).second) {
    Fail("it has two tensors called \"{}\"", name);
  }
}

}  // namespace fpemu
