// Tests a fault that fitted a sample of outputs (a grid, see grid.h) by emulating it on the whole
// output.
#pragma once

#include <span>
#include <vector>

#include "diagnosis/grid.h"

namespace fpemu::diagnosis {

struct Confirmation {
  std::vector<uint8_t> marks;  // kOutOfBound for each output that the model fails to explain
  int64_t failing = 0;
  // A sample of the failing outputs, around which the next grid can be built.
  std::vector<Position> anchors;
  // Outputs that differ from the model's, but depend on bytes outside the tensors. They do not
  // count as failing.
  int64_t unknown = 0;
  int64_t misses = 0;            // outputs without the model's bits
  double rms_error = 0;          // of the finite outputs, against the model
  int64_t mended = 0;            // outputs that were out of bound, and that the model explains
  int64_t mended_and_known = 0;  // those of them whose inputs all lie within the tensors
  // The mended outputs on which the fault was not chosen. Only these are independent evidence.
  int64_t fresh = 0;
  // The fresh outputs whose inputs all lie within the tensors.
  int64_t fresh_and_known = 0;
  // Evidence for 16-bit partial sums: unused outputs that lie within the bound, and whose
  // bits the model gives but the exact sum does not.
  int64_t fresh_bits = 0;
  // The model explains outputs that are finite, not zero and not all alike.
  bool informative = false;
  // The model's error bound is too narrow to hide a gain of 2%. A wider bound would let outputs
  // pass without explaining them.
  bool tight = false;
};

// Says of an output whether a fault strikes there. Empty for a fault that strikes everywhere.
using Strikes = std::function<bool(const Position&)>;

// `used` are the outputs on which the fault was chosen.
Confirmation Confirm(const Model& model, const Strikes& strikes,
                     const judge::Comparison& comparison, std::span<const Position> used,
                     Engine& engine, const Progress& progress);

}  // namespace fpemu::diagnosis
