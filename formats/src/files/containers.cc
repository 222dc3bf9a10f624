#include "files/containers.h"

#include "fpemu/formats/limits.h"

namespace fpemu::files {

void CheckHeaderBytes(std::string_view what, uint64_t bytes) {
  if (bytes > kMaxHeaderBytes) Fail("its {} is over the limit of {} bytes", what, kMaxHeaderBytes);
}

void CheckTensorCount(uint64_t count) {
  if (count > kMaxTensors) Fail("one file may hold at most {} tensors", kMaxTensors);
}

void CheckName(std::string_view name) {
  if (std::ssize(name) <= kMaxNameBytes) return;
  Fail("the name \"{}...\" is over the limit of {} bytes", name.substr(0, 40), kMaxNameBytes);
}

void CheckRank(uint64_t rank) {
  if (rank > kMaxRank) Fail("a tensor has too many dimensions; the limit is {}", kMaxRank);
}

Tensor ViewOf(const Bytes& file, uint64_t offset, DType dtype, const Shape& shape) {
  CheckRank(shape.size());
  const uint64_t bytes = ItemCount(shape) * Info(dtype).item_bytes;
  if (offset > file.span.size()) FailTruncated(offset, file.span.size());
  if (bytes > file.span.size() - offset) FailTruncated(offset + bytes, file.span.size());
  return {dtype, shape, RowMajorStrides(shape), file.span.data() + offset, file.owner};
}

void AddTensor(TensorFile& file, const std::string& name, Tensor tensor) {
  CheckName(name);
  CheckTensorCount(file.tensors.size() + 1);
  if (!file.tensors.emplace(name, std::move(tensor)).second) {
    Fail("it has two tensors called \"{}\"", name);
  }
}

}  // namespace fpemu::files
