// Some rows by some columns of one batch: the outputs on which faults are tried and fitted.
#pragma once

#include <Eigen/Core>
#include <array>
#include <span>
#include <vector>

#include "diagnosis/model.h"
#include "judge/rounding/bound.h"

namespace fpemu::diagnosis {

// Rows of an operand, one to a column, so that each is contiguous.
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
  std::vector<char> usable;            // written, finite in both, and from known inputs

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

  // About `cells` outputs that include some of `anchors`, but leave others out to confirm with.
  static Grid Around(const Problem& problem, const judge::Bound& bound,
                     std::span<const Position> anchors, int64_t cells);
  // The first rows and columns, which hold the first anchors.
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

  // Keeps the model's decoded operands, for all models that share them. Not while threads read.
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

// Up to `count` of `indices`, from all over.
std::vector<int64_t> Spread(const std::vector<int64_t>& indices, int64_t count);
std::vector<int64_t> Indices(int64_t count);

}  // namespace fpemu::diagnosis
