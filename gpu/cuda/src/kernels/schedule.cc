#include "kernels/schedule.h"

#include <algorithm>
#include <bit>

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
  WarpTile tile = operands == Operands::kNvfp4 && fills(kWideTile) ? kWideTile : kSmallTile;
  if (problem.m > kSmallTile.m && fills(kLargeTile)) tile = kLargeTile;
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

std::vector<Schedule> WgmmaSchedules(Operands operands, bool splits) {
  std::vector<Schedule> all;
  if (operands == Operands::kF16) {
    for (const int m : kWgmmaF16Tiles) all.push_back({kWgmma, {m, kWgmmaTileN}});
    return all;
  }
  for (const Fp4Tile& tile : kWgmmaFp4Tiles) {
    for (int ways = tile.fewest_ways(); ways <= (splits ? tile.most_ways : 1); ++ways)
      all.push_back({kWgmma, {tile.m, tile.n}, ways});
  }
  return all;
}

// The cycles that a block takes for an FP4 tile, fitted to an H100. For each 64 columns, a turn
// takes 4 cycles for each row on the tensor cores, but widening B takes longer below 256 rows. A
// pair of warpgroups is also held up by fetching twice as much of A.
int64_t Fp4Cycles(const Problem& problem, const Schedule& schedule, bool paired) {
  const auto [m, n] = schedule.tile;
  const int ways = schedule.ways;
  const int turn = paired ? 600 + 6 * m : n / 64 * std::max(4 * m + 6, 555);
  const int exchange = ways == 1 ? 0 : paired ? 400 : 1300 + m * n * (ways - 1) / ways * 2 / 9;
  const int epilogue = m * n / (paired ? 1 : ways) / (problem.dual() ? 5 : 16);
  return CeilDiv(problem.k, 128 * ways) * turn + exchange + epilogue;
}

// The one that the busiest multiprocessor finishes first.
Schedule WgmmaSchedule(const Problem& problem, Operands operands, const Card& card, bool splits) {
  return std::ranges::min(WgmmaSchedules(operands, splits), {}, [&](const Schedule& schedule) {
    const auto [m, n] = schedule.tile;
    const bool paired = Fp4Tile{m, n}.paired();
    const int at_once =
        paired || schedule.ways == 1 ? card.multiprocessors : WgmmaClusters(schedule.ways);
    const int64_t each = operands == Operands::kF16 ? m + 40 : Fp4Cycles(problem, schedule, paired);
    return static_cast<double>(CeilDiv(Tiles(problem, m, n), at_once)) * each;
  });
}

}  // namespace

Schedule ChooseSchedule(const Problem& problem, Operands operands, const Card& card,
                        const KernelOptions& options) {
  const bool wgmma = !options.portable && SuitsWgmma(problem, operands, card);
  if (options.uniform) {  // tiles change no bit, but ways and families do
    if (wgmma) return WgmmaSchedule(problem, operands, card, false);
    return {kMma, MmaSchedule(problem, operands, card).tile};
  }
  if (SuitsGemv(problem, operands)) return GemvSchedule(problem, card);
  if (wgmma && (problem.m > 32 || operands == Operands::kF16)) {
    return WgmmaSchedule(problem, operands, card, true);
  }
  return MmaSchedule(problem, operands, card);
}

std::vector<Schedule> AllSchedules(const Problem& problem, Operands operands, const Card& card) {
  std::vector<Schedule> all;
  for (int ways = 1; ways <= kGemvWarps && SuitsGemv(problem, operands); ways *= 2) {
    all.push_back({kGemv, {}, ways});
  }
  std::vector<WarpTile> tiles = {kSmallTile, kLargeTile};
  if (operands == Operands::kNvfp4) tiles.push_back(kWideTile);
  if (operands == Operands::kBf16ByMxfp4)
    tiles.assign(std::begin(kQuantizingTiles), std::end(kQuantizingTiles));
  for (const WarpTile tile : tiles) {
    for (int ways = 1; ways <= tile.MaxWarps(); ways *= 2) all.push_back({kMma, tile, ways});
  }
  if (!SuitsWgmma(problem, operands, card)) return all;
  for (const Schedule& schedule : WgmmaSchedules(operands, true)) all.push_back(schedule);
  return all;
}

std::string NameOf(const Schedule& schedule) {
  const auto [family, tile, ways] = schedule;
  if (family == kGemv) return fmt::format("gemv by {}", ways);
  return fmt::format("{} {}x{} by {}", family == kWgmma ? "wgmma" : "mma", tile.m, tile.n, ways);
}

}  // namespace fpemu::cuda
