// A case is named tensors plus settings. A problem is a case with everything worked out.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "fpemu/emu/epilogue.h"
#include "fpemu/emu/settings.h"
#include "fpemu/formats/block_format.h"
#include "fpemu/formats/placement.h"
#include "fpemu/formats/tensor.h"

namespace fpemu {

struct Case {
  TensorMap tensors;
  Settings settings;
};

// From the arguments FILE, NAME=FILE and NAME=FILE:TENSOR. `overrides` win over the files'
// metadata.
Case ReadCase(const std::vector<std::string>& arguments, const Settings& overrides = {});

// A batch of matrices, read where they lie. A stride of zero broadcasts.
struct Matrix {
  Tensor tensor;  // owns the bytes; its own shape and strides may say something else
  Placement placement;

  uint32_t At(int64_t batch, int64_t row, int64_t column) const {
    tensor.RequireOnHost();
    const int bytes = tensor.item_bytes();
    return LoadItem(tensor.data + placement.Offset(batch, row, column) * bytes, bytes);
  }
};

// F32 scales that change along K. Rows may share theirs, which the placement says.
struct FloatScales {
  Matrix values;
  int64_t block = 0;  // the elements that a scale serves; the last block may be shorter
  int64_t rows = 1;   // how many rows share each scale in the case's own tensor

  float At(int64_t batch, int64_t row, int64_t k) const {
    return std::bit_cast<float>(values.At(batch, row, k / block));
  }
};

// Rows of K elements. The columns of `codes` are items, so FP4 has K / 2 of them.
struct Operand {
  BlockFormat format;
  Matrix codes;
  Matrix scales;  // only for a scaled format
  std::optional<FloatScales> float_scales;
};

struct Branch {
  Operand b;
  std::optional<Matrix> alpha;  // alpha1 or alpha2
};

// out[l] = alpha * (acc + A[l] * B[l]^T) + bias, with a gated pair of products for the dual GEMM.
struct Problem {
  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Operand a;
  std::vector<Branch> branches;  // one, or gate and up
  Activation activation;
  bool activates = false;  // a single product goes through the activation, after its bias
  // F32, and indexed as the output is. So are the branches' alphas.
  std::optional<Matrix> acc;
  std::optional<Matrix> alpha;
  std::optional<Matrix> bias;
  // Where alpha is the product of A's and B's float scales, for each tensor or row: those scales.
  std::optional<Matrix> scale_a;
  std::optional<Matrix> scale_b;

  FloatFormat out_format = kF32;
  // The tensor `out` that an emulation writes: its shape, and where output (l, m, n) lies in it.
  Shape out_shape;
  Placement out_placement;
  std::optional<Matrix> out;  // what the kernel wrote

  bool dual() const { return branches.size() == 2; }
  int64_t outputs() const { return batch * m * n; }
};

// Works out formats and sizes, and quantizes A if the case has a recipe. The message of a failure
// says what came, what would fit and what to do.
Problem Resolve(const Case& input);

// The names of the case's tensors that mean nothing to Resolve.
std::vector<std::string> UnusedTensors(const Case& input);

// Says which tensors the case has, and how to add this one.
[[noreturn]] void FailMissingTensor(const Case& input, const std::string& name);

// The bare f32 sums of one branch: no activation, alpha or bias.
Problem SumsOnly(const Problem& problem, size_t branch);

// The elements of K over which no float scale changes; 0 if the operands have none along K.
int64_t FloatScaleBlock(const Problem& problem);

// What the settings `activation`, `activation_limit` and `activation_slope` say.
Activation ActivationOf(const Settings& settings);

bool HasAlpha(const Problem& problem);
// The alpha that multiplies the sum of a branch: `alpha`, or in a dual GEMM `alpha1` or `alpha2`.
float EpilogueInputs::*AlphaOf(const Problem& problem, size_t branch);

// The alphas and bias of one output, with no sums yet.
EpilogueInputs EpilogueInputsAt(const Problem& problem, int64_t batch, int64_t row, int64_t column);

}  // namespace fpemu
