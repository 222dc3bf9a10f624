// A slip that sends a part of every row of data out of the tensor reproduces no output, but still
// accounts for a share of the error. Multiplying the errors back by the other operand gives, for
// each item of a row, how the squared error changes with that item. A slip is then scored at the
// cost of one dot product for each row, however many outputs the row has.
#include <fmt/core.h>

#include <algorithm>

#include "diagnosis/recovery/moves.h"
#include "diagnosis/recovery/recovery.h"
#include "fpemu/formats/parallel.h"
#include "text.h"

namespace fpemu::diagnosis {
namespace {

// An item that is `change` from the stored one lowers the squared error by
// change * (2 * pull - curvature * change).
struct RowSlopes {
  int64_t row = 0;
  Eigen::ArrayXd stored;
  Eigen::ArrayXd pull;
  Eigen::ArrayXd curvature;
};

struct Nearest {
  double share = 0;  // of the squared error that it accounts for
  Fault fault;
};

std::optional<Nearest> NearestOf(const Scene& scene, const Witnesses& witnesses,
                                 const Lookup& lookup) {
  // A wrong slip's share scatters by about 1 / sqrt(outputs), and the best of thousands by four
  // times that.
  constexpr int64_t kOutputs = 384;
  constexpr double kLeastDeviations = 4.5;
  constexpr int64_t kMostRows = 8;
  constexpr int64_t kWork = 25 * kMillisecond;
  const Model& model = scene.model;
  const size_t operand = lookup.target.operands[0];
  const int64_t across = std::min({std::ssize(operand == 0 ? scene.columns : scene.rows), kOutputs,
                                   (int64_t{1} << 19) / model.depth + 1});
  const int64_t lines = std::min<int64_t>(CeilDiv(kOutputs, across), kMostRows);
  const Grid grid = operand == 0 ? scene.Take(lines, across) : scene.Take(across, lines);
  const Prediction prediction = grid.Predict(model);
  Eigen::MatrixXd errors(grid.rows().size(), grid.columns().size());
  for (int64_t cell = 0; cell < grid.size(); ++cell)
    errors(cell) = (grid.got()[cell] - prediction.values[cell]) / prediction.inputs[cell].alpha;
  if (operand == 0) errors.transposeInPlace();
  if (!errors.allFinite() || !(errors.squaredNorm() > 0)) return std::nullopt;
  const Eigen::MatrixXd& other = grid.Decode(model, 1 - operand)->values;
  Misreader misreader(witnesses, lookup, model.problem.k);
  const Eigen::ArrayXd weights = other.rowwise().squaredNorm();
  std::vector<RowSlopes> rows;
  for (const int64_t line : operand == 0 ? grid.rows() : grid.columns()) {
    const ModelRow row = model.Row(operand, scene.batch, line);
    const auto scales = Eigen::ArrayXd::Map(row.scales.data(), model.depth);
    rows.push_back({line, Eigen::ArrayXd::Map(row.elements.data(), model.depth),
                    (other * errors.col(std::ssize(rows))).array() * scales,
                    weights * scales.square()});
  }

  const rules::Rules slips = rules::Slips(*lookup.site);
  const rules::Rule* best = nullptr;
  double best_share = kLeastDeviations / std::sqrt(static_cast<double>(grid.size()));
  int64_t work = kWork;
  std::vector<double> shares;
  for (const rules::Rule& rule : slips) {
    if (work < 0) break;
    // Data that is merely taken away accounts for half of the error of any misread data. So only
    // the agreement of what the rule finds is counted, against the outputs without those items.
    double agreement = 0;
    double size = 0;
    bool leaves = true;
    for (const RowSlopes& row : rows) {
      const Eigen::ArrayXd* found = misreader.Find(rule, operand, scene.batch, row.row);
      leaves = found == nullptr || !found->allFinite();
      if (!leaves) break;
      if (found == nullptr) continue;
      const Eigen::ArrayXd used = (found->isFinite() && *found != row.stored).select(*found, 0);
      agreement += (used * (row.pull + row.curvature * row.stored)).sum();
      size += (row.curvature * used.square()).sum();
    }
    work -= 3 * misreader.TakeWork();
    const double share = 2 * (2 * agreement - size) / errors.squaredNorm();
    if (leaves && size > 0) shares.push_back(share);
    // The slips come cheapest first, and a dearer one must do clearly better.
    constexpr double kClearly = 1.05;
    if (leaves && share > kClearly * best_share)
      std::tie(best, best_share) = std::pair(&rule, share);
  }
  // On data of one sign, or of few values, most slips agree well.
  const auto rivals =
      std::ranges::count_if(shares, [&](double share) { return 2 * share > best_share; });
  constexpr int64_t kSlipsPerRival = 20;
  if (best == nullptr || (rivals > 2 && rivals * kSlipsPerRival > std::ssize(shares)))
    return std::nullopt;
  Nearest nearest = {best_share, RuleFault(model, lookup, *best)};
  std::vector<Position> bad;
  for (int64_t cell = 0; cell < grid.size(); ++cell) bad.push_back(grid.At(cell));
  return AddMap(model, lookup, *best, {}, bad, nearest.fault) ? std::optional(nearest)
                                                              : std::nullopt;
}

}  // namespace

void AddNearestRule(const Scene& scene, const Witnesses& witnesses, Diagnosis& diagnosis) {
  constexpr double kLeastShare = 0.3;
  if (!witnesses.linear()) return;
  std::vector<Lookup> lookups = Lookups(scene.model);
  std::erase_if(lookups, [](const Lookup& lookup) {
    return lookup.target.title.size() != 1 || lookup.part != Lookup::Part::kData;
  });
  std::vector<std::optional<Nearest>> found(lookups.size());
  ParallelFor(std::ssize(lookups), [&](int64_t i, int /*thread*/) {
    found[i] = NearestOf(scene, witnesses, lookups[i]);
  });
  const auto best = std::ranges::max_element(
      found, {}, [](const std::optional<Nearest>& x) { return x ? x->share : 0; });
  if (best == found.end() || !*best || (*best)->share < kLeastShare) return;
  const Fault& fault = (*best)->fault;
  diagnosis.causes = fault.causes;
  diagnosis.causes[0].text += fmt::format(
      " That accounts for about {} of the error. Every output also depends on bytes outside the "
      "tensor, so none can be reproduced.",
      Percent(std::min(1.0, (*best)->share)));
  diagnosis.findings.push_back(fault.map.value());
}

}  // namespace fpemu::diagnosis
