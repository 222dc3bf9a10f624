#include "judge/sample.h"

#include <algorithm>
#include <utility>

#include "fpemu/emu/reference.h"
#include "fpemu/formats/parallel.h"
#include "judge/comparison.h"

namespace fpemu::judge {

int64_t Sample::Affordable(const Problem& problem, int64_t most) {
  return std::min(most, std::max<int64_t>((int64_t{1} << 17) / problem.k, 4));
}

void Sample::Add(const Position& at) {
  if (std::ranges::count(positions_, at) == 0) positions_.push_back(at);
}

const Sample::Rows* Sample::Find(size_t operand, const Reading& reading) const {
  const auto found = std::ranges::find_if(rows_, [&](const Rows& rows) {
    return rows.operand == operand && rows.reader.reading() == reading;
  });
  return found == rows_.end() ? nullptr : &*found;
}

void Sample::Prepare(const Datapath& datapath) {
  for (size_t operand = 0; operand <= problem_.branches.size(); ++operand) {
    const Reading& reading = operand == 0 ? datapath.a : datapath.b;
    if (Find(operand, reading) != nullptr) continue;
    rows_.push_back(
        {operand,
         {operand == 0 ? problem_.a : problem_.branches[operand - 1].b, reading, problem_.k}});
  }
  for (Rows& rows : rows_) {
    const size_t done = rows.rows.size();
    if (done == positions_.size()) continue;
    rows.rows.resize(positions_.size());
    ParallelFor(static_cast<int64_t>(positions_.size() - done), [&](int64_t i, int /*thread*/) {
      const Position& at = positions_[done + i];
      rows.rows[done + i] = rows.reader.Read(at.batch, rows.operand == 0 ? at.row : at.column);
    });
  }
}

EpilogueInputs Sample::Inputs(const Plan& plan, size_t i) const {
  const Position& at = positions_[i];
  EpilogueInputs inputs = EpilogueInputsAt(problem_, at.batch, at.row, at.column);
  const auto sum = [&](size_t branch) {
    float factor = 1;
    if (plan.scales_slices)
      factor = RoundTo(plan.epilogue.alpha, std::exchange(inputs.*AlphaOf(problem_, branch), 1));
    const std::vector<Unpacked>& a = Find(0, plan.datapath.a)->rows[i];
    const std::vector<Unpacked>& b = Find(branch + 1, plan.datapath.b)->rows[i];
    return plan.promotion.block != 0
               ? PromotedSum(problem_, branch, at, plan, a, b, factor)
               : ReferenceSum(plan.datapath, plan.path, a, b, AccAt(problem_, at), factor);
  };
  inputs.sum = sum(0);
  if (problem_.dual()) inputs.sum2 = sum(1);
  return inputs;
}

bool Sample::Reproduces(const Plan& plan, size_t i) const {
  return SameOutput(problem_.out_format, Finish(plan.epilogue, Inputs(plan, i)),
                    OutputAt(problem_, positions_[i]));
}

}  // namespace fpemu::judge
