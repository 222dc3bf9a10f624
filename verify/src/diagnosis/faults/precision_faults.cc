// Lost precision beside another fault. On its own it is found by judge/loss/lossy.h.
#include "diagnosis/fault.h"
#include "diagnosis/grid.h"
#include "fpemu/emu/reference.h"
#include "judge/loss/losses.h"

namespace fpemu::diagnosis {
namespace {

// The grid's outputs as a problem of their own, with the operands as the model reads them.
Problem GridProblem(const Fitting& fitting) {
  const Grid& grid = fitting.grid;
  const Model& model = fitting.model;
  const int64_t m = std::ssize(grid.rows());
  const int64_t n = std::ssize(grid.columns());
  const auto operand = [&](size_t index) {
    const Eigen::MatrixXf values = grid.Decode(model, index)->values.cast<float>();
    const Tensor tensor = CopyTensor(DType::kF32, {values.cols(), values.rows()},
                                     std::vector(values.data(), values.data() + values.size()));
    return Operand{Unscaled(kF32), {tensor, RowMajor(values.cols(), values.rows())}};
  };
  // A grid numbers its cells column by column.
  const auto by_cell = [&](DType dtype, const std::function<uint32_t(int64_t cell)>& code) {
    const NewTensor items(dtype, {grid.size()});
    const int bytes = items.tensor.item_bytes();
    for (int64_t cell = 0; cell < grid.size(); ++cell)
      StoreItem(items.data + cell * bytes, bytes, code(cell));
    return Matrix{items.tensor, {StridedAxis(m, 1), StridedAxis(n, m)}};
  };
  const auto field = [&](bool given, Alpha member) -> std::optional<Matrix> {
    if (!given) return std::nullopt;
    return by_cell(DType::kF32, [&](int64_t cell) {
      return std::bit_cast<uint32_t>(fitting.prediction.inputs[cell].*member);
    });
  };
  const Problem& whole = model.problem;
  const bool adjusted = static_cast<bool>(model.adjust);
  Problem problem = {.m = m,
                     .n = n,
                     .k = model.depth,
                     .a = operand(0),
                     .activation = whole.activation,
                     .activates = whole.activates,
                     .out_format = whole.out_format};
  for (size_t i = 0; i < whole.branches.size(); ++i) {
    problem.branches.push_back(
        {operand(i + 1),
         field(whole.dual() && (adjusted || whole.branches[i].alpha), AlphaOf(whole, i))});
  }
  problem.alpha = field(adjusted || whole.alpha, &EpilogueInputs::alpha);
  problem.bias = field(whole.bias.has_value(), &EpilogueInputs::bias);
  if (whole.acc) {
    problem.acc = by_cell(DType::kF32, [&](int64_t cell) {
      return std::bit_cast<uint32_t>(AccAt(whole, grid.At(cell)));
    });
  }
  problem.out = by_cell(DTypeOf(whole.out_format), [&](int64_t cell) { return grid.code(cell); });
  return problem;
}

}  // namespace

Fault LossFault(const Problem& problem, const Settings& steps) {
  const uint32_t of_alpha = steps.Has(key::kAlphaDtype) ? kAlphaPrecision : 0U;
  const bool only_alpha = of_alpha != 0 && steps.values().size() == 1;
  return {judge::CausesOfLoss(problem, steps),
          only_alpha ? of_alpha : of_alpha | kPrecision,
          [steps](Model& model) { model.arithmetic = ArithmeticOf(model.settings.Update(steps)); },
          true,
          true,
          steps.values()};
}

void FitPrecision(const Fitting& fitting, Faults& faults) {
  const Model& model = fitting.model;
  const Problem problem = GridProblem(fitting);
  const judge::Specimen specimen(
      problem, Selection::Of(WholeOutput(problem)), judge::Bound(model.epilogue(), problem.k),
      [&](const Position& at) {
        return fitting.prediction.usable[at.column * problem.m + at.row] != 0 ? judge::kOutOfBound
                                                                              : judge::kIgnored;
      });
  for (const judge::Loss& loss :
       judge::ProposeLosses(specimen, model.settings, judge::LossScope::kAfterTheProducts)) {
    // A factor that another fault brought is not the case's own alpha.
    const bool needs_alpha = loss.steps.Has(key::kAlphaDtype) || loss.steps.Has(key::kAlphaIn);
    if (!loss.BeyondChance() || (needs_alpha && !HasAlpha(model.problem)) ||
        !TryPlan(model.problem, ArithmeticOf(loss.steps))) {
      continue;
    }
    faults.push_back(LossFault(model.problem, loss.steps));
    break;
  }
}

}  // namespace fpemu::diagnosis
