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
  explicit Reach(const Comparison& comparison)
      : sample_(comparison), problem_(Sampled(comparison)) {
    outputs_.resize(sample_.size());
    ParallelFor(std::ssize(outputs_), [&](int64_t i, int /*thread*/) { Measure(i); });
    // Up to here the worst case is narrow enough. Where sums repeat, so do their errors, and those
    // of one path say nothing of another's.
    constexpr int64_t kLongK = 8192;
    trusts_errors_ = problem_.k > kLongK && comparison.DistinctInexact(kOthers) == kOthers;
  }

  void Prepare(std::span<const Datapath* const> datapaths) { sample_.Prepare(datapaths); }

  bool Covers(const Plan& plan) const {
    if (plan.path.partial != kF32 || plan.path.total != kF32 || plan.scales_slices) return true;
    const int dropped_bits = std::max(0, kF32.mantissa_bits - plan.datapath.result_bits);
    std::vector<EpilogueInputs> inputs;
    const auto reaches = [&](size_t i, double rate) {
      const Bound bound = Bound(plan.epilogue, problem_.k).WithRate(rate);
      const PerBranch& totals = outputs_[i].totals;
      const Interval reach =
          bound.Outputs(inputs[i], {bound.SumError(totals[0]), bound.SumError(totals[1])});
      const double got = Decode(problem_.out_format, OutputAt(problem_, sample_.At(i)));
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

  static constexpr int64_t kOthers = 14;

  const Problem& Sampled(const Comparison& comparison) {
    constexpr size_t kWorst = 2;
    const std::vector<WorstOutput>& worst = comparison.drift().worst;
    std::vector<Position> positions;
    // The very worst is left out, as the path that gives all but one output is worth finding.
    for (size_t i = 1; i < std::min(1 + kWorst, worst.size()); ++i)
      positions.push_back(worst[i].at);
    std::ranges::copy(comparison.Pick(kInexact, Sample::Affordable(comparison.problem(), kOthers)),
                      std::back_inserter(positions));
    sample_.Add(positions);
    sample_.Fetch();
    return sample_.problem();
  }

  void Measure(size_t i) {
    const Position at = sample_.At(i);
    const RowReader a(problem_.a, {problem_.a.format}, problem_.k);
    for (size_t branch = 0; branch < problem_.branches.size(); ++branch) {
      const Operand& operand = problem_.branches[branch].b;
      const RowReader b(operand, {operand.format}, problem_.k);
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

  Sample sample_;
  const Problem& problem_;
  std::vector<Output> outputs_;  // by position in the sample
  bool trusts_errors_ = false;
};

}  // namespace

std::vector<Candidate> WithinReach(const Comparison& comparison, std::vector<Candidate> units) {
  Reach reach(comparison);
  std::vector<const Datapath*> datapaths;
  datapaths.reserve(units.size());
  for (const Candidate& unit : units) datapaths.push_back(&unit.plan.datapath);
  reach.Prepare(datapaths);
  ParallelFor(std::ssize(units), [&](int64_t i, int /*thread*/) {
    if (!reach.Covers(units[i].plan)) units[i].matches.clear();
  });
  std::erase_if(units, [](const Candidate& unit) { return unit.matches.empty(); });
  return units;
}

}  // namespace fpemu::judge
