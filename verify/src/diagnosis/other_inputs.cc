#include "diagnosis/other_inputs.h"

#include <algorithm>
#include <cmath>

#include "fpemu/formats/error.h"
#include "fpemu/verify/audit.h"

namespace fpemu::diagnosis {
namespace {

bool TellsApart(const Model& model, const judge::Bound& bound, const Hypothesis& hypothesis,
                const std::vector<Hypothesis>& rivals) {
  constexpr int64_t kSide = 12;
  constexpr double kPlainly = 0.02;  // of the outputs' RMS
  const Problem& problem = model.problem;
  const Grid grid(problem, bound, problem.batch - 1, Spread(Indices(problem.m), kSide),
                  Spread(Indices(problem.n), kSide));
  const Eigen::ArrayXd own = grid.Predict(hypothesis.Apply(model)).values;
  return std::ranges::all_of(rivals, [&](const Hypothesis& rival) {
    const Eigen::ArrayXd other = grid.Predict(rival.Apply(model)).values;
    return (own.isFinite() != other.isFinite()).any() ||
           (own - other).matrix().norm() > kPlainly * own.matrix().norm();
  });
}

}  // namespace

GenerateOptions LikeCase(const Model& model, std::string_view profile) {
  const Problem& problem = model.problem;
  const Settings& settings = model.input->settings;
  GenerateOptions options = {problem.batch,        problem.m, problem.n,      problem.k,
                             std::string(profile), 0,         problem.dual(), settings};
  // B keeps its padding.
  if (settings.Has(key::kN)) options.n = model.operands[1]->stored_codes.rows();
  if (!settings.Has(key::kARecipe)) options.settings.Set(key::kAFormat, problem.a.format);
  options.settings.Set(key::kBFormat, problem.branches[0].b.format);
  for (const size_t i : {0, 1}) {
    const Stored& scales = model.operands[i]->stored_scales;
    if (scales.in_memory && scales.site()->layout().name != "linear")
      options.settings.Set(i == 0 ? key::kSfaLayout : key::kSfbLayout, &scales.site()->layout());
  }
  return options;
}

TellingInput FindTellingInput(const Model& base, const judge::Bound& bound,
                              const Hypothesis& hypothesis, const std::vector<Hypothesis>& rivals) {
  constexpr int64_t kMostElements = int64_t{1} << 21;  // that are worth generating to be sure
  const Problem& problem = base.problem;
  TellingInput telling = {"gaussian", problem.m, problem.n, problem.k};
  if (problem.batch * (problem.m + problem.n) * problem.k > kMostElements) return telling;
  for (const char* profile : {"gaussian", "outliers", "adversarial"}) {
    Case other = *base.input;
    try {
      for (const auto& [name, tensor] : BetterInputs(other, LikeCase(base, profile)).tensors)
        other.tensors[name] = tensor;
      // Neither a power of two nor its own inverse.
      constexpr float kPlainAlpha = 0.37F;
      if (other.tensors.contains("alpha") && other.tensors.at("alpha").items() == 1)
        other.tensors["alpha"] = CopyTensor(DType::kF32, {}, std::vector{kPlainAlpha});
      const Model model(other);
      if (model.problem.k != problem.k || model.problem.outputs() != problem.outputs() ||
          !TellsApart(model, bound, hypothesis, rivals)) {
        continue;
      }
    } catch (const Error&) {
      break;  // such a case cannot be generated
    }
    telling.profile = profile;
    telling.tried = true;
    return telling;
  }
  // The shape hides the difference. An odd number of whole tiles makes strides and ends differ.
  constexpr int64_t kTile = 128;
  const auto larger = [](int64_t size) { return ((CeilDiv(size, kTile) + 1) | 1) * kTile; };
  return {"gaussian", problem.m == 1 ? 1 : larger(problem.m),
          problem.n == 1 ? 1 : larger(problem.n), larger(problem.k)};
}

}  // namespace fpemu::diagnosis
