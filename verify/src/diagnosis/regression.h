// Least squares on a sample of outputs (grid.h). Each sum is modelled as the predicted sum plus a
// linear combination of features. For example, if feature i is the sum over block i of K, a
// coefficient of -1 means that the kernel skipped that block.
#pragma once

#include <Eigen/Core>
#include <vector>

#include "diagnosis/grid.h"

namespace fpemu::diagnosis {

struct Regression {
  Eigen::VectorXd coefficients;
  Eigen::VectorXd errors;  // their standard errors; zero for a fit of very many
  // What remains of the RMS error, on the outputs that were held out of the fit.
  double residual = 1;
};

// `features` has a matrix for each branch, with a row for each coefficient and a column for each
// cell. A coefficient that the outputs say nothing about stays zero. With too few outputs, the
// residual is 1.
Regression Regress(const Grid& grid, const Model& model, const Prediction& prediction,
                   const std::vector<Eigen::MatrixXd>& features);

// How many usable cells Regress needs.
constexpr int64_t CellsFor(int64_t coefficients) { return (coefficients + 4) * 4 / 3; }

}  // namespace fpemu::diagnosis
