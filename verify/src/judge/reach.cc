#include "judge/reach.h"

#include <algorithm>
#include <cmath>

#include "fpemu/emu/reference.h"
#include "fpemu/formats/parallel.h"
#include "judge/rounding/bound.h"
#include "judge/sample.h"

namespace fpemu::judge {
namespace {

class Reach {
 public:
  explicit Reach(const Comparison& comparison) : problem_(comparison.problem()), sample_(problem_) {
    constexpr size_t kWorst = 2;
    constexpr int64_t kOthers = 14;
    const std::vector<WorstOutput>& worst = comparison.drift().worst;
    // The very worst is left out, as the path that gives all but one output is worth finding.
    for (size_t i = 1; i < std::min(1 + kWorst, worst.size()); ++i) sample_.Add(worst[i].at);
    for (const Position& at : comparison.Pick(kInexact, Sample::Affordable(problem_, kOthers)))
      sample_.Add(at);
    outputs_.resize(sample_.positions().size());
    for (size_t branch = 0; branch < problem_.branches.size(); ++branch) Measure(branch);
    // Up to here the worst case is narrow enough. Where sums repeat, so do their errors, and those
    // of one path say nothing of another's.
    constexpr int64_t kLongK = 8192;
    trusts_errors_ = problem_.k > kLongK && comparison.DistinctInexact(kOthers) == kOthers;
  }

  void Prepare(const Datapath& datapath) { sample_.Prepare(datapath); }

  bool Covers(const Plan& plan) const {
    if (plan.path.partial != kF32 || plan.path.total != kF32 || plan.scales_slices) return true;
    const int dropped_bits = std::max(0, kF32.mantissa_bits - plan.datapath.result_bits);
    std::vector<EpilogueInputs> inputs;
    const auto reaches = [&](size_t i, double rate) {
      const Bound bound = Bound(plan.epilogue, problem_.k).WithRate(rate);
      const PerBranch& totals = outputs_[i].totals;
      const Interval reach =
          bound.Outputs(inputs[i], {bound.SumError(totals[0]), bound.SumError(totals[1])});
      const double got = Decode(problem_.out_format, OutputAt(problem_, sample_.positions()[i]));
      return !(got < reach.low || got > reach.high);  // a NaN rules nothing out
    };
    for (size_t i = 0; i < outputs_.size(); ++i) {
      inputs.push_back(sample_.Inputs(plan, i));
      if (!reaches(i, std::ldexp(WorstF32Rate(problem_.k), dropped_bits - 1))) return false;
    }
    const double rate = trusts_errors_ ? MeasuredRate(inputs) : HUGE_VAL;
    for (size_t i = 0; std::isfinite(rate) && i < outputs_.size(); ++i) {
      if (!reaches(i, rate)) return false;
    }
    return true;
  }

 private:
  struct Output {
    PerBranch sums;
    PerBranch totals;  // see TypicalTotal
  };

  void Measure(size_t branch) {
    const Operand& operand = problem_.branches[branch].b;
    const RowReader a(problem_.a, {problem_.a.format}, problem_.k);
    const RowReader b(operand, {operand.format}, problem_.k);
    for (size_t i = 0; i < outputs_.size(); ++i) {
      const Position& at = sample_.positions()[i];
      const PartialSums partials =
          MeasurePartialSums({a, at.batch, at.row}, {b, at.batch, at.column});
      const double acc = AccAt(problem_, at);
      outputs_[i].sums[branch] = partials.sum + acc;
      outputs_[i].totals[branch] = TypicalTotal(partials.sum + acc, acc, partials);
    }
  }

  // A unit errs most with K whole, so a split moves its sums by about their own errors at most.
  double MeasuredRate(const std::vector<EpilogueInputs>& inputs) const {
    constexpr double kMargin = 8;
    double rate = HalfUlp(kF32) * std::sqrt(problem_.k);
    for (size_t i = 0; i < outputs_.size(); ++i) {
      const PerBranch sums = {inputs[i].sum, inputs[i].sum2};
      for (size_t branch = 0; branch < problem_.branches.size(); ++branch) {
        const double error = std::abs(sums[branch] - outputs_[i].sums[branch]);
        if (error != 0) rate = std::max(error / outputs_[i].totals[branch], rate);
      }
    }
    return kMargin * rate;
  }

  const Problem& problem_;
  Sample sample_;
  std::vector<Output> outputs_;  // by position in the sample
  bool trusts_errors_ = false;
};

}  // namespace

std::vector<Candidate> WithinReach(const Comparison& comparison, std::vector<Candidate> units) {
  Reach reach(comparison);
  for (const Candidate& unit : units) reach.Prepare(unit.plan.datapath);
  ParallelFor(std::ssize(units), [&](int64_t i, int /*thread*/) {
    if (!reach.Covers(units[i].plan)) units[i].matches.clear();
  });
  std::erase_if(units, [](const Candidate& unit) { return unit.matches.empty(); });
  return units;
}

}  // namespace fpemu::judge
