#include "fpemu/emu/problem.h"

#include <bit>

#include "fpemu/emu/like.h"
#include "fpemu/emu/scalars.h"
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
  sums.alpha = sums.bias = sums.out = std::nullopt;
  sums.out_format = kF32;
  return sums;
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
  return inputs;
}

}  // namespace fpemu
