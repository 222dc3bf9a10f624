// value-table: reads the values that the kernel gave the sixteen FP4 codes out of its output.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "diagnosis/fault.h"
#include "diagnosis/regression.h"

namespace fpemu::diagnosis {
namespace {

constexpr int kCodes = 16;

// How each sum changes with the value of each code, in the target's operands.
std::vector<Eigen::MatrixXd> Features(const Grid& grid, const Model& model, const Target& target) {
  const auto rows = std::ssize(grid.rows());
  const auto columns = std::ssize(grid.columns());
  std::vector<Eigen::MatrixXd> features(model.operands.size() - 1,
                                        Eigen::MatrixXd::Zero(kCodes, grid.size()));
  for (const size_t operand : target.operands) {
    for (size_t branch = 0; branch < features.size(); ++branch) {
      if (operand != 0 && operand != branch + 1) continue;
      // Row j of `others` is what position j of this operand is multiplied by, in each cell.
      const Eigen::MatrixXd others =
          grid.Decode(model, operand == 0 ? branch + 1 : 0)->values.transpose();
      for (int64_t line = 0; line < (operand == 0 ? rows : columns); ++line) {
        const ModelRow row =
            model.Row(operand, grid.batch(), (operand == 0 ? grid.rows() : grid.columns())[line]);
        Eigen::MatrixXd by_code = Eigen::MatrixXd::Zero(others.rows(), kCodes);
        for (int64_t k = 0; k < model.depth; ++k)
          by_code.col(row.codes[k]) += row.scales[k] * others.col(k);
        for (int64_t i = 0; i < others.rows(); ++i)
          features[branch].col(operand == 0 ? i * rows + line : line * rows + i) += by_code.row(i);
      }
    }
  }
  return features;
}

void SetTable(Model& model, const Target& target, const std::vector<double>& table) {
  for (const size_t operand : target.operands) model.Edit(operand).element_values = table;
}

void FitFor(const Fitting& fitting, const Target& target, Faults& faults) {
  std::vector<double> right(kCodes);
  for (uint32_t code = 0; code < kCodes; ++code) right[code] = Decode(kE2M1, code);
  std::vector<double> table = right;
  Model model = fitting.model;
  Regression fit;
  double residual = 1;
  // With one table in both operands the sums are quadratic in it.
  for (int round = 0; round < (target.title == "A and B" ? 8 : 1) && residual > 1e-6; ++round) {
    fit =
        Regress(fitting.grid, model, round == 0 ? fitting.prediction : fitting.grid.Predict(model),
                Features(fitting.grid, model, target));
    if (fit.residual > 0.9) break;
    residual *= fit.residual;
    for (int code = 0; code < kCodes; ++code) table[code] += fit.coefficients[code];
    SetTable(model, target, table);
  }
  if (residual > 0.3) return;
  // A factor that most of the table shares is a fault of its own.
  std::vector<double> ratios;
  for (int code = 0; code < kCodes; ++code) {
    if (std::abs(right[code]) >= 1 && fit.errors[code] < 0.1 * std::abs(table[code]))
      ratios.push_back(table[code] / right[code]);
  }
  if (ratios.empty()) return;
  std::ranges::sort(ratios);
  double factor = ratios[ratios.size() / 2];
  const double factor_error = std::max(1e-6, fit.errors[2] / std::abs(factor));
  const auto shares = [&](double ratio) {
    return std::abs(ratio / factor - 1) <= 5 * factor_error;
  };
  if (shares(1) || 2 * std::ranges::count_if(ratios, shares) <= std::ssize(ratios)) factor = 1;
  // In a dual GEMM the factor would go through the activation, so it is no gain of the output.
  if (factor != 1 && fitting.model.problem.dual()) return;

  // Each value becomes the simplest that its error allows.
  std::vector<std::string> changes;
  double slack = 0;
  for (int code = 0; code < kCodes; ++code) {
    const double value = table[code] / factor;
    const double error =
        fit.errors[code] / std::abs(factor) + (factor == 1 ? 0 : factor_error * std::abs(value));
    const std::array simple = {right[code], std::round(value), std::round(value * 4) / 4,
                               std::round(value * 16) / 16};
    const auto near = std::ranges::find_if(
        simple, [&](double x) { return std::abs(x - value) <= 5 * error + 1e-4; });
    table[code] = near == simple.end() ? value : *near;
    if (near == simple.end()) slack = std::max(slack, error);
    if (table[code] != right[code])
      changes.push_back(
          fmt::format("{} as {:.4g}, not {:g}", code, table[code] + 0.0, right[code] + 0.0));
  }
  if (changes.empty()) return;
  Fault fault = {
      ForOperands(
          fitting.model, target, "",
          {.id = "value-table",
           .text =
               fmt::format("In {{}}, the kernel decodes the code {}.", fmt::join(changes, "; ")),
           .fix = "The codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and bit 3 is the sign."}),
      kElementValues, [=](Model& changed) {
        SetTable(changed, target, table);
        changed.slack += slack;
      }};
  if (factor != 1) {
    const int operands = target.title == "A and B" ? 2 : 1;
    fault = Together(fault,
                     GainFault(fitting.model, std::pow(factor, operands), operands * factor_error));
  }
  fault.bits = kFittedBits;
  faults.push_back(fault);
}

}  // namespace

void FitValueTable(const Fitting& fitting, Faults& faults) {
  for (const Target& target : Targets(fitting.model)) {
    const auto packed = [&](size_t operand) {
      return fitting.model.operands[operand]->format.element == kE2M1;
    };
    if (target.title.size() != 2 && std::ranges::all_of(target.operands, packed))
      FitFor(fitting, target, faults);
  }
}

}  // namespace fpemu::diagnosis
