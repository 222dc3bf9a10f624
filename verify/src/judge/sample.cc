#include "judge/sample.h"

#include <algorithm>
#include <utility>

#include "fpemu/emu/reference.h"
#include "fpemu/formats/parallel.h"

namespace fpemu::judge {

int64_t Sample::Affordable(const Problem& problem, int64_t most) {
  return std::min(most, std::max<int64_t>((int64_t{1} << 17) / problem.k, 4));
}

void Sample::Add(std::span<const Position> positions) {
  for (const Position& at : positions) {
    if (std::ranges::count(positions_, at) == 0) positions_.push_back(at);
  }
}

void Sample::Fetch() {
  if (resident_ == nullptr || (fetched_ && fetched_->batch == std::ssize(positions_))) return;
  rows_.clear();
  fetched_ = FetchOutputs(whole_, positions_, *resident_);
}

const Sample::Rows* Sample::Find(size_t operand, const Reading& reading) const {
  const auto found = std::ranges::find_if(rows_, [&](const Rows& rows) {
    return rows.operand == operand && rows.reader.reading() == reading;
  });
  return found == rows_.end() ? nullptr : &*found;
}

void Sample::Prepare(std::span<const Datapath* const> datapaths) {
  Fetch();
  const Problem& from = problem();
  for (const Datapath* datapath : datapaths) {
    for (size_t operand = 0; operand <= from.branches.size(); ++operand) {
      const Reading& reading = operand == 0 ? datapath->a : datapath->b;
      if (Find(operand, reading) != nullptr) continue;
      rows_.push_back(
          {operand, {operand == 0 ? from.a : from.branches[operand - 1].b, reading, from.k}});
    }
  }
  std::vector<std::pair<Rows*, size_t>> unread;
  for (Rows& rows : rows_) {
    for (size_t i = rows.rows.size(); i < size(); ++i) unread.emplace_back(&rows, i);
    rows.rows.resize(size());
  }
  if (unread.empty()) return;
  ParallelFor(std::ssize(unread), [&](int64_t task, int /*thread*/) {
    const auto [rows, i] = unread[task];
    const Position at = At(i);
    rows->rows[i] = rows->reader.Read(at.batch, rows->operand == 0 ? at.row : at.column);
  });
}

EpilogueInputs Sample::Inputs(const Plan& plan, size_t i) const {
  const Position at = At(i);
  EpilogueInputs inputs = EpilogueInputsAt(problem(), at.batch, at.row, at.column);
  const auto sum = [&](size_t branch) {
    float factor = 1;
    if (plan.scales_slices)
      factor = RoundTo(plan.epilogue.alpha, std::exchange(inputs.*AlphaOf(problem(), branch), 1));
    const std::vector<Unpacked>& a = Find(0, plan.datapath.a)->rows[i];
    const std::vector<Unpacked>& b = Find(branch + 1, plan.datapath.b)->rows[i];
    return plan.promotion.block != 0
               ? PromotedSum(problem(), branch, at, plan, a, b, factor)
               : ReferenceSum(plan.datapath, plan.path, a, b, AccAt(problem(), at), factor);
  };
  inputs.sum = sum(0);
  if (problem().dual()) inputs.sum2 = sum(1);
  return inputs;
}

bool Sample::Reproduces(const Plan& plan, size_t i) const {
  return SameOutput(problem().out_format, Finish(plan.epilogue, Inputs(plan, i)),
                    OutputAt(problem(), At(i)));
}

}  // namespace fpemu::judge
