// Emulating every fault on the whole output would be too slow, so faults are tried and fitted on a
// grid: the outputs where some rows of one batch cross some columns. These outputs are its cells,
// numbered down the columns: for rows {3, 9} and columns {0, 5}, cells 0 to 3 are [3, 0], [9, 0],
// [3, 5] and [9, 5]. This grid has nothing to do with the alignment grid of step.h.
#pragma once

#include <Eigen/Core>
#include <array>
#include <span>
#include <vector>

#include "diagnosis/model.h"
#include "judge/rounding/bound.h"
#include "spread.h"

namespace fpemu::diagnosis {

// Decoded rows of an operand. Each is a column of `values`, which makes it contiguous in Eigen.
struct DecodedRows {
  Eigen::MatrixXd values;
  Eigen::VectorXd norms;
  std::vector<char> known;
};

// What a model says of each cell of a grid.
struct Prediction {
  std::vector<EpilogueInputs> inputs;
  std::array<Eigen::ArrayXd, 2> sums;  // with `acc`
  Eigen::ArrayXd values;               // before the cast
  Eigen::ArrayXd spread;               // the size that a sum of such products typically has
  std::vector<char> hit;               // the kernel's output agrees, give or take rounding
  std::vector<char> known;             // no read left its tensor
  std::vector<char> usable;            // written, known, and finite in kernel and model alike

  int64_t hits = 0;
  int64_t misses = 0;  // cells with unknown inputs count as neither
  // The mean logarithm of the relative error, with a free factor if that helps. Lower is nearer.
  double distance = 0;
  double gain = 1;  // the median of got / predicted, bias aside
};

class Grid {
 public:
  Grid(const Problem& problem, const judge::Bound& bound, int64_t batch, std::vector<int64_t> rows,
       std::vector<int64_t> columns);

  // A grid of about `cells` outputs around `anchors`, a sample of the bad outputs. Some anchors are
  // left out, so that a fault can be confirmed on outputs that it was not fitted to.
  static Grid Around(const Problem& problem, const judge::Bound& bound,
                     std::span<const Position> anchors, int64_t cells);
  // A smaller grid of the first rows and columns. Around() puts the anchors there.
  Grid Corner(int64_t rows, int64_t columns) const;

  int64_t batch() const { return batch_; }
  const std::vector<int64_t>& rows() const { return rows_; }
  const std::vector<int64_t>& columns() const { return columns_; }
  int64_t size() const { return got_.size(); }
  Position At(int64_t cell) const;
  const Eigen::ArrayXd& got() const { return got_; }
  uint32_t code(int64_t cell) const { return codes_[cell]; }
  const Problem& problem() const { return problem_; }
  const judge::Bound& bound() const { return bound_; }

  // Caches the model's decoded operands, for every model that shares them. Must not be called while
  // other threads use the grid.
  void Pin(const Model& model);
  std::shared_ptr<const DecodedRows> Decode(const Model& model, size_t operand) const;
  Prediction Predict(const Model& model) const;
  // Row g holds, for each cell, one branch's sum over the first g * granule positions, with `acc`.
  Eigen::MatrixXd RunningSums(const Model& model, size_t branch, int64_t granule = kGranule) const;

 private:
  struct Pinned {
    Model model;
    size_t operand;
    std::shared_ptr<const DecodedRows> rows;
  };

  void Score(Prediction& prediction) const;

  Problem problem_;
  judge::Bound bound_;
  int64_t batch_;
  std::vector<int64_t> rows_;
  std::vector<int64_t> columns_;
  std::vector<uint32_t> codes_;
  Eigen::ArrayXd got_;
  std::vector<Pinned> pinned_;
};

// Combine (epilogue.h) on other sums.
double ValueWith(const Epilogue& epilogue, EpilogueInputs inputs, double sum, double sum2);

}  // namespace fpemu::diagnosis
