// A few rows by a few columns of a kernel's output, with all that went into them. Honest
// arithmetics are run on the specimen, and the kernel's errors are held against theirs.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "fpemu/emu/selection.h"
#include "judge/rounding/bound.h"

namespace fpemu::judge {

// About `outputs` outputs, if their rows are few enough to copy. Most rows and columns pass through
// `anchors`, and lines that repeat another come last.
Selection SelectAround(const Problem& problem, std::span<const Position> anchors, int64_t outputs);

// One output. Its errors are counted in `scale`, so that large and small outputs weigh alike.
struct Cell {
  int64_t index = 0;      // among the outputs of the specimen's problem
  EpilogueInputs inputs;  // with the exact sums
  uint32_t code = 0;      // what the kernel wrote
  bool suspect = false;

  PerBranch totals = {};  // see TypicalTotal
  double value = 0;       // the right output, before its cast
  double slack = 0;       // how far the epilogue alone may move the output
  double scale = 0;       // how far the output moves if the sums move by their typical totals
  PerBranch slopes = {};  // how far it moves, in scales, if one sum moves by 1

  PerBranch sums() const { return {inputs.sum, inputs.sum2}; }
  // How far the output moves, in scales, for each unit of gain on the sums.
  double per_gain() const { return slopes[0] * inputs.sum + slopes[1] * inputs.sum2; }
};

class Specimen {
 public:
  // Gives the marks of an output: kOutOfBound for a suspect, and kIgnored to leave it out.
  using Marks = std::function<uint8_t(const Position&)>;

  Specimen(const Problem& whole, const Selection& selection, const Bound& bound,
           const Marks& marks);

  const Problem& problem() const { return problem_; }
  const Bound& bound() const { return bound_; }
  // The outputs that are finite and have products. Outputs with the same sums make the same
  // rounding errors, as in rows of padding tokens, so one cell stands for them all unless that
  // leaves too few.
  const std::vector<Cell>& cells() const { return cells_; }
  int64_t size() const { return std::ssize(cells_); }
  // Whether there are too few different sums to show a pattern. Constant inputs give a single one.
  bool has_few_sums() const { return has_few_sums_; }
  // Whether outputs that should be equal differ all over, as they do if each has its own order of
  // additions. A fault would keep to a row or a column.
  bool equal_sums_scatter() const { return equal_sums_scatter_; }

  // Over the cells, the largest typical total as a multiple of SpreadRoots.
  double LargestTotalPerRoot() const;

  Position PositionOf(const Cell& cell) const;
  // The indices of the cells in each row, or in each column.
  std::vector<std::vector<size_t>> Lines(const int64_t Position::*axis) const;
  const ScaledRow& RowOfA(const Cell& cell) const;
  const ScaledRow& RowOfB(const Cell& cell, size_t branch) const;
  double Got(const Cell& cell) const { return Decode(problem_.out_format, cell.code); }
  // In scales, the output's error if the sums are off by `errors`.
  double ErrorOf(const Cell& cell, const PerBranch& errors) const;

 private:
  bool Measure(Cell& cell) const;
  bool ScatterAmong(const std::vector<Cell>& all) const;

  Problem problem_;
  Bound bound_;
  std::vector<std::vector<ScaledRow>> rows_;  // of A and of each branch, by batch and row
  std::vector<Cell> cells_;
  bool has_few_sums_ = false;
  bool equal_sums_scatter_ = false;
};

}  // namespace fpemu::judge
