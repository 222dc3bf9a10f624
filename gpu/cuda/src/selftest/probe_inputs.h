// Adversarial inputs for single instructions, and what the model makes of them.
#pragma once

#include <array>
#include <cstdint>

#include "fpemu/emu/datapath.h"
#include "launch.h"

namespace fpemu::cuda {

// A tile's operands as the unit reads them. `depth` elements of each row count.
class ProbeFactors {
 public:
  ProbeFactors(const ProbeTile& tile, const Datapath& datapath, int depth);

  // The model's result of the instruction for one output.
  uint32_t Result(const Datapath& datapath, int row, int column, uint32_t c) const;

 private:
  using Side = std::array<std::array<Unpacked, 64>, ProbeTile::kSide>;

  Side a_;
  Side b_;
  int depth_;
};

uint32_t ProbeCode(const uint32_t (&row)[8], const BlockFormat& format, int k);

// Each seed has its own mix of cancellation, sparse and narrow significands, zeros, subnormals,
// specials, and exponents near the ends of the accumulator's range.
void FillProbe(ProbeTile& tile, const Datapath& datapath, int depth, uint64_t seed);

}  // namespace fpemu::cuda
