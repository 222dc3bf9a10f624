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

std::span<const int> WgmmaTiles(Operands operands) {
  return operands == Operands::kF16 ? std::span<const int>(kWgmmaF16Tiles) : kWgmmaFp4Tiles;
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

// The tile with the least work for the busiest multiprocessor.
Schedule WgmmaSchedule(const Problem& problem, Operands operands, const Card& card) {
  constexpr int kRowsThatBCosts = 40;
  const auto cost = [&](int m) {
    return CeilDiv(Tiles(problem, m, kWgmmaTileN), card.multiprocessors) * (m + kRowsThatBCosts);
  };
  return {kWgmma, {std::ranges::min(WgmmaTiles(operands), {}, cost), kWgmmaTileN}};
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
  for (const int m : WgmmaTiles(operands)) all.push_back({kWgmma, {m, kWgmmaTileN}});
  return all;
}

std::string NameOf(const Schedule& schedule) {
  const auto [family, tile, ways] = schedule;
  if (family == kGemv) return fmt::format("gemv by {}", ways);
  if (family == kWgmma) return fmt::format("wgmma {}x{}", tile.m, tile.n);
  return fmt::format("mma {}x{} by {}", tile.m, tile.n, ways);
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
