#include "judge/comparison.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "fpemu/formats/parallel.h"
#include "judge/output_sets.h"
#include "judge/tally.h"

namespace fpemu::judge {
namespace {

// Lines go to the threads in groups that do not depend on their number, so neither do the sums.
int64_t LinesInGroup(const Window& window) {
  return std::max<int64_t>(1, (1 << 15) / window.columns.count);
}

// The format is a constant, which makes the casts a few instructions each.
template <const FloatFormat& Format>
[[gnu::flatten]] OutputTally TallyLines(Comparison& comparison, const Window& window,
                                        const WindowSums& sums, Range lines) {
  const Problem& problem = comparison.problem();
  const bool bare =
      !problem.dual() && !problem.alpha && !problem.bias && !comparison.epilogue().intermediates;
  const bool nearest = comparison.epilogue().rounding == Rounding::kNearestEven;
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
      const Grade grade = nearest ? Grade(Format, Rounding::kNearestEven, out[i], exact)
                                  : Grade(Format, Rounding::kTowardZero, out[i], exact);
      marks[i] = grade.equal ? 0 : kInexact;
      tally.Add(grade);
      if (!grade.equal && Badness(grade.got, exact) > threshold) {
        KeepWorst(tally.worst, comparison.Describe(comparison.InputsAt(window, sums, at), at));
        if (std::ssize(tally.worst) == kWorstKept)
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
  out.tensor.RequireOnHost();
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
      resident_(IsOnDevice(problem) ? engine.resident() : nullptr),
      progress_(progress),
      windows_(resident_ != nullptr ? std::vector{WholeOutput(problem)} : Windows(problem)) {
  if (IsOnDevice(problem) && resident_ == nullptr) throw NeedsHost();
  const OutputTally total = resident_ != nullptr ? SurveyOnDevice() : SurveyOnHost();
  drift_ = total.ToDrift();
  telling_ = total.telling;
  matching_nans_ = total.matching_nans;
}

OutputTally Comparison::SurveyOnHost() {
  const auto survey = problem_.out_format == kF32   ? TallyLines<kF32>
                      : problem_.out_format == kF16 ? TallyLines<kF16>
                                                    : TallyLines<kBf16>;
  marks_.resize(problem_.outputs());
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
  return total;
}

Comparison::SumKey Comparison::KeyOf(float sum, uint32_t code) const {
  return {std::abs(sum), sum == 0 ? code & (SignBit(problem_.out_format) - 1) : 0};
}

int64_t Comparison::DistinctInexact(int64_t most) const {
  if (resident_ != nullptr) return DistinctOnDevice(most);
  std::set<SumKey> seen;
  for (size_t w = 0; w < kept_.size(); ++w) {
    const Window& window = windows_[w];
    for (int64_t line = 0; line < window.lines() && std::ssize(seen) < most; ++line) {
      Position at = window.LineStart(line);
      const uint8_t* marks = &marks_[Index(at)];
      const float* sums = &kept_[w].front()[line * window.columns.count];
      for (int64_t c = 0; c < window.columns.count; ++c, ++at.column) {
        if ((marks[c] & kInexact) == 0 || !std::isfinite(sums[c])) continue;
        seen.insert(KeyOf(sums[c], OutputAt(problem_, at)));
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
  return Describe(at, OutputAt(problem_, at), Combine(epilogue_, inputs));
}

WorstOutput Comparison::Describe(const Position& at, uint32_t got, float exact) const {
  const FloatFormat& format = problem_.out_format;
  const uint32_t expected = Cast(format, exact, epilogue_.rounding);
  WorstOutput output = {at,       Decode(format, got),
                        exact,    got,
                        expected, std::abs(RankOfCode(format, got) - RankOfCode(format, expected))};
  if (std::isnan(output.got) || std::isnan(output.exact)) output.ulps = -1;
  return output;
}

Position Comparison::PositionOf(int64_t index) const {
  return {index / problem_.n / problem_.m, index / problem_.n % problem_.m, index % problem_.n};
}

std::vector<int64_t> PickMarked(std::span<const uint8_t> all, Mark mark, int64_t count, bool with) {
  constexpr int64_t kStretch = 1 << 12;
  const auto wanted = [&](uint8_t marks) { return ((marks & mark) != 0) == with; };
  // How many are wanted up to the end of each stretch.
  std::vector<int64_t> ends(CeilDiv(std::ssize(all), kStretch));
  ParallelRuns(std::ssize(ends), 64, [&](int64_t first, int64_t end, int /*thread*/) {
    for (int64_t i = first; i < end; ++i) {
      uint16_t marked = 0;
      const int64_t size = std::min(kStretch, std::ssize(all) - i * kStretch);
      for (const uint8_t marks : all.subspan(i * kStretch, size))
        marked += (marks & mark) != 0 ? 1 : 0;
      ends[i] = with ? marked : size - marked;
    }
  });
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  std::vector<int64_t> picks = SpreadRanks(ends.empty() ? 0 : ends.back(), count);
  int64_t index = 0;
  int64_t passed = 0;
  for (int64_t& pick : picks) {
    const int64_t stretch = std::ranges::upper_bound(ends, pick) - ends.begin();
    if (stretch * kStretch > index) {
      index = stretch * kStretch;
      passed = ends[stretch - 1];
    }
    for (; passed <= pick; ++index) passed += wanted(all[index]) ? 1 : 0;
    pick = index - 1;
  }
  return picks;
}

std::vector<Position> Comparison::Pick(Mark mark, int64_t count, bool with) const {
  if (mark != kInexact) RequireOnHost();
  std::vector<Position> picks;
  for (const int64_t index :
       resident_ == nullptr ? PickMarked(marks_, mark, count, with)
                            : IndicesAt(*inexact_on_device_,
                                        SpreadRanks(with ? inexact() : drift_.equal, count), with))
    picks.push_back(PositionOf(index));
  return picks;
}

void Comparison::Misses::Add(const Misses& more) {
  count += more.count;
  first.insert(first.end(), more.first.begin(), more.first.end());
  first.resize(std::min(std::ssize(first), kMostListed));
}

Comparison::Misses Comparison::MissesOnHost(const Arithmetic& arithmetic, const Window& window,
                                            std::vector<uint32_t>& codes) {
  codes.resize(window.size());
  engine_.Run(problem_, arithmetic, window, codes);
  const FloatFormat format = problem_.out_format;
  const int64_t count = window.columns.count;
  const int64_t group = LinesInGroup(window);
  std::vector<Misses> by_group(CeilDiv(window.lines(), group));
  ParallelFor(std::ssize(by_group), [&](int64_t g, int /*thread*/) {
    Misses misses;
    for (int64_t line = g * group; line < std::min((g + 1) * group, window.lines()); ++line) {
      const Position start = window.LineStart(line);
      const OutputLine out(problem_, start);
      uint8_t* marks = &MarksAt(start);
      const uint32_t* expected = &codes[line * count];
      for (int64_t i = 0; i < count; ++i) {
        const bool same = out[i] == expected[i] || SameOutput(format, out[i], expected[i]);
        marks[i] = same ? marks[i] | kReproduced : marks[i] & ~kReproduced;
        if (!same && ++misses.count <= Misses::kMostListed)
          misses.first.push_back({start.batch, start.row, start.column + i});
      }
    }
    by_group[g] = std::move(misses);
  });
  Misses all;
  for (const Misses& misses : by_group) all.Add(misses);
  return all;
}

Comparison::Misses Comparison::Emulate(const Arithmetic& arithmetic, int64_t enough) {
  std::vector<Window> windows = windows_;
  // Most wrong guesses already fail in a corner.
  const bool at_once = enough >= problem_.outputs() ||
                       (resident_ != nullptr && resident_->IsQuick(problem_, arithmetic));
  size_t corners = 0;
  for (const int64_t rows : {64, 8}) {
    const Window corner = {{0, 1},
                           {0, std::min(problem_.m, rows)},
                           {0, std::min(problem_.n, std::max<int64_t>(2 * rows, 32))}};
    if (at_once || corner.size() * 32 > problem_.outputs()) continue;
    windows.insert(windows.begin(), corner);
    ++corners;
  }
  const std::string stage = "trying " + fpemu::Describe(arithmetic);
  Misses misses;
  std::vector<uint32_t> codes;
  for (size_t w = 0; w < windows.size() && misses.count < enough; ++w) {
    if (w <= corners) misses = {};  // each window so far lies in this one
    if (progress_) progress_(stage, static_cast<double>(w) / std::ssize(windows));
    misses.Add(resident_ != nullptr ? MissesOnDevice(arithmetic, windows[w])
                                    : MissesOnHost(arithmetic, windows[w], codes));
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
