#pragma once

#include <cmath>
#include <vector>

#include "diagnosis/fault.h"
#include "diagnosis/grid.h"

namespace fpemu::diagnosis {

// Scores candidate sums by how far the outputs that they would give are from the kernel's, on a
// sample of outputs (grid.h). Lower is nearer.
class Distance {
 public:
  Distance(const Grid& grid, const Model& model, const Prediction& prediction)
      : grid_(grid), prediction_(prediction), epilogue_(model.epilogue()) {
    for (int64_t cell = 0; cell < grid.size(); ++cell) {
      const EpilogueInputs& inputs = prediction.inputs[cell];
      const double spread = prediction.spread[cell];
      const double size = std::abs(prediction.values[cell]) +
                          std::abs(ValueWith(epilogue_, inputs, spread, spread) - inputs.bias);
      if (prediction.usable[cell] != 0 && size > 0 && std::isfinite(size))
        cells_.emplace_back(cell, 1 / size);
    }
  }

  // `sum(branch, cell)` gives the candidate sums. A second fault may scale all outputs, so the
  // distance is measured after fitting one overall factor.
  template <typename Sum>
  double operator()(const Sum& sum) const {
    double xx = 0;
    double xy = 0;
    double yy = 0;
    for (const auto& [cell, weight] : cells_) {
      const EpilogueInputs& inputs = prediction_.inputs[cell];
      const double x =
          (ValueWith(epilogue_, inputs, sum(0, cell), epilogue_.dual ? sum(1, cell) : 0) -
           inputs.bias) *
          weight;
      const double y = (grid_.got()[cell] - inputs.bias) * weight;
      xx += x * x;
      xy += x * y;
      yy += y * y;
    }
    return xx > 0 ? std::max(yy - xy * xy / xx, 0.0) + 1e-12 * yy : yy;
  }

 private:
  const Grid& grid_;
  const Prediction& prediction_;
  Epilogue epilogue_;
  std::vector<std::pair<int64_t, double>> cells_;  // with their weights
};

// Grid::RunningSums for each branch.
inline std::vector<Eigen::MatrixXd> AllRunningSums(const Grid& grid, const Model& model,
                                                   int64_t granule = kGranule) {
  std::vector<Eigen::MatrixXd> sums;
  for (size_t branch = 0; branch + 1 < model.operands.size(); ++branch)
    sums.push_back(grid.RunningSums(model, branch, granule));
  return sums;
}

// Each block's own sum, for each branch.
inline std::vector<Eigen::MatrixXd> BlockSums(const Grid& grid, const Model& model, int64_t block) {
  std::vector<Eigen::MatrixXd> sums = AllRunningSums(grid, model, block);
  for (Eigen::MatrixXd& x : sums) x = (x.bottomRows(x.rows() - 1) - x.topRows(x.rows() - 1)).eval();
  return sums;
}

}  // namespace fpemu::diagnosis
