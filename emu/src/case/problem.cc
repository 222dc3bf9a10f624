#include "fpemu/emu/problem.h"

#include <bit>
#include <numeric>

#include "fpemu/emu/like.h"
#include "fpemu/emu/scalars.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/names.h"

namespace fpemu {

Case ReadCase(const std::vector<std::string>& arguments, const Settings& overrides) {
  std::vector<std::string> from_files = NamesOf(SettingTable());
  std::erase_if(from_files,
                [&](const std::string& name) { return overrides.values().contains(name); });
  TensorFile file = ReadWithScalars(arguments, from_files);
  // A flag also replaces a value that could not be used.
  std::erase_if(file.metadata, [&](const auto& entry) {
    return overrides.values().contains(CanonicalName(entry.first));
  });
  return ApplyLike(
      {std::move(file.tensors), Settings::FromMetadata(file.metadata).Update(overrides)});
}

Problem SumsOnly(const Problem& problem, size_t branch) {
  Problem sums = problem;
  sums.branches = {{problem.branches.at(branch).b}};
  sums.alpha = sums.bias = sums.scale_a = sums.scale_b = sums.out = std::nullopt;
  sums.activates = false;
  sums.out_format = kF32;
  return sums;
}

int64_t FloatScaleBlock(const Problem& problem) {
  int64_t block = problem.a.float_scales ? problem.a.float_scales->block : 0;
  for (const Branch& branch : problem.branches) {
    if (branch.b.float_scales) block = std::gcd(block, branch.b.float_scales->block);
  }
  return block;
}

Activation ActivationOf(const Settings& settings) {
  using enum Activation::Function;
  Activation activation;
  switch (settings.Get(key::kActivation).value_or(ActivationKind::kSilu)) {
    case ActivationKind::kSilu:
      break;
    case ActivationKind::kSiluClamped:
      activation.limit = 10;
      break;
    case ActivationKind::kSwigluOai:
      activation = {.slope = 1.702F, .limit = 7, .shift = 1};
      break;
    case ActivationKind::kGelu:
      activation.function = kGelu;
      break;
    case ActivationKind::kGeluTanh:
      activation.function = kGeluTanh;
      break;
    case ActivationKind::kRelu:
      activation.function = kRelu;
      break;
    case ActivationKind::kReluSquared:
      activation.function = kReluSquared;
      break;
  }
  if (activation.function != kSigmoid && settings.Has(key::kActivationSlope))
    Fail("activation_slope is a factor inside a sigmoid, and this activation has none. Remove it.");
  activation.limit = settings.Get(key::kActivationLimit).value_or(activation.limit);
  activation.slope = settings.Get(key::kActivationSlope).value_or(activation.slope);
  return activation;
}

bool HasAlpha(const Problem& problem) {
  return problem.alpha || problem.branches.front().alpha || problem.branches.back().alpha;
}

float EpilogueInputs::*AlphaOf(const Problem& problem, size_t branch) {
  if (!problem.dual()) return &EpilogueInputs::alpha;
  return branch == 0 ? &EpilogueInputs::alpha1 : &EpilogueInputs::alpha2;
}

EpilogueInputs EpilogueInputsAt(const Problem& problem, int64_t batch, int64_t row,
                                int64_t column) {
  EpilogueInputs inputs;
  const auto read = [&](const std::optional<Matrix>& matrix, float& value) {
    if (matrix) value = std::bit_cast<float>(matrix->At(batch, row, column));
  };
  read(problem.branches.front().alpha, inputs.alpha1);
  read(problem.branches.back().alpha, inputs.alpha2);
  read(problem.alpha, inputs.alpha);
  read(problem.bias, inputs.bias);
  read(problem.scale_a, inputs.scale_a);
  read(problem.scale_b, inputs.scale_b);
  return inputs;
}

}  // namespace fpemu
