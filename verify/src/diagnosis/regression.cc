#include "diagnosis/regression.h"

#include <Eigen/Cholesky>
#include <cmath>

namespace fpemu::diagnosis {

// Gauss-Newton, which takes a single step unless an activation bends the output.
Regression Regress(const Grid& grid, const Model& model, const Prediction& prediction,
                   const std::vector<Eigen::MatrixXd>& features) {
  constexpr size_t kHeldOutEvery = 7;
  const Epilogue epilogue = model.epilogue();
  const Eigen::Index count = features[0].rows();
  Regression result = {Eigen::VectorXd::Zero(count), Eigen::VectorXd::Zero(count)};
  std::vector<int64_t> fitted;
  std::vector<int64_t> held_out;
  Eigen::ArrayXd weights(grid.size());
  for (int64_t cell = 0; cell < grid.size(); ++cell) {
    const double spread = prediction.spread[cell];
    const EpilogueInputs& inputs = prediction.inputs[cell];
    // An output's own rounding grows with its size.
    weights[cell] = 1 / (std::abs(grid.got()[cell]) +
                         0.5 * std::abs(ValueWith(epilogue, inputs, spread, spread) - inputs.bias));
    if (prediction.usable[cell] == 0 || !std::isfinite(weights[cell])) continue;
    ((fitted.size() + held_out.size() + 1) % kHeldOutEvery == 0 ? held_out : fitted)
        .push_back(cell);
  }
  if (std::ssize(fitted) + std::ssize(held_out) < CellsFor(count) || held_out.empty())
    return result;

  const auto sum = [&](size_t branch, int64_t cell) {
    return branch < features.size()
               ? prediction.sums[branch][cell] + features[branch].col(cell).dot(result.coefficients)
               : 0;
  };
  const auto miss = [&](int64_t cell) {
    return (grid.got()[cell] -
            ValueWith(epilogue, prediction.inputs[cell], sum(0, cell), sum(1, cell))) *
           weights[cell];
  };
  const auto squares = [&](const std::vector<int64_t>& cells) {
    double total = 0;
    for (const int64_t cell : cells) total += miss(cell) * miss(cell);
    return total;
  };
  // Where the output is much smaller than it should be, predicting zeros would explain the error.
  double own_squares = 0;
  for (const int64_t cell : held_out)
    own_squares += std::pow((grid.got()[cell] - prediction.inputs[cell].bias) * weights[cell], 2);
  const double before = std::min(squares(held_out), own_squares);
  Eigen::LDLT<Eigen::MatrixXd> solver;
  for (int round = 0; round < (epilogue.dual || epilogue.activates ? 6 : 1); ++round) {
    Eigen::MatrixXd slopes = Eigen::MatrixXd::Zero(count, std::ssize(fitted));
    Eigen::VectorXd misses(std::ssize(fitted));
    for (Eigen::Index i = 0; i < misses.size(); ++i) {
      const int64_t cell = fitted[i];
      const double step = 1e-2 * prediction.spread[cell];
      for (size_t branch = 0; branch < features.size() && step > 0; ++branch) {
        const auto at = [&](double change) {
          return ValueWith(epilogue, prediction.inputs[cell],
                           sum(0, cell) + (branch == 0 ? change : 0),
                           sum(1, cell) + (branch == 1 ? change : 0));
        };
        slopes.col(i) +=
            (at(step) - at(-step)) / (2 * step) * weights[cell] * features[branch].col(cell);
      }
      misses[i] = miss(cell);
    }
    Eigen::MatrixXd normal = Eigen::MatrixXd::Zero(count, count);
    normal.selfadjointView<Eigen::Lower>().rankUpdate(slopes);
    normal.diagonal() =
        normal.diagonal().array() * (1 + 1e-10) + 1e-14 * normal.diagonal().maxCoeff();
    solver.compute(normal);
    result.coefficients += solver.solve(slopes * misses);
  }
  constexpr Eigen::Index kMostInverted = 128;
  if (count <= kMostInverted) {
    const double variance = squares(fitted) / static_cast<double>(std::ssize(fitted) - count);
    result.errors =
        (solver.solve(Eigen::MatrixXd::Identity(count, count)).diagonal() * variance).cwiseSqrt();
  }
  const double residual = std::sqrt(squares(held_out) / before);
  if (residual < 1) result.residual = residual;
  return result;
}

}  // namespace fpemu::diagnosis
