// A drift study works on a sample of outputs, taken in patches. Each patch becomes a small product
// of its own, which the fast engine can run.
#pragma once

#include <vector>

#include "fpemu/emu/engine.h"

namespace fpemu::drift {

// The outputs where some rows and columns of one batch cross, in row-major order.
struct Patch {
  int64_t batch = 0;
  std::vector<int64_t> rows;
  std::vector<int64_t> columns;

  int64_t size() const { return std::ssize(rows) * std::ssize(columns); }
  Position At(int64_t i) const {
    return {batch, rows[i / columns.size()], columns[i % columns.size()]};
  }
};

// Patches from all over the output that take about `products` multiplications in all, and a few
// megabytes each. They cover the output if that is enough. The choice depends only on the sizes.
std::vector<Patch> SamplePatches(const Problem& problem, int64_t products);

// The patch as a problem of its own.
Problem ExtractPatch(const Problem& problem, const Patch& patch);

// The bare sums of one branch of an extracted patch, over the first `depth` elements of K.
std::vector<float> PatchSums(const Problem& extracted, size_t branch, int64_t depth,
                             const Arithmetic& arithmetic, Engine& engine);

// The values of an operand of an extracted patch, in row-major order.
std::vector<double> OperandValues(const Operand& operand, int64_t rows, int64_t k);

}  // namespace fpemu::drift
