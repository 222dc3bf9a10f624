#include "schedule.h"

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

Schedule GemvSchedule(const Problem& problem, const Card& card) {
  return {kGemv,
          {},
          Ways(CeilDiv(problem.outputs(), kGemvRows), 14 * card.multiprocessors,
               CeilDiv(problem.k, 256), kGemvWarps)};
}

Schedule MmaSchedule(const Problem& problem, Operands operands, const Card& card) {
  const auto fills = [&](WarpTile tile) {
    return Tiles(problem, tile.m, tile.n) >= card.multiprocessors;
  };
  WarpTile tile = problem.m > kSmallTile.m && fills(kLargeTile) ? kLargeTile : kSmallTile;
  if (operands == Operands::kBf16ByMxfp4) {
    tile = {problem.m <= 8 ? 8 : 16, 16};
    for (const WarpTile wider : kQuantizingTiles) {
      if (wider.m == tile.m && fills(wider)) tile = wider;
    }
  }
  return {kMma, tile,
          Ways(Tiles(problem, tile.m, tile.n), 16 * card.multiprocessors,
               CeilDiv(problem.k, 4 * LaneWidth(operands)), tile.MaxWarps())};
}

std::vector<Schedule> WgmmaSchedules(Operands operands) {
  std::vector<Schedule> all;
  const bool f16 = operands == Operands::kF16;
  for (const int m : f16 ? std::span<const int>(kWgmmaF16Tiles) : kWgmmaFp4Tiles) {
    for (int ways = 1; ways <= (f16 ? 1 : 2); ++ways) {
      all.push_back({kWgmma, {m, kWgmmaTileN / ways}, ways});
    }
  }
  return all;
}

// The one with the least work for the busiest multiprocessor.
Schedule WgmmaSchedule(const Problem& problem, Operands operands, const Card& card) {
  constexpr int kRowsThatBCosts = 40;
  return std::ranges::min(WgmmaSchedules(operands), {}, [&](const Schedule& schedule) {
    const auto [m, n] = schedule.tile;
    return CeilDiv(Tiles(problem, m, n), card.multiprocessors) * (m + kRowsThatBCosts) * n;
  });
}

}  // namespace

Schedule ChooseSchedule(const Problem& problem, Operands operands, const Card& card,
                        bool portable) {
  if (SuitsGemv(problem, operands)) return GemvSchedule(problem, card);
  if (!portable && SuitsWgmma(problem, operands, card) &&
      (problem.m > 32 || operands == Operands::kF16)) {
    return WgmmaSchedule(problem, operands, card);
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

std::string_view MmaUnit(int capability) {
  if (capability == 75) return "turing";
  if (capability == 89) return "ada";
  if (capability / 10 == 8) return "ampere";
  if (capability / 10 == 9) return "hopper_mma";
  if (capability / 10 == 10) return "blackwell_mma";
  return capability / 10 == 12 ? "sm120" : "";
}

}  // namespace fpemu::cuda
