#include "judge/comparison.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "fpemu/formats/parallel.h"
#include "judge/tally.h"

namespace fpemu::judge {
namespace {

// Codes in the order of their values, with both zeros at 0.
constexpr int64_t Rank(const FloatFormat& format, uint32_t code) {
  const int64_t magnitude = code & (SignBit(format) - 1);
  return (code & SignBit(format)) != 0 ? -magnitude : magnitude;
}

// Lines go to the threads in groups that do not depend on their number, so neither do the sums.
int64_t LinesInGroup(const Window& window) {
  return std::max<int64_t>(1, (1 << 15) / window.columns.count);
}

// The format is a constant, which makes the casts a few instructions each.
template <const FloatFormat& Format>
[[gnu::flatten]] OutputTally Survey(Comparison& comparison, const Window& window,
                                    const WindowSums& sums, Range lines) {
  const Problem& problem = comparison.problem();
  const bool bare =
      !problem.dual() && !problem.alpha && !problem.bias && !comparison.epilogue().intermediates;
  const bool nearest = comparison.epilogue().rounding == Rounding::kNearestEven;
  constexpr int64_t kInfinity = OverflowCode(Format, false);
  OutputTally tally;
  double threshold = -1;
  for (int64_t line = lines.first; line < lines.end(); ++line) {
    Position at = window.LineStart(line);
    const OutputLine out(problem, at);
    const float* bare_sums = sums.front().data() + line * window.columns.count;
    uint8_t* marks = &comparison.MarksAt(at);
    for (int64_t i = 0, count = window.columns.count; i < count; ++i, ++at.column) {
      const float exact =
          bare ? bare_sums[i]
               : Combine(comparison.epilogue(), comparison.InputsAt(window, sums, at));
      const uint32_t expected =
          nearest ? Cast(Format, exact) : Cast(Format, exact, Rounding::kTowardZero);
      const uint32_t code = out[i];
      const bool equal = SameOutput(Format, code, expected);
      const int64_t rank = Rank(Format, code);
      const int64_t expected_rank = Rank(Format, expected);
      marks[i] = equal ? 0 : kInexact;
      tally.equal += equal ? 1 : 0;
      tally.telling += expected_rank != 0 && std::abs(expected_rank) < kInfinity ? 1 : 0;
      double badness = std::numeric_limits<double>::infinity();
      if (std::max(std::abs(rank), std::abs(expected_rank)) < kInfinity) {
        const double error =
            (Format == kF32 ? std::bit_cast<float>(code) : Decode(Format, code)) - exact;
        const int64_t ulps = std::abs(rank - expected_rank);
        badness = std::abs(error);
        ++tally.finite;
        ++tally.counts[BucketOf(ulps)];
        tally.toward_zero[BucketOf(ulps)] += std::abs(rank) < std::abs(expected_rank) ? 1 : 0;
        tally.max_ulps = std::max(tally.max_ulps, ulps);
        tally.max_error = std::max(tally.max_error, badness);
        tally.errors += error;
        tally.squared_errors += error * error;
        tally.squared_exact += double{exact} * exact;
      } else if (equal && std::abs(rank) > kInfinity) {
        ++tally.matching_nans;
      }
      if (badness > threshold && !equal) {
        KeepWorst(tally.worst, comparison.Describe(comparison.InputsAt(window, sums, at), at));
        if (tally.worst.size() == kWorstKept)
          threshold = Badness(tally.worst.back().got, tally.worst.back().exact);
      }
    }
  }
  return tally;
}

}  // namespace

uint32_t OutputAt(const Problem& problem, const Position& at) {
  return problem.out.value().At(at.batch, at.row, at.column);
}

OutputLine::OutputLine(const Problem& problem, const Position& start) {
  const Matrix& out = problem.out.value();
  bytes_ = out.tensor.item_bytes();
  step_ = out.placement.column.modes[0].stride * bytes_;
  first_ = out.tensor.data + out.placement.Offset(start.batch, start.row, start.column) * bytes_;
}

Comparison::Comparison(const Problem& problem, const Arithmetic& declared, Engine& engine,
                       const Progress& progress)
    : problem_(problem),
      exact_{.fused_epilogue = declared.fused_epilogue,
             .alpha_format = declared.alpha_format,
             .out_rounding = declared.out_rounding,
             .intermediates = declared.intermediates,
             .scale_order = declared.scale_order,
             .activation_form = declared.activation_form},
      epilogue_(MakePlan(problem, exact_).epilogue),
      engine_(engine),
      progress_(progress),
      windows_(Windows(problem)),
      marks_(problem.outputs()) {
  const auto survey = problem.out_format == kF32   ? Survey<kF32>
                      : problem.out_format == kF16 ? Survey<kF16>
                                                   : Survey<kBf16>;
  OutputTally total;
  ForEachWindow("computing the exact sums", [&](const Window& window, const WindowSums& sums) {
    const int64_t group = LinesInGroup(window);
    std::vector<OutputTally> tallies((window.lines() + group - 1) / group);
    ParallelFor(std::ssize(tallies), [&](int64_t i, int /*thread*/) {
      tallies[i] =
          survey(*this, window, sums, {i * group, std::min(group, window.lines() - i * group)});
    });
    for (const OutputTally& tally : tallies) total.Add(tally);
  });
  drift_ = total.ToDrift();
  telling_ = total.telling;
  matching_nans_ = total.matching_nans;
}

int64_t Comparison::DistinctInexact(int64_t most) const {
  std::set<std::pair<float, uint32_t>> seen;  // exact sums and outputs, without their signs
  for (size_t w = 0; w < kept_.size(); ++w) {
    const Window& window = windows_[w];
    for (int64_t line = 0; line < window.lines() && std::ssize(seen) < most; ++line) {
      Position at = window.LineStart(line);
      const uint8_t* marks = &marks_[Index(at)];
      const float* sums = &kept_[w].front()[line * window.columns.count];
      for (int64_t c = 0; c < window.columns.count; ++c, ++at.column) {
        if ((marks[c] & kInexact) == 0 || !std::isfinite(sums[c])) continue;
        // Equal sums mean equal inputs, as a rule. But products of any kind can cancel to zero.
        const uint32_t size = OutputAt(problem_, at) & (SignBit(problem_.out_format) - 1);
        seen.emplace(std::abs(sums[c]), sums[c] == 0 ? size : 0);
      }
    }
  }
  return std::min(std::ssize(seen), most);
}

void Comparison::ForEachWindow(std::string_view stage,
                               const std::function<void(const Window&, const WindowSums&)>& visit) {
  constexpr int64_t kMostKept = int64_t{1} << 23;
  int64_t done = 0;
  for (size_t i = 0; i < windows_.size(); ++i) {
    const Window& window = windows_[i];
    if (progress_) progress_(stage, static_cast<double>(done) / problem_.outputs());
    done += window.size();
    WindowSums sums;
    for (size_t branch = 0; i >= kept_.size() && branch < problem_.branches.size(); ++branch) {
      std::vector<float>& values = sums.emplace_back(window.size());
      engine_.Run(SumsOnly(problem_, branch),
                  {.fused_epilogue = exact_.fused_epilogue, .scale_order = exact_.scale_order},
                  window, {reinterpret_cast<uint32_t*>(values.data()), values.size()});
    }
    visit(window, i < kept_.size() ? kept_[i] : sums);
    if (i == kept_.size() && done * std::ssize(sums) <= kMostKept) kept_.push_back(std::move(sums));
  }
}

EpilogueInputs Comparison::InputsAt(const Window& window, const WindowSums& sums,
                                    const Position& at) const {
  const int64_t line =
      (at.batch - window.batches.first) * window.rows.count + at.row - window.rows.first;
  const int64_t i = line * window.columns.count + at.column - window.columns.first;
  EpilogueInputs inputs = EpilogueInputsAt(problem_, at.batch, at.row, at.column);
  inputs.sum = sums.front()[i];
  inputs.sum2 = sums.back()[i];
  return inputs;
}

WorstOutput Comparison::Describe(const EpilogueInputs& inputs, const Position& at) const {
  const FloatFormat& format = problem_.out_format;
  const uint32_t got = OutputAt(problem_, at);
  const uint32_t expected = Finish(epilogue_, inputs);
  WorstOutput output = {at,
                        Decode(format, got),
                        Combine(epilogue_, inputs),
                        got,
                        expected,
                        std::abs(Rank(format, got) - Rank(format, expected))};
  if (std::isnan(output.got) || std::isnan(output.exact)) output.ulps = -1;
  return output;
}

Position Comparison::PositionOf(int64_t index) const {
  return {index / problem_.n / problem_.m, index / problem_.n % problem_.m, index % problem_.n};
}

std::vector<int64_t> PickMarked(std::span<const uint8_t> all, Mark mark, int64_t count, bool with) {
  const auto wanted = [&](uint8_t marks) { return ((marks & mark) != 0) == with; };
  const int64_t available = std::ranges::count_if(all, wanted);
  count = std::min(count, available);
  std::vector<int64_t> picks;
  int64_t index = 0;
  int64_t passed = 0;
  for (int64_t i = 0; i < count; ++i) {
    // One from each stretch, at an irregular place in it, so that no column is favoured.
    const int64_t start = available * i / count;
    const int64_t length = available * (i + 1) / count - start;
    const int64_t target =
        start + static_cast<int64_t>(std::fmod(0.6180339887 * (i + 1) * (i + 2), 1) * length);
    constexpr int64_t kLeap = 256;
    for (; target - passed >= kLeap; index += kLeap)
      passed += std::count_if(&all[index], &all[index] + kLeap, wanted);
    for (; passed <= target; ++index) passed += wanted(all[index]) ? 1 : 0;
    picks.push_back(index - 1);
  }
  return picks;
}

std::vector<Position> Comparison::Pick(Mark mark, int64_t count, bool with) const {
  std::vector<Position> picks;
  for (const int64_t index : PickMarked(marks_, mark, count, with))
    picks.push_back(PositionOf(index));
  return picks;
}

Comparison::Misses Comparison::Emulate(const Arithmetic& arithmetic, int64_t enough) {
  constexpr size_t kMostListed = 4;
  std::vector<Window> windows = windows_;
  // Most wrong guesses already fail in a corner.
  size_t corners = 0;
  for (const int64_t rows : {64, 8}) {
    const Window corner = {{0, 1},
                           {0, std::min(problem_.m, rows)},
                           {0, std::min(problem_.n, std::max<int64_t>(2 * rows, 32))}};
    if (enough >= problem_.outputs() || corner.size() * 32 > problem_.outputs()) continue;
    windows.insert(windows.begin(), corner);
    ++corners;
  }
  const std::string stage = "trying " + fpemu::Describe(arithmetic);
  const FloatFormat format = problem_.out_format;
  Misses misses;
  std::vector<uint32_t> codes;
  for (size_t w = 0; w < windows.size() && misses.count < enough; ++w) {
    const Window& window = windows[w];
    if (w <= corners) misses = {};  // each window so far lies in this one
    if (progress_) progress_(stage, static_cast<double>(w) / std::ssize(windows));
    codes.resize(window.size());
    engine_.Run(problem_, arithmetic, window, codes);
    for (int64_t line = 0, count = window.columns.count; line < window.lines(); ++line) {
      const Position start = window.LineStart(line);
      const OutputLine out(problem_, start);
      uint8_t* marks = &MarksAt(start);
      const uint32_t* expected = &codes[line * count];
      for (int64_t i = 0; i < count; ++i) {
        const bool same = out[i] == expected[i] || SameOutput(format, out[i], expected[i]);
        marks[i] = same ? marks[i] | kReproduced : marks[i] & ~kReproduced;
        if (same) continue;
        ++misses.count;
        if (misses.first.size() < kMostListed)
          misses.first.push_back({start.batch, start.row, start.column + i});
      }
    }
  }
  return misses;
}

ErrorMap MapOf(std::span<const uint8_t> all, int64_t lines, int64_t n) {
  constexpr int64_t kMostCells = 256;
  const auto cell_size = [](int64_t size) {
    return static_cast<int64_t>(
        std::bit_ceil(static_cast<uint64_t>((size + kMostCells - 1) / kMostCells)));
  };
  ErrorMap map = {cell_size(lines), cell_size(n)};
  map.rows = (lines + map.cell_rows - 1) / map.cell_rows;
  map.columns = (n + map.cell_columns - 1) / map.cell_columns;
  map.cells.resize(map.rows * map.columns);
  ParallelFor(map.rows, [&](int64_t r, int /*thread*/) {
    for (int64_t line = r * map.cell_rows; line < std::min(lines, (r + 1) * map.cell_rows);
         ++line) {
      for (int64_t c = 0; c < map.columns; ++c) {
        const int64_t first = c * map.cell_columns;
        ErrorMap::Cell cell = map.cells[r * map.columns + c];
        for (const uint8_t marks :
             all.subspan(line * n + first, std::min(map.cell_columns, n - first))) {
          ++cell.outputs;
          cell.inexact += marks & kInexact;
          cell.out_of_bound += (marks & kOutOfBound) / kOutOfBound;
        }
        map.cells[r * map.columns + c] = cell;
      }
    }
  });
  return map;
}

}  // namespace fpemu::judge
