#include "kernels/schedule.h"

#include <algorithm>
#include <bit>
#include <span>

#include "fpemu/formats/error.h"

namespace fpemu::cuda {
namespace {

using enum Schedule::Family;

int64_t Tiles(const Problem& problem, int m, int n) {
  return problem.batch * CeilDiv(problem.m, m) *
         CeilDiv(problem.n * std::ssize(problem.branches), n);
}

bool SuitsGemv(const Problem& problem, Operands operands) {
  return operands == Operands::kNvfp4 && !problem.dual() && std::min(problem.m, problem.n) == 1 &&
         problem.k <= kGemvMaxK;
}

bool SuitsWgmma(const Problem& problem, Operands operands, const Card& card) {
  return card.capability == 90 && !(operands == Operands::kF16 && problem.dual());
}

// The power of two that brings `tasks` warps up to `wanted`, without leaving a warp idle.
int Ways(int64_t tasks, int64_t wanted, int64_t turns, int most) {
  const int64_t ways = std::min({CeilDiv(wanted, tasks), turns, int64_t{most}});
  return static_cast<int>(std::bit_floor(static_cast<uint64_t>(ways)));
}

// A warp needs a long stretch of K to be worth its setting up.
Schedule GemvSchedule(const Problem& problem, const Card& card) {
  return {kGemv,
          {},
          Ways(CeilDiv(problem.outputs(), kGemvRows), 32 * card.multiprocessors,
               CeilDiv(problem.k, 2048), kGemvWarps)};
}

// The largest tile that still occupies most multiprocessors.
Schedule MmaSchedule(const Problem& problem, Operands operands, const Card& card) {
  const auto fills = [&](WarpTile tile) {
    return 3 * Tiles(problem, tile.m, tile.n) >= 2 * card.multiprocessors;
  };
  WarpTile tile = problem.m > kSmallTile.m && fills(kLargeTile) ? kLargeTile : kSmallTile;
  if (operands == Operands::kBf16ByMxfp4) {
    tile = kQuantizingTiles[0];
    for (const WarpTile larger : kQuantizingTiles) {
      if (problem.m > 8 && fills(larger)) tile = larger;
    }
  }
  // A warp with no turn along K still takes its share of the epilogue.
  const int64_t useful = std::max<int64_t>(CeilDiv(problem.k, 4 * LaneWidth(operands)), 4);
  return {kMma, tile,
          Ways(Tiles(problem, tile.m, tile.n), 16 * card.multiprocessors, useful, tile.MaxWarps())};
}

std::vector<Schedule> WgmmaSchedules(Operands operands, int most_ways = 2) {
  std::vector<Schedule> all;
  const bool f16 = operands == Operands::kF16;
  for (const int m : f16 ? std::span<const int>(kWgmmaF16Tiles) : kWgmmaFp4Tiles) {
    for (int ways = 1; ways <= (f16 || m > kWgmmaLargestSplit ? 1 : most_ways); ++ways) {
      all.push_back({kWgmma, {m, kWgmmaTileN / ways}, ways});
    }
  }
  return all;
}

// The one that the busiest multiprocessor finishes first. The costs of a turn are fitted to an
// H100: below a certain tile, fetching or widening B takes longer than multiplying.
Schedule WgmmaSchedule(const Problem& problem, Operands operands, const Card& card, int most_ways) {
  return std::ranges::min(WgmmaSchedules(operands, most_ways), {}, [&](const Schedule& schedule) {
    const auto [m, n] = schedule.tile;
    const int turn = operands == Operands::kF16 ? m + 40 : std::max(m + 384, 3 * m);
    return CeilDiv(Tiles(problem, m, n), card.multiprocessors) * turn *
           (schedule.ways == 1 ? 100 : 58);
  });
}

}  // namespace

Schedule ChooseSchedule(const Problem& problem, Operands operands, const Card& card,
                        const KernelOptions& options) {
  const bool wgmma = !options.portable && SuitsWgmma(problem, operands, card);
  if (options.uniform) {  // tiles change no bit, but ways and families do
    if (wgmma) return WgmmaSchedule(problem, operands, card, 1);
    return {kMma, MmaSchedule(problem, operands, card).tile};
  }
  if (SuitsGemv(problem, operands)) return GemvSchedule(problem, card);
  if (wgmma && (problem.m > 32 || operands == Operands::kF16)) {
    return WgmmaSchedule(problem, operands, card, 2);
  }
  return MmaSchedule(problem, operands, card);
}

std::vector<Schedule> AllSchedules(const Problem& problem, Operands operands, const Card& card) {
  std::vector<Schedule> all;
  for (int ways = 1; ways <= kGemvWarps && SuitsGemv(problem, operands); ways *= 2) {
    all.push_back({kGemv, {}, ways});
  }
  constexpr WarpTile kAlike[] = {kSmallTile, kLargeTile};
  for (const WarpTile tile :
       operands == Operands::kBf16ByMxfp4 ? std::span<const WarpTile>(kQuantizingTiles) : kAlike) {
    for (int ways = 1; ways <= tile.MaxWarps(); ways *= 2) all.push_back({kMma, tile, ways});
  }
  if (!SuitsWgmma(problem, operands, card)) return all;
  for (const Schedule& schedule : WgmmaSchedules(operands)) all.push_back(schedule);
  return all;
}

std::string NameOf(const Schedule& schedule) {
  const auto [family, tile, ways] = schedule;
  if (family == kGemv) return fmt::format("gemv by {}", ways);
  return fmt::format("{} {}x{} by {}", family == kWgmma ? "wgmma" : "mma", tile.m, tile.n, ways);
}

}  // namespace fpemu::cuda
