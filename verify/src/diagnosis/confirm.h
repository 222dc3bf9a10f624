// Emulating a fault on the whole output.
#pragma once

#include <span>
#include <vector>

#include "diagnosis/grid.h"

namespace fpemu::diagnosis {

struct Confirmation {
  std::vector<uint8_t> marks;  // kOutOfBound for each output that the model fails to explain
  int64_t failing = 0;
  std::vector<Position> anchors;  // some of those
  int64_t unknown = 0;            // others that differ, but depend on bytes outside the tensors
  int64_t misses = 0;             // outputs without the model's bits
  int64_t mended = 0;             // outputs that were out of bound, and that the model explains
  // Those of them that no grid holds.
  int64_t fresh = 0;
  // Those of them whose inputs all lie within the tensors.
  int64_t fresh_and_known = 0;
  // Others that no grid holds, and whose bits a 16-bit partial sum gives but the exact sum does
  // not.
  int64_t fresh_bits = 0;
  // The model explains outputs that are finite, not zero and not all alike.
  bool informative = false;
  // Its bound would not cover a gain of 2% as well. A wider bound excuses outputs, and explains
  // none.
  bool tight = false;
};

Confirmation Confirm(const Model& model, const judge::Comparison& comparison,
                     std::span<const Grid> grids, Engine& engine, const Progress& progress);

}  // namespace fpemu::diagnosis
