// Consecutive tcgen05.mma of one warp on one accumulator, which are computed together.
#pragma once

#include "instructions/products/tiles.h"

namespace fpemu::sim {

// With 64 rows, one block uses half of each warp's lanes, and a pair folds N onto all the lanes. A
// line is the part of a row that lies in one lane.
struct TensorAccumulator {
  int64_t LaneOfRow(int row) const {
    return mma->form().m == 64 && blocks == 1 ? row / 16 * 32 + row % 16 : row;
  }
  int folds() const { return mma->form().m == 64 ? blocks : 1; }
  int lines() const { return mma->form().m * folds(); }
  int width() const { return mma->form().n / folds(); }
  int64_t LaneOfLine(int line) const {
    return lane + LaneOfRow(line / folds()) + line % folds() * 64;
  }
  bool operator==(const TensorAccumulator&) const = default;

  const Mma* mma = nullptr;
  int blocks = 1;
  int64_t lane = 0;
  int64_t column = 0;
};

// `memory` is that of the issuing thread's queue, at `moment`.
void AddToTensorMemory(Warp& warp, const Memory& memory, Moment moment, Block& block,
                       const TensorAccumulator& accumulator, const std::array<Tile, 2>& tiles,
                       bool adds);

}  // namespace fpemu::sim
