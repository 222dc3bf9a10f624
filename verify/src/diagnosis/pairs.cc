// Looks for two faults together. A lead is a fault that explains part of the error, and so may be
// one of a pair. Each lead is taken in turn, and a second fault is sought on top of it.
#include <algorithm>
#include <deque>

#include "diagnosis/inquiry.h"
#include "diagnosis/recovery/recovery.h"

namespace fpemu::diagnosis {
namespace {

constexpr double kMostlyMended = 0.5;

// Whether the errors are large compared with the variation among the correct outputs.
bool IsScrambled(const Bench& bench) {
  constexpr double kScrambledShare = 0.01;  // of the variance of the correct outputs
  const Eigen::ArrayXd& right = bench.prediction().values;
  const double errors = (bench.grid().got() - right).square().sum();
  return !(errors < kScrambledShare * (right - right.mean()).square().sum());
}

class PairSearch {
 public:
  explicit PairSearch(Inquiry& inquiry) : inquiry_(inquiry), base_(inquiry.base()) {}

  std::optional<Explanation> Run(const Bench& bench, std::optional<Hypothesis>& partial) {
    constexpr int kNearestLeads = 5;
    // Distances are logarithms: a drop of 1.2 makes the typical error about 3.3 times smaller.
    constexpr double kSuspectDrop = 1.2;
    // Each turn decodes rows for the whole catalogue, so a longer K gets fewer.
    constexpr int64_t kMostTurns = 10;
    constexpr int64_t kDepthOfAllTurns = 12288;
    const int64_t turns = std::clamp<int64_t>(
        kDepthOfAllTurns / base_.depth / std::ssize(base_.problem.branches), 1, kMostTurns);
    fitted_ = Fitted(bench, {FitGain, FitKRange, FitFusedScales, FitScaleShift, FitValueTable});
    for (const Explanation& refuted : inquiry_.refuted())
      leads_.push_back({refuted.hypothesis, 0, 0, 1});
    const std::vector<Scored> nearest = Leads(bench, kNearestLeads);
    const auto others = std::ssize(leads_);
    leads_.insert(leads_.end(), nearest.begin(), nearest.end());
    for (const FaultRef& fault : inquiry_.Unwritten())
      leads_.insert(fault->provable ? leads_.begin() + others : leads_.end(), {{{fault}}, 0, 0, 1});
    if (!nearest.empty() && (nearest[0].mended > kMostlyMended ||
                             nearest[0].distance < bench.prediction().distance - kSuspectDrop))
      partial = nearest[0].hypothesis;
    std::vector<FaultRef> followed;
    for (int64_t turn = 0; turn < turns && !leads_.empty() && inquiry_.CanEmulate();
         leads_.pop_front()) {
      const Scored lead = leads_.front();
      if (std::ranges::count(followed, lead.hypothesis.faults[0]) > 0) continue;
      followed.push_back(lead.hypothesis.faults[0]);
      inquiry_.Announce("trying pairs of faults",
                        static_cast<double>(turn) / static_cast<double>(turns));
      // A lead was fitted with the second fault still in the data, so it may be inexact. The first
      // third of the leads therefore queue their best second faults as leads of their own.
      if (std::optional<Explanation> found = Follow(bench, lead, 3 * ++turn <= turns)) return found;
    }
    // Two faults that each scramble the output leave no lead.
    if (!IsScrambled(bench) || !inquiry_.CanEmulate()) return std::nullopt;
    std::vector<FaultRef> scramblers = inquiry_.catalogue();
    std::erase_if(scramblers, [](const FaultRef& fault) { return fault->aspects > kBranches; });
    std::stable_partition(scramblers.begin(), scramblers.end(), std::mem_fn(&Fault::common));
    return inquiry_.Settle(bench, bench.TryPairs(scramblers));
  }

 private:
  std::optional<Explanation> Follow(const Bench& bench, const Scored& lead, bool queues) {
    constexpr int kQueuedLeads = 2;
    constexpr double kQueuedDrop = 0.1;
    // Where the lead explains most of the grid, the second fault must be sought elsewhere.
    std::optional<Confirmation> outcome;
    if (lead.mended > kMostlyMended) outcome = inquiry_.Emulate(lead.hypothesis);
    if (outcome && outcome->anchors.empty()) return inquiry_.Accept({lead.hypothesis, *outcome});
    const Bench second = outcome ? inquiry_.NewBench(outcome->anchors, lead.hypothesis,
                                                     outcome->marks, bench.grid().size())
                                 : Bench(bench.grid(), base_, lead.hypothesis, {});
    if (std::optional<Explanation> found = OneMore(second, queues))
      return WithRivalsOf(lead.hypothesis.faults[0], *found, bench.grid());
    for (const Scored& pair : queues ? Leads(second, kQueuedLeads) : std::vector<Scored>{}) {
      if (pair.distance > second.prediction().distance - kQueuedDrop && pair.mended < kMostlyMended)
        continue;
      const FaultRef& added =
          pair.hypothesis.faults[pair.hypothesis.faults[0] == lead.hypothesis.faults[0] ? 1 : 0];
      leads_.insert(leads_.begin() + 1, {{{added}}});
    }
    return std::nullopt;
  }

