#pragma once

#include <algorithm>
#include <random>

#include "fpemu/formats/tensor.h"
#include "testing.h"

namespace fpemu {

inline bool SameBytes(const Tensor& a, const Tensor& b) {
  return std::ranges::equal(Contiguous(a).bytes(), Contiguous(b).bytes());
}

inline Tensor RandomBytes(DType dtype, const Shape& shape, unsigned seed = 1) {
  const NewTensor made(dtype, shape);
  std::mt19937 random(seed);
  std::generate_n(made.data, made.tensor.byte_count(), random);
  return made.tensor;
}

}  // namespace fpemu
