// What the readers and writers of all kinds of file share.
#pragma once

#include <functional>
#include <string>

#include "fpemu/formats/tensor.h"
#include "mapped_file.h"

namespace fpemu {

// The parsers. Their tensors are views of `file`, and their messages do not name it.
TensorFile ParseSafetensors(const Bytes& file);

// A row-major view of `file` from `offset` on. Fails if the file ends too soon.
Tensor ViewOf(const Bytes& file, uint64_t offset, DType dtype, const Shape& shape);
// Fails on a name that is taken and past the limits.
void AddTensor(TensorFile& file, const std::string& name, Tensor tensor);

// A tensor that is to be written, before its bytes exist.
struct TensorHeading {
  std::string name;
  DType dtype;
  Shape shape;
};

// The start of a file, and where in the file each tensor's bytes belong.
struct FilePlan {
  std::string header;
  std::map<std::string, int64_t> offsets;
};

FilePlan PlanSafetensors(std::vector<TensorHeading> tensors, const Metadata& metadata);

}  // namespace fpemu
