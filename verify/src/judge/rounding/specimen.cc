#include "judge/rounding/specimen.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "fpemu/emu/host_steps.h"
#include "fpemu/emu/reference.h"
#include "fpemu/formats/parallel.h"

namespace fpemu::judge {
namespace {

// The anchors' indices, then indices from all over [0, size), starting with the last: ragged edges
// are where faults live. A quarter of the first `wanted` are taken regardless of the anchors.
std::vector<int64_t> CandidateLines(const std::vector<int64_t>& anchored, int64_t size,
                                    int64_t wanted) {
  constexpr double kGoldenRatio = 0.6180339887;
  constexpr int64_t kSpares = 8;
  std::vector<int64_t> lines;
  std::set<int64_t> seen;
  const auto add = [&](int64_t line) {
    if (seen.insert(line).second) lines.push_back(line);
  };
  for (const int64_t line : anchored) {
    if (std::ssize(lines) < wanted - wanted / 4) add(line);
  }
  for (int64_t i = 0; i < kSpares * wanted; ++i)
    add(size - 1 - static_cast<int64_t>(std::fmod(kGoldenRatio * i, 1) * size));
  for (int64_t line = 0; line < std::min(size, wanted); ++line) add(line);
  return lines;
}

// The first `wanted` lines, passing over those whose outputs repeat an earlier line's while there
// are others.
std::vector<int64_t> UnlikeLines(const std::vector<int64_t>& lines, int64_t wanted,
                                 const std::vector<int64_t>& across,
                                 const std::function<uint32_t(int64_t, int64_t)>& output) {
  constexpr size_t kCompared = 8;
  std::set<std::vector<uint32_t>> seen;
  std::vector<int64_t> chosen;
  std::vector<int64_t> repeats;
  for (const int64_t line : lines) {
    std::vector<uint32_t> codes;
    for (size_t i = 0; i < std::min(kCompared, across.size()); ++i)
      codes.push_back(output(line, across[i]));
    (seen.insert(codes).second ? chosen : repeats).push_back(line);
  }
  chosen.insert(chosen.end(), repeats.begin(), repeats.end());
  chosen.resize(wanted);
  return chosen;
}

std::vector<ScaledRow> ReadRows(const Operand& operand, int64_t batches, int64_t rows, int64_t k) {
  const RowReader reader(operand, {operand.format}, k);
  std::vector<ScaledRow> all(batches * rows);
  ParallelFor(std::ssize(all), [&](int64_t i, int /*thread*/) {
    all[i] = {reader, i / rows, i % rows};
  });
  return all;
}

// Sign and exponent aside, which change no rounding error's share.
double Significand(double value) {
  int exponent = 0;
  return std::abs(std::frexp(value, &exponent));
}

}  // namespace

Selection SelectAround(const Problem& problem, std::span<const Position> anchors, int64_t outputs) {
  constexpr int64_t kMostProducts = int64_t{1} << 24;
  constexpr int64_t kMostValues = int64_t{1} << 22;  // of one operand
  outputs = std::min(outputs, std::max<int64_t>(kMostProducts / problem.k, 256));
  const int64_t most_lines = std::clamp<int64_t>(kMostValues / problem.k, 16, 1024);
  const auto side = static_cast<int64_t>(std::sqrt(outputs));
  const int64_t n = std::min({problem.n, most_lines, outputs / std::min(problem.m, side)});
  const int64_t m = std::min({problem.m, most_lines, outputs / n});
  const int64_t batches = std::clamp<int64_t>(
      std::min(outputs / (m * n), most_lines / std::max(m, n)), 1, problem.batch);

  std::vector<int64_t> anchored;
  for (const Position& at : anchors) anchored.push_back(at.batch);
  Selection selection = {CandidateLines(anchored, problem.batch, batches)};
  selection.batches.resize(batches);
  const auto lines = [&](int64_t Position::*axis, int64_t size, int64_t wanted) {
    anchored.clear();
    for (const Position& at : anchors) {
      if (std::ranges::count(selection.batches, at.batch) > 0) anchored.push_back(at.*axis);
    }
    return CandidateLines(anchored, size, wanted);
  };
  const std::vector<int64_t> rows = lines(&Position::row, problem.m, m);
  const std::vector<int64_t> columns = lines(&Position::column, problem.n, n);
  const auto output = [&](int64_t row, int64_t column) {
    return OutputAt(problem, {selection.batches.front(), row, column});
  };
  selection.rows = UnlikeLines(rows, m, columns, output);
  selection.columns = UnlikeLines(columns, n, selection.rows,
                                  [&](int64_t column, int64_t row) { return output(row, column); });
  return selection;
}

Specimen::Specimen(const Problem& whole, const Selection& selection, const Bound& bound,
                   const Marks& marks)
    : problem_(Extract(whole, selection)), bound_(bound.WithRate(0)) {
  const std::unique_ptr<Engine> engine = MakeCpuEngine();
  rows_.push_back(ReadRows(problem_.a, problem_.batch, problem_.m, problem_.k));
  std::vector<std::vector<float>> sums;
  for (size_t branch = 0; branch < problem_.branches.size(); ++branch) {
    rows_.push_back(ReadRows(problem_.branches[branch].b, problem_.batch, problem_.n, problem_.k));
    sums.push_back(RunSums(SumsOnly(problem_, branch), {}, *engine));
  }
  std::set<std::array<double, 3>> seen;
  std::set<uint32_t> codes;
  std::vector<Cell> all;
  std::vector<Cell> repeats;  // of a sum, but with an output that no other cell has
  // Suspects come first, so that no other output stands for one.
  for (const bool suspects : {true, false}) {
    for (int64_t i = 0; i < selection.size(); ++i) {
      const uint8_t own = marks(selection.At(i));
      if ((own & kIgnored) != 0 || ((own & kOutOfBound) != 0) != suspects) continue;
      Cell cell = {.index = i, .suspect = suspects};
      const Position at = PositionOf(cell);
      cell.code = OutputAt(problem_, at);
      cell.inputs = EpilogueInputsAt(problem_, at.batch, at.row, at.column);
      cell.inputs.sum = sums.front()[i];
      cell.inputs.sum2 = sums.back()[i];
      if (!Measure(cell)) continue;
      all.push_back(cell);
      const std::array key = {Significand(cell.inputs.sum), Significand(cell.inputs.sum2),
                              Significand(cell.totals[0])};
      const bool new_code = codes.insert(cell.code).second;
      if (seen.insert(key).second) {
        cells_.push_back(cell);
      } else if (new_code) {
        repeats.push_back(cell);
      }
    }
  }
  constexpr int64_t kFewestSums = 16;
  has_few_sums_ = size() < kFewestSums;
  if (has_few_sums_) cells_.insert(cells_.end(), repeats.begin(), repeats.end());
  equal_sums_scatter_ = ScatterAmong(all);
}

bool Specimen::ScatterAmong(const std::vector<Cell>& all) const {
  constexpr int64_t kFewest = 8;
  std::map<double, std::map<uint32_t, int64_t>>
      codes;  // by right value, how often each was written
  for (const Cell& cell : all) ++codes[cell.value][cell.code];
  std::map<std::pair<bool, int64_t>, int64_t> by_line;
  int64_t unusual = 0;
  int64_t most_in_a_line = 0;
  for (const Cell& cell : all) {
    const auto usual = std::ranges::max_element(codes[cell.value], {},
                                                [](const auto& entry) { return entry.second; });
    if (usual->first == cell.code) continue;
    const Position at = PositionOf(cell);
    ++unusual;
    most_in_a_line =
        std::max({most_in_a_line, ++by_line[{true, at.row}], ++by_line[{false, at.column}]});
  }
  return unusual >= kFewest && (2 * most_in_a_line <= unusual || problem_.m == 1);
}

bool Specimen::Measure(Cell& cell) const {
  constexpr double kStep = 0x1p-10;  // of a typical total: small, but no f32 noise
  const double acc = AccAt(problem_, PositionOf(cell));
  const PerBranch sums = cell.sums();
  PerBranch least = {};
  PerBranch steps = {};
  for (size_t branch = 0; branch < problem_.branches.size(); ++branch) {
    cell.totals[branch] =
        TypicalTotal(sums[branch], acc, MeasurePartialSums(RowOfA(cell), RowOfB(cell, branch)));
    least[branch] = bound_.SumError(cell.totals[branch]);
    steps[branch] = kStep * cell.totals[branch];
  }
  const Estimate right = bound_.Smooth(cell.inputs, sums, least);
  cell.value = right.value;
  cell.slack = right.error;
  cell.scale =
      (bound_.Smooth(cell.inputs, sums, steps).error - bound_.Smooth(cell.inputs, sums).error) /
      kStep;
  if (!(cell.scale > 0) || !std::isfinite(cell.scale + cell.value + Got(cell))) return false;
  for (size_t branch = 0; branch < problem_.branches.size(); ++branch) {
    PerBranch step = {};
    step[branch] = kStep * steps[branch];
    if (step[branch] > 0) cell.slopes[branch] = ErrorOf(cell, step) / step[branch];
  }
  return true;
}

double Specimen::LargestTotalPerRoot() const {
  double largest = 0;
  for (const Cell& cell : cells_) {
    for (size_t branch = 0; branch < problem_.branches.size(); ++branch) {
      const double roots = SpreadRoots(RowOfA(cell), RowOfB(cell, branch));
      if (roots > 0) largest = std::max(largest, cell.totals[branch] / roots);
    }
  }
  return largest;
}

Position Specimen::PositionOf(const Cell& cell) const {
  const int64_t line = cell.index / problem_.n;
  return {line / problem_.m, line % problem_.m, cell.index % problem_.n};
}

std::vector<std::vector<size_t>> Specimen::Lines(const int64_t Position::*axis) const {
  std::map<std::pair<int64_t, int64_t>, std::vector<size_t>> by_index;
  for (size_t i = 0; i < cells_.size(); ++i) {
    const Position at = PositionOf(cells_[i]);
    by_index[{at.batch, at.*axis}].push_back(i);
  }
  std::vector<std::vector<size_t>> lines;
  lines.reserve(by_index.size());
  for (auto& [index, line] : by_index) lines.push_back(std::move(line));
  return lines;
}

const ScaledRow& Specimen::RowOfA(const Cell& cell) const {
  return rows_.front()[cell.index / problem_.n];
}

const ScaledRow& Specimen::RowOfB(const Cell& cell, size_t branch) const {
  const Position at = PositionOf(cell);
  return rows_[branch + 1][at.batch * problem_.n + at.column];
}

double Specimen::ErrorOf(const Cell& cell, const PerBranch& errors) const {
  const PerBranch sums = {cell.inputs.sum + errors[0], cell.inputs.sum2 + errors[1]};
  return (bound_.Smooth(cell.inputs, sums).value - cell.value) / cell.scale;
}

}  // namespace fpemu::judge
