#include "instructions/products/fragments.h"

#include <cstring>

namespace fpemu::sim {
namespace {

int RowOfElement(int i, int lane) { return 8 * (i / 2 % 2) + lane / 4; }
int ColumnOfElement(int i, int lane) { return 8 * (i / 4) + lane % 4 * 2 + i % 2; }

}  // namespace

// With h = rows / 8, register i holds the word 4(i / h) + q of row g + 8(i mod h). A's row r has
// its scales in lane 4(r mod 8) + r / 8 + 2 * thread, and B's column n in lane 4n + thread.
void Fragment::Gather(Warp& warp, Tile& tile) const {
  std::fill_n(tile.undefined.begin(), kWarpRows, false);
  const bool is_a = rows == kWarpRows;
  for (size_t i = 0; i < codes.size(); ++i) {
    std::array<uint32_t, kWarpSize> words;
    std::copy_n(warp[codes[i]], kWarpSize, words.begin());
    const size_t first = is_a ? i % 2 * 8 : 0;
    for (size_t g = 0; g < 8; ++g)
      std::memcpy(&tile.codes[first + g][16 * (is_a ? i / 2 : i)], &words[4 * g], 16);
    ForEachLane(warp.TaintOf(codes[i]).lanes,
                [&](int lane) { tile.undefined[first + lane / 4] = true; });
  }
  for (int row = 0; condenses && row < rows; ++row) tile.Condense(row);
  if (scales.empty()) return;
  const uint32_t byte = warp.Steering(scales[1], 0) % 4;
  const uint32_t thread = warp.Steering(scales[2], 0);
  const uint64_t* words = warp[scales[0]];
  const Lanes undefined = warp.TaintOf(scales[0]).lanes;
  for (int row = 0; row < rows; ++row) {
    const uint32_t lane = 4 * (row % 8) + (is_a ? row / 8 + 2 * thread : thread) % 4;
    const uint32_t bytes = static_cast<uint32_t>(words[lane]) >> 8 * byte;
    std::memcpy(tile.scales[row].data(), &bytes, 4);
    if ((undefined >> lane & 1) != 0) tile.undefined[row] = true;
  }
}

void RegisterSums::Read(Warp& warp, uint32_t* sums, int stride) const {
  const uint32_t mask = per_slot == 1 ? ~0U : 0xFFFF;
  for (int i = 0; i < per_slot * std::ssize(slots); ++i) {
    const uint64_t* words = warp[slots[i / per_slot]];
    const int shift = i % per_slot * 16;
    for (int lane = 0; lane < kWarpSize; ++lane)
      sums[RowOfElement(i, lane) * stride + ColumnOfElement(i, lane)] = words[lane] >> shift & mask;
  }
}

void RegisterSums::Write(Warp& warp, const uint32_t* sums, int stride) const {
  for (int slot = 0; slot < std::ssize(slots); ++slot) {
    const int i = slot * per_slot;
    uint64_t* words = warp[slots[slot]];
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const uint32_t* own = &sums[RowOfElement(i, lane) * stride + ColumnOfElement(i, lane)];
      words[lane] = per_slot == 1 ? own[0] : own[1] << 16 | own[0];
    }
  }
}

void RegisterSums::Define(Warp& warp, const bool* of_a, const bool* of_b,
                          std::span<const Slot> ins) const {
  for (int slot = 0; slot < std::ssize(slots); ++slot) {
    const int i = slot * per_slot;
    Taint taint = {0, warp.instruction()};
    for (int lane = 0; of_a != nullptr && lane < kWarpSize; ++lane) {
      if (of_a[RowOfElement(i, lane)] || of_b[ColumnOfElement(i, lane)]) taint.lanes |= 1U << lane;
    }
    warp.Define(slots[slot], kAllLanes, ins.empty() ? taint : warp.TaintOf(ins[slot]) | taint);
  }
}

}  // namespace fpemu::sim
