// Where a warp's registers hold the parts of a product. Lane t has the group g = t / 4 and the
// place q = t mod 4.
#pragma once

#include "instructions/products/tiles.h"

namespace fpemu::sim {

inline constexpr int kWarpRows = 16;

// The registers of A or of B.
struct Fragment {
  void Gather(Warp& warp, Tile& tile) const;

  int rows = kWarpRows;
  std::vector<Slot> codes;
  // None, or a word of scales and the selectors {byte, thread} of those that count.
  std::vector<Slot> scales;
  bool condenses = false;  // FP4 elements that take a byte each
};

// 16 rows of sums. Element i of a thread lies in row g + 8(i / 2 mod 2) and column 8(i / 4) + 2q +
// i mod 2. A register holds one element, or two f16.
struct RegisterSums {
  // The rows of `sums` are `stride` apart.
  void Read(Warp& warp, uint32_t* sums, int stride) const;
  void Write(Warp& warp, const uint32_t* sums, int stride) const;
  // A sum is undefined if its row of A or of B is, or what it started from in `ins`. `of_a` and
  // `of_b` flag the undefined rows, and are null if there are none.
  void Define(Warp& warp, const bool* of_a, const bool* of_b, std::span<const Slot> ins) const;

  std::vector<Slot> slots;
  int per_slot = 1;
};

}  // namespace fpemu::sim
