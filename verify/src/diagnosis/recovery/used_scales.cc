// An output is linear in the scales of its row of A, or of B. With more outputs in that row than
// there are scales, least squares gives the scales that the kernel used.
#include <fmt/core.h>

#include <algorithm>

#include "diagnosis/distance.h"
#include "diagnosis/recovery/moves.h"
#include "diagnosis/recovery/recovery.h"
#include "diagnosis/regression.h"
#include "fpemu/formats/parallel.h"
#include "rules/trace.h"

namespace fpemu::diagnosis {

bool UsedScales::Allows(int64_t block, double value) const {
  constexpr double kDeviations = 4;
  constexpr double kLeastTolerance = 0.02;  // well under the step between two e4m3 scales
  return std::abs(values[block] - value) <= kDeviations * errors[block] + kLeastTolerance * value;
}

std::vector<UsedScales> SolveScales(const Scene& scene, size_t operand,
                                    const std::vector<int64_t>& rows) {
  constexpr int64_t kSpareOutputs = 32;  // beyond what the fit needs, for a smaller error
  constexpr double kFits = 0.2;          // the largest residual of a fit that is believed
  constexpr int64_t kMostProducts = int64_t{1} << 26;
  const Model& model = scene.model;
  const int64_t block = model.operands[operand]->scale_block();
  if (block == 0) return {};
  const int64_t blocks = CeilDiv(model.depth, block);
  const std::vector<int64_t>& all_across = operand == 0 ? scene.columns : scene.rows;
  // Some outputs are kept for confirming.
  const std::vector<int64_t> across =
      Spread(all_across, std::clamp(std::ssize(all_across) * 7 / 8, CellsFor(blocks),
                                    CellsFor(blocks) + kSpareOutputs));
  if (std::ssize(across) < CellsFor(blocks) ||
      std::ssize(rows) * std::ssize(across) * (model.depth + blocks * blocks) > kMostProducts) {
    return {};
  }
  Grid grid(model.problem, scene.bound, scene.batch, operand == 0 ? rows : across,
            operand == 0 ? across : rows);
  grid.Pin(model);
  scene.Use(grid);
  Prediction prediction = grid.Predict(model);
  const std::vector<char> usable = prediction.usable;
  std::vector<Eigen::MatrixXd> sums = BlockSums(grid, model, block);
  if (sums.size() == 2 && operand > 0) sums[2 - operand].setZero();
  std::vector<UsedScales> all;
  for (const int64_t row : rows) {
    bool right = true;
    for (int64_t cell = 0; cell < grid.size(); ++cell) {
      const bool own = (operand == 0 ? grid.At(cell).row : grid.At(cell).column) == row;
      prediction.usable[cell] = own ? usable[cell] : 0;
      right &= !own || prediction.hit[cell] != 0;
    }
    const std::vector<double> scales = model.Row(operand, scene.batch, row).scales;
    const Eigen::ArrayXd stored =
        Eigen::ArrayXd::Map(scales.data(), blocks, Eigen::InnerStride<>(block));
    const Regression fit = Regress(grid, model, prediction, sums);
    if (right) all.push_back({row, stored, Eigen::ArrayXd::Zero(blocks), 0});
    if (!right && fit.residual <= kFits)
      all.push_back({row, stored * (1 + fit.coefficients.array()), stored * fit.errors.array(),
                     fit.residual});
  }
  return all;
}

std::optional<ScaleTrace> TraceScales(const Scene& scene, const Lookup& lookup) {
  constexpr int64_t kWork = 40 * kMillisecond;
  constexpr int64_t kRowsAtOnce = 16;
  const Model& model = scene.model;
  const size_t operand = lookup.target.operands[0];
  if (lookup.part != Lookup::Part::kScales || lookup.target.operands.size() > 1)
    return std::nullopt;
  const Stored& stored = lookup.StoredIn(model, operand);
  const std::vector<int64_t>& bad = operand == 0 ? scene.rows : scene.columns;
  // A few rows show whether other scales explain anything.
  if (const std::vector<UsedScales> first = SolveScales(scene, operand, Spread(bad, 3));
      first.size() < std::min<size_t>(3, bad.size()))
    return std::nullopt;
  const int64_t blocks = stored.columns();
  const int64_t affordable = std::max<int64_t>(
      kRowsAtOnce, kWork / (CellsFor(blocks) + 32) / (model.depth + blocks * blocks));
  const int64_t rows = std::min(stored.rows(), affordable);
  const auto site = std::make_shared<const rules::Site>(
      lookup.site->Cropped(std::min(stored.batches(), affordable / rows), rows));
  std::vector<UsedScales> used(site->items() / blocks);
  const int64_t pieces = CeilDiv(rows, kRowsAtOnce);
  std::vector<std::vector<Position>> seen(site->size()[rules::kBatch] * pieces);
  ParallelFor(std::ssize(seen), [&](int64_t i, int /*thread*/) {
    Scene there = scene;
    there.batch = stored.batches() == 1 ? scene.batch : i / pieces;
    there.used = &seen[i];
    std::vector<int64_t> lines;
    for (int64_t row = i % pieces * kRowsAtOnce;
         row < std::min(rows, (i % pieces + 1) * kRowsAtOnce); ++row)
      lines.push_back(row * stored.tile_rows);
    for (UsedScales& row : SolveScales(there, operand, lines))
      used[i / pieces * rows + row.row / stored.tile_rows] = std::move(row);
  });
  const std::vector<double>& values = model.operands[operand]->ScaleValues();
  const auto match = [&](const rules::Index& item, int64_t address) {
    const UsedScales& row = used[item[rules::kBatch] * rows + item[rules::kRow]];
    uint32_t code = 0;
    stored.Load(address, code);
    return row.values.size() > 0 && row.Allows(item[rules::kColumn], ValueOf(values, code));
  };
  const std::optional<rules::Trace> trace = FindReads(*site, match);
  if (!trace || trace->unexplained > 0) return std::nullopt;
  for (const std::vector<Position>& some : seen)
    scene.used->insert(scene.used->end(), some.begin(), some.end());
  Lookup own = lookup;
  own.site = site;  // which the rule refers to
  ScaleTrace traced = {
      RuleFault(model, own, trace->rule, trace->zone.along[rules::kColumn].Times(lookup.span))};
  traced.fault.map =
      MapFinding(stored.name(), *lookup.site, rules::Direction::kReads, trace->moves);
  // A layout has a stride for each bit of an index, which a single move can decide.
  const double guessed = GuessedShare(trace->rule, *lookup.site, trace->moves);
  if (guessed >= kMostlyGuessed || (guessed > 0 && trace->rule.kind == rules::Rule::Kind::kLayout))
    traced.fault.doubt =
        " But some of those addresses are padding, and zeros from anywhere else would look the "
        "same.";
  Cause cause = traced.fault.causes[0];
  cause.confirmed = traced.fault.doubt.empty();
  cause.text =
      fmt::format("The scales that the kernel used for {} are other ones of its scales: {}",
                  lookup.target.title,
                  trace->Words(site->items() < lookup.site->items() ? "scales that were solved for"
                                                                    : "scales")) +
      traced.fault.doubt;
  traced.diagnosis = {{cause}, {*traced.fault.map}};
  return traced;
}

}  // namespace fpemu::diagnosis
