// The ways to split K and to store the parts in 16 bits, tried on a specimen's exact running sums.
#pragma once

#include <vector>

#include "judge/rounding/specimen.h"

namespace fpemu::judge {

struct NarrowPath {
  Path path;
  bool scales_slices = false;
  bool usual = false;

  Settings Steps() const;
};

// All that the case leaves open, the usual ones first.
std::vector<NarrowPath> NarrowPaths(const Problem& problem, const Settings& settings);

class RunningSums {
 public:
  // Slices are told apart to this many elements.
  static constexpr int64_t kResolution = 8;

  explicit RunningSums(const Specimen& specimen);

  // The inputs of a cell's epilogue, if the path's slices are summed exactly and joined in order.
  EpilogueInputs Follow(const NarrowPath& narrow, size_t cell);

  // The sums of a cell's first 0, 8, 16, ... products.
  const std::vector<double>& Of(size_t branch, size_t cell);

 private:
  const Specimen& specimen_;
  // By branch and cell. Filled on first use.
  std::vector<std::vector<std::vector<double>>> sums_;
};

}  // namespace fpemu::judge
