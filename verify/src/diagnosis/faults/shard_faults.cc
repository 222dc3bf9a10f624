// shard-boundary: data and scales are cut at different places along K.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "diagnosis/distance.h"
#include "rules/rule.h"

namespace fpemu::diagnosis {
namespace {

using BlockOf = std::function<int64_t(int64_t k, int64_t block, int64_t blocks)>;

Fault ShardFault(const Model& model, const Target& target, const std::string& text,
                 const BlockOf& block_of) {
  return {ForOperands(model, target, "sf",
                      {.id = "shard-boundary",
                       .text = text,
                       .fix = "Cut K at multiples of the block size, and offset the scales by the "
                              "same number of blocks."}),
          kScaleIndex, [=](Model& changed) {
            for (const size_t index : target.operands) {
              OperandModel& operand = changed.Edit(index);
              operand.block_of = [=, block = operand.format.block,
                                  blocks = operand.stored_scales.columns()](int64_t k) {
                return std::max<int64_t>(0, block_of(k, block, blocks));
              };
            }
          }};
}

// What a shifted index meets at the end of a row.
enum class Edge : uint8_t { kClamps, kRunsOn, kWraps };

Fault ShiftFault(const Model& model, const Target& target, int64_t from, int64_t shift, Edge edge) {
  const std::string text =
      fmt::format("From k = {} on, {{}}'s elements get the scale that belongs {} elements {}.",
                  from, std::abs(shift), shift > 0 ? "later" : "earlier");
  Fault fault = ShardFault(model, target, text, [=](int64_t k, int64_t block, int64_t blocks) {
    const int64_t index =
        (k < from ? k + blocks * block : k + shift + blocks * block) / block - blocks;
    return edge == Edge::kClamps  ? std::min(index, blocks - 1)
           : edge == Edge::kWraps ? (index + blocks) % blocks
                                  : index;
  });
  for (Cause& cause : fault.causes) {
    if (from == 0) cause.fix = "Check where the index of the scales starts, and when it advances.";
  }
  return fault;
}

}  // namespace

void AddShardFaults(const Model& model, Faults& faults) {
  const int64_t k = model.problem.k;
  for (const Target& target : ScaledTargets(model)) {
    const int own_block = model.operands[target.operands[0]]->format.block;
    for (const int64_t ranks : {2, 4, 8}) {
      const int64_t length = k / ranks;
      if (k % (ranks * kGranule) != 0 || length % own_block == 0) continue;
      const std::string text = fmt::format(
          "K is cut into {} shards of {}, which splits {{}}'s blocks, so later shards get the "
          "wrong scales.",
          ranks, length);
      // Where a shard's scales are taken to start.
      const std::function<int64_t(int64_t, int64_t)> starts[] = {
          [=](int64_t rank, int64_t block) { return rank * length / block; },
          [=](int64_t rank, int64_t block) { return rank * (length / block); },
          [=](int64_t rank, int64_t block) { return rank * (length / block + 1); }};
      for (const auto& start : starts) {
        faults.push_back(
            ShardFault(model, target, text, [=](int64_t i, int64_t block, int64_t blocks) {
              return std::min(start(i / length, block) + i % length / block, blocks - 1);
            }));
      }
    }
    if (k < 2 * own_block || target.title != "B") continue;
    faults.push_back(
        ShiftFault(model, target, k / own_block / 2 * own_block, -own_block, Edge::kClamps));
    faults.back().common = true;
  }
}

namespace {

// Whether the scales vary enough that only this shift would give them. Else any few wrong scales
// may fit it.
bool ShiftIsTelling(const Grid& grid, const Model& model, size_t operand, int64_t from,
                    int64_t shift) {
  const int64_t block = model.operands[operand]->format.block;
  std::set<double> kinds;
  double changed = 0;
  for (const int64_t row : operand == 0 ? grid.rows() : grid.columns()) {
    const std::vector<double> scales = model.Row(operand, grid.At(0).batch, row).scales;
    for (int64_t k = from; k < model.problem.k; k += block / 2) {
      kinds.insert(scales[k]);
      if (scales[k] != scales[std::clamp<int64_t>(k + shift, 0, model.problem.k - 1)])
        changed += 0.5;
    }
  }
  return changed * std::log2(static_cast<double>(kinds.size())) >= rules::kSpareBits;
}

// `halves` are the shifts to try, in halves of a block.
void FitShifts(const Fitting& fitting, std::initializer_list<int> halves, Faults& faults) {
  const Model& model = fitting.model;
  const std::vector<Target> targets = ScaledTargets(model);
  if (targets.empty()) return;
  Grid grid = fitting.grid.Corner(6, 6);
  grid.Pin(model);
  const Prediction prediction = grid.Predict(model);
  const Distance distance(grid, model, prediction);
  const std::vector<Eigen::MatrixXd> right = AllRunningSums(grid, model);
  const int64_t granules = right[0].rows() - 1;
  double best =
      0.5 * distance([&](size_t branch, int64_t cell) { return prediction.sums[branch][cell]; });
  Faults found;
  for (const Target& target : targets) {
    const int block = model.operands[target.operands[0]]->format.block;
    for (const int half_blocks : halves) {
      const int shift = half_blocks * block / 2;
      Model shifted = model;
      ShiftFault(model, target, 0, shift, Edge::kClamps).apply(shifted);
      const std::vector<Eigen::MatrixXd> wrong = AllRunningSums(grid, shifted);
      int64_t from = -1;
      for (int64_t g = 0; g < granules; ++g) {
        const double d = distance([&](size_t branch, int64_t cell) {
          return right[branch](g, cell) + wrong[branch](granules, cell) - wrong[branch](g, cell);
        });
        if (!(d < 0.999 * best)) continue;
        best = d;
        from = g * kGranule;
      }
      if (from < 0) continue;
      found.clear();
      for (const Edge edge : {Edge::kClamps, Edge::kRunsOn, Edge::kWraps})
        found.push_back(ShiftFault(model, target, from, shift, edge));
      const size_t operand = target.operands.back();
      const Position at = fitting.grid.At(0);
      for (Fault& fault : found) {
        if (shift % block != 0 || from + std::abs(shift) + block > model.problem.k) break;
        fault.map = model.operands[operand]->stored_scales.MapOfRow(
            at.batch, operand == 0 ? at.row : at.column, CeilDiv(from, block),
            [&](int64_t column) { return column + shift / block; });
      }
      if (ShiftIsTelling(fitting.grid, model, operand, from, shift)) continue;
      for (Fault& fault : found)
        fault.doubt = " But so few scales change that other faults may fit too.";
    }
  }
  faults.insert(faults.end(), found.begin(), found.end());
}

}  // namespace

void FitScaleShift(const Fitting& fitting, Faults& faults) {
  FitShifts(fitting, {-2, 2, -1, 1, -4, 4}, faults);
}

void FitHalfBlockShift(const Fitting& fitting, Faults& faults) {
  FitShifts(fitting, {-1, 1}, faults);
}

}  // namespace fpemu::diagnosis
