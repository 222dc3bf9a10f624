#include "diagnosis/confirm.h"

#include <algorithm>
#include <cmath>

#include "diagnosis/region.h"

namespace fpemu {
namespace {

// What the model does for one output.
enum Gain : uint8_t { kNothing, kMendedUnknown, kMended, kRightBits };

}  // namespace

Confirmation Confirm(const Model& model, const Comparison& comparison, Mark suspect,
                     std::span<const Grid> grids, Engine& engine, const Progress& progress) {
  constexpr size_t kAnchors = 64;
  const Problem& whole = comparison.problem();
  const Bound bound =
      Bound(model.problem, model.settings, model.arithmetic).With(model.epilogue(), model.slack);
  const bool narrow = model.arithmetic.path.partial != kF32 || model.arithmetic.path.total != kF32;
  Confirmation outcome = {std::vector<uint8_t>(whole.outputs())};
  std::vector<Gain> explained(whole.outputs());
  const auto index = [&](const Position& at) {
    return (at.batch * whole.m + at.row) * whole.n + at.column;
  };
  double seen = 0;
  const std::vector<Window> windows = RegionWindows(model);
  for (size_t w = 0; w < windows.size(); ++w) {
    if (progress) progress("emulating a fault", static_cast<double>(w) / std::ssize(windows));
    const Window& window = windows[w];
    const Region region = MakeRegion(model, window);
    Comparison local(region.problem, model.arithmetic, engine, {});
    Arithmetic on_path = local.exact();
    on_path.path = model.arithmetic.path;
    if (narrow) local.Emulate(on_path, INT64_MAX);
    if (local.inexact() > 0) ApplyBound(local, bound, kReproduced);
    for (int64_t line = 0; line < window.lines(); ++line) {
      Position at = window.LineStart(line);
      const char* known_columns =
          &region.known_columns[(at.batch - window.batches.first) * window.columns.count];
      for (int64_t c = 0, i = index(at); c < window.columns.count; ++c, ++i, ++at.column) {
        const bool unwritten = model.unwritten && model.unwritten(at);
        const bool known = region.known_rows[line] != 0 && known_columns[c] != 0;
        const uint8_t marks = local.marks()[line * window.columns.count + c];
        if (!unwritten && known && (narrow ? (marks & kReproduced) == 0 : (marks & kInexact) != 0))
          ++outcome.misses;
        if (unwritten || (marks & kOutOfBound) == 0) {
          if ((comparison.marks()[i] & suspect) != 0) {
            explained[i] = known ? kMended : kMendedUnknown;
          } else if (narrow && (comparison.marks()[i] & kInexact) != 0 &&
                     (marks & kReproduced) != 0) {
            explained[i] = kRightBits;
          }
          if (outcome.informative || unwritten) continue;
          const double value = Decode(whole.out_format, OutputAt(whole, at));
          if (!std::isnormal(value)) continue;
          outcome.informative = seen != 0 && value != seen;
          seen = value;
        } else if (!known) {
          ++outcome.unknown;
        } else {
          ++outcome.failing;
          outcome.marks[i] = kOutOfBound;
        }
      }
    }
  }
  outcome.mended =
      std::ranges::count(explained, kMended) + std::ranges::count(explained, kMendedUnknown);
  for (const Grid& grid : grids) {
    for (int64_t cell = 0; cell < grid.size(); ++cell) explained[index(grid.At(cell))] = kNothing;
  }
  outcome.fresh_and_known = std::ranges::count(explained, kMended);
  outcome.fresh = outcome.fresh_and_known + std::ranges::count(explained, kMendedUnknown);
  outcome.fresh_bits = std::ranges::count(explained, kRightBits);
  for (const int64_t i : PickMarked(outcome.marks, kOutOfBound, kAnchors))
    outcome.anchors.push_back(comparison.PositionOf(i));
  return outcome;
}

}  // namespace fpemu
