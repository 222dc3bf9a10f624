// Right values in wrong places: each bad output votes for the moves that would bring it its value.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "diagnosis/findings.h"
#include "text.h"

namespace fpemu::diagnosis {
namespace {

enum class Way : uint8_t { kTranspose, kShift, kFlip, kTileTranspose };
using Move = std::tuple<Way, int64_t, int64_t, int64_t>;

std::string Words(const Move& move, const Problem& problem) {
  const auto [kind, x, y, z] = move;
  const auto plus = [](const char* name, int64_t by) {
    return by == 0 ? std::string(name)
                   : fmt::format("{} {} {}", name, by < 0 ? '-' : '+', std::abs(by));
  };
  const auto flipped = [](const char* name, int64_t by) {
    return by == 0 ? std::string(name) : fmt::format("{} xor {}", name, by);
  };
  if (kind == Way::kShift)
    return fmt::format("[r, c] holds the value of [{}, {}]{}", plus("r", y), plus("c", z),
                       x == 0 ? "" : " in batch " + plus("l", x));
  if (kind == Way::kFlip)
    return fmt::format("[r, c] holds the value of [{}, {}]", flipped("r", y), flipped("c", z));
  if (kind == Way::kTileTranspose)
    return fmt::format("the tiles of {0} x {0} have their row and column indices exchanged", x);
  return x == 0 ? fmt::format("the output is written column by column, as {} x {}", problem.n,
                              problem.m)
                : fmt::format("each tile of {0} x {0} is transposed", x);
}

void Vote(const Problem& problem, const Position& at, const Position& from,
          std::vector<Move>& moves) {
  moves.emplace_back(Way::kShift, from.batch - at.batch, from.row - at.row,
                     from.column - at.column);
  if (from.batch != at.batch) return;
  moves.emplace_back(Way::kFlip, 0, from.row ^ at.row, from.column ^ at.column);
  if (at.row * problem.n + at.column == from.column * problem.m + from.row)
    moves.emplace_back(Way::kTranspose, 0, 0, 0);
  for (int64_t tile = 2; tile <= 256; tile *= 2) {
    const int64_t low = tile - 1;
    if (from.row == ((at.row & ~low) | (at.column & low)) &&
        from.column == ((at.column & ~low) | (at.row & low)))
      moves.emplace_back(Way::kTranspose, tile, 0, 0);
    if (from.row == ((at.column & ~low) | (at.row & low)) &&
        from.column == ((at.row & ~low) | (at.column & low)))
      moves.emplace_back(Way::kTileTranspose, tile, 0, 0);
  }
}

}  // namespace

std::optional<Finding> FindMisplacement(const Scene& scene) {
  constexpr size_t kMostMatches = 4096;
  judge::Comparison& comparison = scene.comparison;
  const Problem& problem = comparison.problem();
  struct Probe {
    double value;
    Position at;
    std::vector<Position> matches;
  };
  std::vector<Probe> probes;
  for (const Position& at : comparison.Pick(judge::kOutOfBound, 48)) {
    const double value = Decode(problem.out_format, judge::OutputAt(problem, at));
    if (std::isnormal(value)) probes.push_back({value, at});
  }
  if (probes.size() < 8) return std::nullopt;
  std::ranges::sort(probes, {}, &Probe::value);
  const double relative = std::max(PowerOfTwo(-problem.out_format.mantissa_bits - 1), 1e-5) * 1.01;
  // Over the bad outputs: the error, and how far the first two moments have moved.
  double squared_errors = 0;
  double moved = 0;
  double squared_changes = 0;
  double squares_moved = 0;
  comparison.ForEachWindow("looking for misplaced values", [&](const Window& window,
                                                               const judge::WindowSums& sums) {
    for (int64_t line = 0; line < window.lines(); ++line) {
      for (Position at = window.LineStart(line); at.column < window.columns.end(); ++at.column) {
        const double right = Combine(comparison.epilogue(), comparison.InputsAt(window, sums, at));
        const double room = relative * std::abs(right);
        for (auto probe = std::ranges::lower_bound(probes, right - room, {}, &Probe::value);
             probe != probes.end() && probe->value <= right + room; ++probe) {
          if (probe->matches.size() < kMostMatches && at != probe->at) probe->matches.push_back(at);
        }
        if ((comparison.MarksAt(at) & judge::kOutOfBound) == 0) continue;
        const double got = Decode(problem.out_format, judge::OutputAt(problem, at));
        moved += got - right;
        squared_errors += (got - right) * (got - right);
        squares_moved += got * got - right * right;
        squared_changes += std::pow(got * got - right * right, 2);
      }
    }
  });
  std::vector<Move> moves;
  double by_chance = 0;
  for (const Probe& probe : probes) {
    for (const Position& from : probe.matches) Vote(problem, probe.at, from, moves);
    by_chance += static_cast<double>(probe.matches.size()) / problem.outputs();
  }
  std::ranges::sort(moves);
  std::vector<std::pair<int64_t, Move>> tally;
  for (auto run = moves.begin(); run != moves.end();) {
    const auto end = std::upper_bound(run, moves.end(), *run);
    if (end - run >= std::max(6 + 5 * by_chance, 0.25 * std::ssize(probes)))
      tally.emplace_back(run - end, *run);
    run = end;
  }
  if (!tally.empty()) {
    const auto [votes, move] = std::ranges::min(tally);
    const double share = static_cast<double>(-votes) / std::ssize(probes);
    return Finding{
        "misplaced",
        fmt::format("Right values sit in wrong places: for {} of a sample of the bad outputs, {}.",
                    Percent(share), Words(move, problem)),
        share == 1 ? std::optional(0.0) : std::nullopt};
  }
  // Any permutation keeps the sum and the sum of squares, where other errors add up like noise.
  if (std::abs(moved) < 0.02 * std::sqrt(squared_errors) &&
      std::abs(squares_moved) < 0.02 * std::sqrt(squared_changes) &&
      std::ranges::none_of(probes, [](const Probe& probe) { return probe.matches.empty(); })) {
    return Finding{"misplaced",
                   "Right values sit in wrong places: the bad outputs are a permutation of the "
                   "right ones, by no simple rule."};
  }
  return std::nullopt;
}

}  // namespace fpemu::diagnosis