  std::optional<Explanation> OneMore(const Bench& bench, bool with_slips) {
    constexpr int64_t kWorkOnSlips = 10 * kMillisecond;
    std::vector<FaultRef> faults = inquiry_.SimpleFaults(bench);
    fitted_ = faults;
    std::erase_if(fitted_, [&](const FaultRef& fault) {
      return fault->LosesPrecision() || std::ranges::count(inquiry_.catalogue(), fault) > 0;
    });
    if (std::optional<Explanation> found = inquiry_.Settle(bench, bench.Try(faults, false)))
      return found;
    faults = Fitted(bench, {FitFusedScales, FitScaleShift, FitValueTable});
    Append(fitted_, faults);
    Append(faults, inquiry_.Unwritten());
    const Model& model = bench.fitting().model;
    if (with_slips && model.depth == model.problem.k) {
      const Witnesses witnesses(model, inquiry_.bound(), bench.Suspects());
      Append(faults, Share(SiftSlips(witnesses, AlongK::kAll, kWorkOnSlips)));
    }
    return inquiry_.Settle(bench, bench.Try(faults, true));
  }

  // The faults that bring the bench's prediction nearest, best first, one of each kind and operand.
  std::vector<Scored> Leads(const Bench& bench, size_t most) const {
    constexpr double kLeastProgress = 0.015;  // that makes a fault a lead
    std::vector<FaultRef> faults = fitted_;
    Append(faults, inquiry_.catalogue());
    std::vector<Scored> scored = bench.Try(bench.Nearest(faults), true);
    // The distance ignores an overall factor, so a fault that is only a factor cannot lower it. The
    // share of mended cells therefore counts as progress too.
    const auto progress = [&](const Scored& x) {
      return bench.prediction().distance - x.distance + x.mended;
    };
    std::erase_if(scored, [&](const Scored& x) { return !(progress(x) > kLeastProgress); });
    std::ranges::stable_sort(scored, std::greater(), progress);
    std::vector<Scored> leads;
    for (const Scored& x : scored) {
      const auto alike = [&](const Scored& lead) {
        return lead.distance == x.distance && lead.misses == x.misses &&
               lead.hypothesis.Ids() == x.hypothesis.Ids();
      };
      if (leads.size() < most && std::ranges::none_of(leads, alike)) leads.push_back(x);
    }
    return leads;
  }

  // `found` is a pair that was reached from `lead`. Looks for a fault that does as well in the
  // lead's place, and prefers a fault from the catalogue to a fitted lead.
  Explanation WithRivalsOf(const FaultRef& lead, Explanation found, const Grid& grid) {
    const FaultRef& other = found.hypothesis.faults[found.hypothesis.faults[0] == lead ? 1 : 0];
    const Bench reverse(grid, base_, {{other}}, {});
    std::vector<FaultRef> rivals = Fitted(reverse, {FitPrecision});
    Append(rivals, inquiry_.catalogue());
    std::erase_if(rivals,
                  [&](const FaultRef& fault) { return fault->causes[0].id == lead->causes[0].id; });
    std::optional<Explanation> rival = inquiry_.Settle(reverse, reverse.Try(rivals, false));
    if (!rival) return found;
    if (std::ranges::count(inquiry_.catalogue(), lead) == 0) std::swap(found, *rival);
    if (found.IsRivalledBy(rival->hypothesis)) found.rivals.push_back(rival->hypothesis);
    return found;
  }

  Inquiry& inquiry_;
  const Model& base_;
  std::deque<Scored> leads_;
  std::vector<FaultRef> fitted_;  // on the latest bench
};

}  // namespace

std::optional<Explanation> FindPair(Inquiry& inquiry, const Bench& bench,
                                    std::optional<Hypothesis>& partial) {
  return PairSearch(inquiry).Run(bench, partial);
}

}  // namespace fpemu::diagnosis
