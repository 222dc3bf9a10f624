// Finds an order along K that is the same in all rows, such as that of a fragment's registers.
//
// Multiplying the errors back by the other operand estimates what the kernel found at each position
// of each row. Each position then takes the source whose stored values agree best with that
// estimate over all rows. The other wrong positions are noise in the estimate, so the step is
// repeated as they are mended.
#include <fmt/core.h>

#include <algorithm>

#include "diagnosis/recovery/recovery.h"
#include "fpemu/emu/reference.h"

namespace fpemu::diagnosis {
namespace {

using Eigen::MatrixXf;

// With this many outputs for each possible source, the right one stands five deviations clear.
constexpr int64_t kOutputsPerSource = 24;

class PositionSolver {
 public:
  // The kernel reads `found`, with a column for each row of the operand and `span` positions along
  // K for each item, and multiplies by `rest` and by `other`. Outputs are `other`'s columns down.
  MatrixXf found;
  MatrixXf rest;
  MatrixXf other;
  MatrixXf sums;
  int64_t span = 1;

  // The source of each item within a period, if some such order explains the sums.
  std::optional<std::vector<int64_t>> Solve(int64_t period) const {
    constexpr int kMostRounds = 8;
    constexpr double kSolved = 0.02;  // of the first errors' RMS
    constexpr double kStalled = 0.95;
    std::vector<int64_t> sources = Indices(period);
    const Eigen::VectorXf weights = other.rowwise().squaredNorm();
    const MatrixXf curvature = Folded(rest.cwiseAbs2().array().colwise() * weights.array(), period);
    const MatrixXf stored = Folded(found, period);
    double first = 0;
    double last = HUGE_VAL;
    for (int round = 0; round < kMostRounds; ++round) {
      const MatrixXf used = stored(sources, Eigen::all);
      const MatrixXf errors = sums - other.transpose() * Unfolded(used).cwiseProduct(rest);
      const double size = errors.norm();
      if (round == 0) first = size;
      if (round > 0 && size < kSolved * first) return sources;
      if (!(size < kStalled * last)) break;
      last = size;
      // How far the squared errors fall if an item takes another source, but for a constant.
      const MatrixXf pull =
          Folded((other * errors).cwiseProduct(rest), period) + curvature.cwiseProduct(used);
      const MatrixXf gains =
          2 * pull * stored.transpose() - curvature * stored.cwiseAbs2().transpose();
      for (int64_t item = 0; item < period; ++item) gains.row(item).maxCoeff(&sources[item]);
    }
    return std::nullopt;
  }

 private:
  // A row for each item of the period, with all the positions that it stands for.
  MatrixXf Folded(const MatrixXf& values, int64_t period) const {
    MatrixXf folded(period, values.size() / period);
    const float* from = values.data();
    for (int64_t column = 0; column < folded.cols(); column += span) {
      for (int64_t item = 0; item < period; ++item) {
        for (int64_t i = 0; i < span; ++i) folded(item, column + i) = *from++;
      }
    }
    return folded;
  }

