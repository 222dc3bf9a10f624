#include "diagnosis/confirm.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "diagnosis/region.h"
#include "fpemu/emu/host_steps.h"
#include "fpemu/formats/parallel.h"
#include "judge/hearing.h"

namespace fpemu::diagnosis {
namespace {

// What the model does for one output.
enum Gain : uint8_t { kNothing, kMendedUnknown, kMended, kRightBits };

// Of some outputs.
struct Counts {
  std::array<int64_t, kRightBits + 1> gains = {};
  int64_t misses = 0;
  int64_t unknown = 0;
  int64_t failing = 0;
  // The range of the normal values among the outputs that the model allows.
  double least = HUGE_VAL;
  double most = -HUGE_VAL;

  bool varies() const { return least < most; }
  void Add(const Counts& other) {
    for (size_t i = 0; i < gains.size(); ++i) gains[i] += other.gains[i];
    misses += other.misses;
    unknown += other.unknown;
    failing += other.failing;
    least = std::min(least, other.least);
    most = std::max(most, other.most);
  }
};

void ForEachLine(const Window& window, const std::function<void(int64_t line)>& visit) {
  ParallelRuns(window.lines(), 1 + (1 << 13) / window.columns.count,
               [&](int64_t first, int64_t end, int /*thread*/) {
                 for (int64_t line = first; line < end; ++line) visit(line);
               });
}

// Judges the kernel's outputs in a region against the model, in the same way as any output. Outputs
// that are unwritten or not struck, or that depend on bytes outside the tensors, are ignored.
judge::Comparison JudgeRegion(const Model& model, const Strikes& strikes, const Region& region,
                              bool narrow, Engine& engine, Confirmation& outcome) {
  Arithmetic arithmetic = model.arithmetic;
  judge::Comparison local(judge::LeavesShareOpen(arithmetic.preparation)
                              ? region.problem
                              : Prepared(region.problem, std::exchange(arithmetic.preparation, {})),
                          arithmetic, engine, {});
  judge::RoundingOptions options = {.slack = model.slack};
  if (narrow) {
    Arithmetic& on_path = options.nearest.emplace(local.exact());
    on_path.path = {arithmetic.path.k_slice, arithmetic.path.k_ways, 0, arithmetic.path.partial,
                    arithmetic.path.total};
    on_path.scales_slices = arithmetic.scales_slices;
    local.Emulate(on_path, INT64_MAX);
  }
  const Window& window = region.window;
  ForEachLine(window, [&](int64_t line) {
    const Position start = window.LineStart(line);
    uint8_t* marks = &local.MarksAt({line / window.rows.count, line % window.rows.count, 0});
    for (int64_t c = 0; c < window.columns.count; ++c) {
      const Position at = {start.batch, start.row, start.column + c};
      if ((model.unwritten && model.unwritten(at)) || (strikes && !strikes(at)) ||
          !region.Knows(line, c))
        marks[c] |= judge::kIgnored;
    }
  });
  outcome.tight |= local.inexact() == 0 ||
                   judge::JudgeRounding(local, model.settings, arithmetic, options).outcome ==
                       judge::Judgement::Outcome::kHonest;
  return local;
}

}  // namespace

Confirmation Confirm(const Model& model, const Strikes& strikes,
                     const judge::Comparison& comparison, std::span<const Position> used,
                     Engine& engine, const Progress& progress) {
  constexpr size_t kAnchors = 64;
  const Problem& whole = comparison.problem();
  const bool narrow = model.arithmetic.path.partial != kF32 || model.arithmetic.path.total != kF32;
  Confirmation outcome = {std::vector<uint8_t>(whole.outputs())};
  std::vector<Gain> explained(whole.outputs());
  const auto index = [&](const Position& at) {
    return (at.batch * whole.m + at.row) * whole.n + at.column;
  };
  Counts all;
  double squares = 0;
  const std::vector<Window> windows = RegionWindows(model);
  for (size_t w = 0; w < windows.size(); ++w) {
    if (progress) progress("emulating a fault", static_cast<double>(w) / std::ssize(windows));
    const Window& window = windows[w];
    const Region region = MakeRegion(model, window);
    const judge::Comparison local = JudgeRegion(model, strikes, region, narrow, engine, outcome);
    squares += std::pow(local.drift().rms_error, 2) * window.size();
    std::vector<Counts> by_line(window.lines());
    ForEachLine(window, [&](int64_t line) {
      Counts own;
      Position at = window.LineStart(line);
      for (int64_t c = 0, i = index(at); c < window.columns.count; ++c, ++i, ++at.column) {
        if (strikes && !strikes(at)) continue;
        const bool unwritten = model.unwritten && model.unwritten(at);
        const bool known = region.Knows(line, c);
        const uint8_t marks = local.marks()[line * window.columns.count + c];
        if (!unwritten && known &&
            (narrow ? (marks & judge::kReproduced) == 0 : (marks & judge::kInexact) != 0))
          ++own.misses;
        if (unwritten || (marks & judge::kOutOfBound) == 0) {
          if ((comparison.marks()[i] & judge::kOutOfBound) != 0) {
            explained[i] = known ? kMended : kMendedUnknown;
          } else if (narrow && (comparison.marks()[i] & judge::kInexact) != 0 &&
                     (marks & judge::kReproduced) != 0) {
            explained[i] = kRightBits;
          }
          ++own.gains[explained[i]];
          if (own.varies() || unwritten) continue;
          const double value = Decode(whole.out_format, judge::OutputAt(whole, at));
          if (std::isnormal(value)) own.Add({.least = value, .most = value});
        } else if (!known) {
          ++own.unknown;
        } else {
          ++own.failing;
          outcome.marks[i] = judge::kOutOfBound;
        }
      }
      by_line[line] = own;
    });
    for (const Counts& own : by_line) all.Add(own);
  }
  outcome.misses = all.misses;
  outcome.unknown = all.unknown;
  outcome.failing = all.failing;
  outcome.rms_error = std::sqrt(squares / whole.outputs());
  outcome.informative =
      all.varies() && comparison.DistinctInexact(2) == 2;  // not by the bias alone
  outcome.mended_and_known = all.gains[kMended];
  outcome.mended = outcome.mended_and_known + all.gains[kMendedUnknown];
  for (const Position& at : used) --all.gains[std::exchange(explained[index(at)], kNothing)];
  outcome.fresh_and_known = all.gains[kMended];
  outcome.fresh = outcome.fresh_and_known + all.gains[kMendedUnknown];
  outcome.fresh_bits = all.gains[kRightBits];
  for (const int64_t i : judge::PickMarked(outcome.marks, judge::kOutOfBound, kAnchors))
    outcome.anchors.push_back(comparison.PositionOf(i));
  return outcome;
}

}  // namespace fpemu::diagnosis
