// A launch, and what all its clusters share.
#pragma once

#include "fpemu/sim/simulator.h"
#include "program.h"

namespace fpemu::sim {

class Grid {
 public:
  Grid(const Program& program, const Launch& launch, std::vector<uint8_t> constants, Dim3 cluster);

  // The buffer that an address lies in or near, and the address at which that buffer starts.
  std::pair<const Buffer*, uint64_t> BufferAt(uint64_t address) const;
  // The index of a cluster's first block.
  Dim3 CornerOf(int64_t number) const;

  const Program& program;
  const Launch& launch;
  const std::vector<uint8_t> constants;
  const Dim3 cluster;

 private:
  std::vector<const Buffer*> by_address_;
};

constexpr Dim3 Unflatten(int64_t index, const Dim3& size) {
  return {index % size[0], index / size[0] % size[1], index / size[0] / size[1]};
}

// Where a launch's buffer of that number starts.
uint64_t AddressOfBuffer(size_t index, const uint8_t* data);

Outcome RunGrid(const Grid& grid, const Progress& progress);

}  // namespace fpemu::sim