  MatrixXf Unfolded(const MatrixXf& folded) const {
    MatrixXf values(found.rows(), found.cols());
    float* to = values.data();
    for (int64_t column = 0; column < folded.cols(); column += span) {
      for (int64_t item = 0; item < folded.rows(); ++item) {
        for (int64_t i = 0; i < span; ++i) *to++ = folded(item, column + i);
      }
    }
    return values;
  }
};

Fault OrderFault(const Model& model, const Target& target, std::vector<int64_t> sources) {
  sources = rules::ShortestPeriod(std::move(sources));
  const bool splits_bytes = std::ranges::any_of(Indices(std::ssize(sources)), [&](int64_t i) {
    return sources[i] != (sources[i & ~1] & ~1) + i % 2;
  });
  Fault fault = {
      ForOperands(
          model, target, "",
          {.id = splits_bytes ? "nibble-order" : "data-layout",
           .text = fmt::format("In {{}}'s values, {}.",
                               rules::TableWords("element", "takes", sources, model.problem.k)),
           .fix = "Unpack the elements in the order in which they were packed."}),
      kPairing, [target, order = std::vector<int>(sources.begin(), sources.end())](Model& changed) {
        for (const size_t operand : target.operands) changed.Edit(operand).order = order;
      }};
  fault.bits = kFittedBits;
  const int64_t block = model.operands[target.operands[0]]->scale_block();
  fault.symmetric = std::ranges::is_permutation(sources, Indices(std::ssize(sources))) &&
                    std::ranges::all_of(Indices(std::ssize(sources)),
                                        [&](int64_t i) { return sources[i] / block == i / block; });
  return fault;
}

}  // namespace

void RecoverPositions(const Scene& scene, const Lookup& lookup, rules::Rules& rules,
                      Faults& faults) {
  constexpr int64_t kLongestPeriod = 256;
  constexpr int64_t kMostProducts = int64_t{1} << 23;  // in one round
  constexpr int64_t kMostValues = int64_t{1} << 18;    // of the operand
  const Model& model = scene.model;
  const int64_t k = model.problem.k;
  const bool data = lookup.part == Lookup::Part::kData;
  const int64_t span = data ? 1 : lookup.span;
  if (model.problem.dual() || model.problem.activates || k % span != 0 || span == k) return;
  const size_t operand = lookup.target.operands[0];
  const auto own_count = std::ssize(operand == 0 ? scene.rows : scene.columns);
  const auto other_count = std::ssize(operand == 0 ? scene.columns : scene.rows);
  // A quarter of the outputs are kept for confirming.
  const int64_t outputs = std::min(kMostProducts / k, own_count * other_count * 3 / 4);
  int64_t period = k / span;
  if (period > std::min(kLongestPeriod, outputs / kOutputsPerSource)) {
    period = std::min(period & -period, kLongestPeriod);
    while (period > 1 && period * kOutputsPerSource > outputs) period /= 2;
  }
  if (period < 2) return;
  const int64_t wanted = std::min(outputs, 4 * kOutputsPerSource * period);
  const int64_t others =
      std::min({other_count, CeilDiv(wanted, std::min<int64_t>(own_count, 16)), kMostValues / k});
  if (others == 0) return;
  const int64_t lines = std::clamp<int64_t>(wanted / others, 1, kMostValues / k);
  const Grid grid = operand == 0 ? scene.Take(lines, others) : scene.Take(others, lines);
  const Prediction prediction = grid.Predict(model);

  PositionSolver solver = {.other = grid.Decode(model, 1 - operand)->values.cast<float>(),
                           .span = span};
  solver.sums.resize(std::ssize(grid.rows()), std::ssize(grid.columns()));
  for (int64_t cell = 0; cell < grid.size(); ++cell) {
    const EpilogueInputs& inputs = prediction.inputs[cell];
    solver.sums(cell) = static_cast<float>((grid.got()[cell] - inputs.bias) / inputs.alpha -
                                           AccAt(model.problem, grid.At(cell)));
  }
  if (operand == 0) solver.sums.transposeInPlace();
  const std::vector<int64_t>& rows = operand == 0 ? grid.rows() : grid.columns();
  solver.found.resize(k, std::ssize(rows));
  solver.rest.setOnes(k, std::ssize(rows));
  for (Eigen::Index i = 0; i < std::ssize(rows); ++i) {
    const ModelRow row = model.Row(operand, scene.batch, rows[i]);
    std::ranges::copy(lookup.moves_both() ? row.values
                      : data              ? row.elements
                                          : row.scales,
                      solver.found.col(i).data());
    if (!lookup.moves_both())
      std::ranges::copy(data ? row.scales : row.elements, solver.rest.col(i).data());
  }
  const std::optional<std::vector<int64_t>> sources = solver.Solve(period);
  if (!sources) return;
  scene.Use(grid);
  if (data && lookup.span == 2) {
    faults.push_back(OrderFault(model, lookup.target, *sources));
  } else {
    rules.push_back(rules::TableRule(*lookup.site, rules::kColumn, *sources));
  }
}

}  // namespace fpemu::diagnosis
