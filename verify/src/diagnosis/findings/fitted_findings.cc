// Findings that come from regressing the error on parts of the sum.
#include <fmt/format.h>

#include <Eigen/Cholesky>
#include <algorithm>
#include <cmath>
#include <map>

#include "diagnosis/distance.h"
#include "diagnosis/findings/findings.h"
#include "diagnosis/recovery/recovery.h"
#include "diagnosis/regression.h"
#include "fpemu/formats/names.h"
#include "text.h"

namespace fpemu::diagnosis {
namespace {

constexpr double kExplains = 0.2;  // the largest residual worth reporting
constexpr int64_t kMostFeatures = 256;

// The coefficients that stand out from the noise of the fit.
std::vector<int64_t> Significant(const Regression& fit) {
  const double threshold = std::max(
      0.02, 2 * fit.residual * std::sqrt(fit.coefficients.squaredNorm() / fit.coefficients.size()));
  std::vector<int64_t> indices = Indices(fit.coefficients.size());
  std::erase_if(indices, [&](int64_t i) {
    return std::abs(fit.coefficients[i]) <
           std::max(threshold, 0.05 * fit.coefficients.cwiseAbs().maxCoeff());
  });
  return indices;
}

// Every position along K in `blocks`, each of which is `block` elements long.
std::vector<int64_t> Positions(const std::vector<int64_t>& blocks, int64_t block, int64_t k) {
  std::vector<int64_t> positions;
  for (const int64_t i : blocks) {
    for (int64_t j = i * block; j < std::min((i + 1) * block, k); ++j) positions.push_back(j);
  }
  return positions;
}

// The share of the squared errors that is left after fitting each column of `errors` as a linear
// combination of the columns of `values`.
double Unspanned(const Eigen::MatrixXd& values, const Eigen::MatrixXd& errors) {
  Eigen::MatrixXd normal = values.transpose() * values;
  normal.diagonal().array() += 1e-12 * normal.diagonal().maxCoeff() + 1e-300;
  return (errors - values * normal.ldlt().solve(values.transpose() * errors)).squaredNorm() /
         errors.squaredNorm();
}

// If one operand is wrong in some way within a slice of K, the errors of each of its rows are a
// combination of that slice of the other operand.
std::optional<Finding> BadSliceOf(const Scene& scene, bool in_b) {
  const Model& model = scene.model;
  const Grid grid = in_b ? scene.Take(256, 8) : scene.Take(8, 256);
  const Prediction prediction = grid.Predict(model);
  Eigen::MatrixXd errors(grid.rows().size(), grid.columns().size());
  for (int64_t cell = 0; cell < grid.size(); ++cell) {
    const double error =
        (grid.got()[cell] - prediction.values[cell]) / prediction.inputs[cell].alpha;
    errors(cell) = std::isfinite(error) ? error : 0;
  }
  if (!in_b) errors.transposeInPlace();
  const Eigen::MatrixXd values = grid.Decode(model, in_b ? 0 : 1)->values.transpose();
  const Eigen::Index lines = values.rows();
  const int64_t width = lines >= 128 ? 32 : 16;
  if (lines < 24 || !values.allFinite() || errors.isZero(0)) return std::nullopt;
  std::vector<std::pair<double, int64_t>> slices;
  for (int64_t first = 0; first < model.depth; first += width) {
    slices.emplace_back(
        Unspanned(values.middleCols(first, std::min(width, model.depth - first)), errors),
        first / width);
  }
  std::ranges::sort(slices);
  // Add slices, best first. Enough positions would fit any error, so stop once a fit by chance
  // would leave less than a quarter of the error.
  std::vector<int64_t> chosen;
  for (const auto& [left, slice] : slices) {
    chosen.insert(std::ranges::upper_bound(chosen, slice), slice);
    const std::vector<int64_t> positions = Positions(chosen, width, model.depth);
    const double by_chance = 1 - static_cast<double>(positions.size()) / static_cast<double>(lines);
    if (by_chance < 0.25 || 2 * std::ssize(positions) > model.depth) break;
    const double residual = std::sqrt(Unspanned(values(Eigen::all, positions), errors) / by_chance);
    if (residual > 0.25) continue;
    return Finding{
        "k-slice",
        fmt::format("The error comes from k = {}, where {} is not what the case holds.",
                    Runs(positions), in_b ? "B or its scales" : "A or its scales"),
        residual,
        {{"k",
          {static_cast<double>(positions.front()), static_cast<double>(positions.back() + 1)}}}};
  }
  return std::nullopt;
}

std::optional<Finding> UsedScalesOf(const Scene& scene, size_t index) {
  constexpr size_t kMostShown = 3;
  const OperandModel& operand = *scene.model.operands[index];
  const int64_t row = Spread(index == 0 ? scene.rows : scene.columns, 1)[0];
  const std::vector<UsedScales> solved = SolveScales(scene, index, {row});
  if (solved.empty()) return std::nullopt;
  bool known = true;
  const std::vector<uint32_t> codes = scene.model.ScaleCodes(operand, scene.batch, row, known);
  // Block scales are given as their bytes, and float scales as numbers.
  const bool bytes = operand.format.scaled();
  std::vector<double> stored;
  std::vector<double> used;
  std::vector<int64_t> changed;
  std::vector<std::string> examples;
  for (int64_t i = 0; i < std::ssize(codes); ++i) {
    const double right = ValueOf(operand.ScaleValues(), codes[i]);
    const double value = solved[0].values[i];
    stored.push_back(bytes ? codes[i] : right);
    used.push_back(solved[0].Allows(i, right) ? stored[i]
                   : !bytes                   ? value
                                              : Encode(operand.format.scale, std::max(value, 0.0),
                                                       Rounding::kNearestEven, Overflow::kSaturate));
    if (used[i] == stored[i]) continue;
    changed.push_back(i);
    if (examples.size() == kMostShown) continue;
    examples.push_back(bytes ? fmt::format("{:#04x} for {:#04x} in block {}",
                                           static_cast<int>(used[i]), codes[i], i)
                             : fmt::format("{:.3g} for {:.3g} in block {}", value, right, i));
  }
  if (changed.empty()) return std::nullopt;
  return Finding{"scales",
                 fmt::format("For row {} of {}, the kernel used other scales in blocks {}: {}{}.",
                             row, index == 0 ? "A" : "B", Runs(changed), fmt::join(examples, ", "),
                             changed.size() > examples.size() ? " and so on" : ""),
                 solved[0].residual,
                 {{"row", {static_cast<double>(row)}},
                  {"blocks", {changed.begin(), changed.end()}},
                  {"used", used},
                  {"stored", stored}}};
}

std::optional<Finding> Better(const std::optional<Finding>& x, const std::optional<Finding>& y) {
  return !x || (y && y->residual < x->residual) ? y : x;
}

}  // namespace

std::optional<Finding> FindGain(const Scene& scene) {
  const Grid grid = scene.Square(256);
  const Prediction prediction = grid.Predict(scene.model);
  // The epilogue is left out of this fit: its features add to the output itself.
  Model plain = scene.model;
  plain.problem.branches.resize(1);
  Prediction direct = prediction;
  direct.sums[0] = prediction.values;
  direct.spread.setConstant(prediction.values.isFinite().select(prediction.values.abs(), 0).mean());
  std::ranges::fill(direct.inputs, EpilogueInputs{});
  Eigen::MatrixXd features(2, grid.size());
  features << prediction.values.matrix().transpose(), Eigen::RowVectorXd::Ones(grid.size());
  const Regression fit = Regress(grid, plain, direct, {features});
  if (fit.residual > 0.25) return std::nullopt;
  const auto value = [&](int i) {
    return std::abs(fit.coefficients[i]) > 4 * fit.errors[i] ? fit.coefficients[i] : 0;
  };
  std::string text = value(0) == 0 ? "the right values"
                                   : fmt::format("{:.{}g} times the right values", 1 + value(0),
                                                 grid.problem().out_format == kF32 ? 6 : 3);
  if (value(1) != 0) text += fmt::format(" plus {:.4g}", value(1));
  return Finding{"gain",
                 fmt::format("They are {}.", text),
                 fit.residual,
                 {{"factor", {1 + value(0)}}, {"offset", {value(1)}}}};
}

std::optional<Finding> FindBlockWeights(const Scene& scene) {
  const Model& model = scene.model;
  const int64_t available = std::ssize(scene.rows) * std::ssize(scene.columns);
  int64_t block = 16;
  const auto blocks = [&] { return (model.depth + block - 1) / block; };
  while (blocks() > 2 && (blocks() > kMostFeatures || CellsFor(blocks()) > available)) block *= 2;
  const Grid grid = scene.Square(2 * CellsFor(blocks()) + 32);
  scene.Use(grid);
  const Regression fit = Regress(grid, model, grid.Predict(model), BlockSums(grid, model, block));
  const std::vector<int64_t> changed = Significant(fit);
  if (fit.residual > kExplains || changed.empty()) return std::nullopt;
  std::map<double, std::vector<int64_t>> by_weight;
  for (const int64_t i : changed)
    by_weight[std::round((1 + fit.coefficients[i]) * 20) / 20 + 0.0].push_back(i);
  std::vector<std::string> parts;
  parts.reserve(by_weight.size());
  for (const auto& [weight, members] : by_weight)
    parts.push_back(fmt::format("k = {} counts {:g} times",
                                Runs(Positions(members, block, model.depth)), weight));
  if (parts.size() > 4)
    parts = {fmt::format("k = {} has weights from {:g} to {:g}",
                         Runs(Positions(changed, block, model.depth)), by_weight.begin()->first,
                         by_weight.rbegin()->first)};
  const Eigen::VectorXd weights = fit.coefficients.array() + 1;
  return Finding{"k-weights",
                 fmt::format("Part of K is weighted wrongly: {}.", fmt::join(parts, "; ")),
                 fit.residual,
                 {{"block", {static_cast<double>(block)}},
                  {"blocks", {changed.begin(), changed.end()}},
                  {"weights", {weights.begin(), weights.end()}}}};
}

std::optional<Finding> FindBadSlice(const Scene& scene) {
  // The activation would bend the errors out of the span.
  return scene.model.problem.dual() ? std::nullopt
                                    : Better(BadSliceOf(scene, true), BadSliceOf(scene, false));
}

std::optional<Finding> FindUsedScales(const Scene& scene) {
  const std::optional<Finding> of_b = UsedScalesOf(scene, 1);
  const std::optional<Finding> of_a = UsedScalesOf(scene, 0);
  // In a single row of the output, each column's fit would be a fit to one number.
  return scene.rows.size() == 1 ? of_a : scene.columns.size() == 1 ? of_b : Better(of_b, of_a);
}

}  // namespace fpemu::diagnosis
