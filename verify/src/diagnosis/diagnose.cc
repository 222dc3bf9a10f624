// Searches for the fault behind the bad outputs: single faults first, then pairs. Candidates are
// sifted on a grid, a small sample of outputs (grid.h), and the survivors are emulated on the whole
// output. Anchors are the bad outputs that a grid is built around. A lead is a fault that explains
// part of the error, and so may be one of a pair.
#include "diagnosis/diagnose.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "diagnosis/explanation.h"
#include "diagnosis/findings.h"

namespace fpemu::diagnosis {
namespace {

constexpr int64_t kCells = 256;
constexpr int64_t kAnchors = 64;

template <typename T>
void Append(std::vector<T>& to, const std::vector<T>& more) {
  to.insert(to.end(), more.begin(), more.end());
}

std::vector<FaultRef> Fitted(const Bench& bench,
                             std::initializer_list<void (*)(const Fitting&, Faults&)> families) {
  Faults faults;
  for (const auto fit : families) fit(bench.fitting(), faults);
  return Share(faults);
}

// The tolerance on the grid. It must pass the right fault whatever legitimate arithmetic the kernel
// uses. It can afford to be wide, since Confirm applies the real bound afterwards.
judge::Bound SiftingBound(const Model& model, double widest_rate) {
  constexpr int kOperandHalfUlps = 4;  // allowed for rounding the operands
  const std::optional<FloatFormat>& rounded = model.arithmetic.preparation.operand_format;
  return judge::Bound(model.epilogue(), model.problem.k)
      .WithRate(std::max(widest_rate, judge::WorstF32Rate(model.problem.k)) +
                kOperandHalfUlps * judge::HalfUlp(rounded.value_or(kF32)));
}

// Whether the errors are large compared with the variation among the correct outputs.
bool IsScrambled(const Bench& bench) {
  constexpr double kScrambledShare = 0.01;  // of the variance of the correct outputs
  const Eigen::ArrayXd& right = bench.prediction().values;
  const double errors = (bench.grid().got() - right).square().sum();
  return !(errors < kScrambledShare * (right - right.mean()).square().sum());
}

class Detective {
 public:
  Detective(const Case& input, judge::Comparison& comparison, double widest_rate, Engine& engine,
            const Progress& progress)
      : input_(input),
        comparison_(comparison),
        engine_(engine),
        progress_(progress),
        base_(input),
        bound_(SiftingBound(base_, widest_rate)),
        anchors_(comparison.Pick(judge::kOutOfBound, kAnchors)) {}

  Diagnosis FindAny() {
    // No output is bad if an input file changed between two passes, which the caller then reports.
    if (anchors_.empty()) return {};
    catalogue_ = Share(Catalogue(input_, base_));
    Faults placed;
    AddRowOffsetFaults(comparison_, base_, placed);
    const Bench bench = NewBench(anchors_, {}, comparison_.marks());
    placed_ = Share(placed);
    std::optional<Explanation> found = OneMore(bench);
    // A fault that fitted the grid and failed elsewhere shows where the grid was blind.
    if (!found && !refuted_.empty()) {
      std::vector<Position> anchors = refuted_.front().outcome.anchors;
      Append(anchors, anchors_);
      std::ranges::sort(anchors);
      found = OneMore(NewBench(anchors, {}, comparison_.marks()));
    }
    if (!found) found = Two(bench);
    if (found || fallback_) return Conclude(found);

    Diagnosis diagnosis;
    if (std::optional<Cause> overflow = SuspectOffsetOverflow(comparison_, base_))
      diagnosis.causes.push_back(*overflow);
    AddSuspect(diagnosis);
    Investigate(comparison_, base_, bound_, diagnosis);
    return diagnosis;
  }

 private:
  static constexpr int kMostConfirmations = 24;
  static constexpr double kLeastProgress = 0.015;  // that makes a fault a lead
  static constexpr int kMissesPerRank = 4;         // so that a stray miss seldom changes the order

  Bench NewBench(const std::vector<Position>& anchors, const Hypothesis& start,
                 std::span<const uint8_t> marks) {
    used_.push_back(Grid::Around(comparison_.problem(), bound_, anchors, kCells));
    return {used_.back(), base_, start, marks};
  }

  Confirmation Emulate(const Hypothesis& hypothesis) {
    ++confirmations_;
    return Confirm(hypothesis.Apply(base_), comparison_, used_, engine_, progress_);
  }

  static bool Holds(const Confirmation& outcome) {
    // Outputs that depend on bytes outside the tensors cannot refute a fault, so the more there
    // are, the more other outputs the fault must explain.
    constexpr int kFewestFresh = 4;
    constexpr int kUnknownPerFresh = 16;
    return outcome.failing == 0 &&
           (outcome.unknown == 0 ||
            outcome.fresh_and_known >=
                std::max<int64_t>(kFewestFresh, outcome.unknown / kUnknownPerFresh));
  }

  // A small error that the hypothesis hardly reduces has been excused by a wide bound, not
  // explained.
  bool LeavesMuchOfASmallError(const Hypothesis& hypothesis, const Confirmation& outcome) const {
    constexpr double kSmall = 0.005;  // of the outputs' RMS
    const Drift& before = comparison_.drift();
    const bool finite = std::ranges::all_of(
        before.worst, [](const WorstOutput& x) { return std::isfinite(x.got); });
    if (!finite || before.rms_error > kSmall * before.rms_exact || outcome.unknown > 0 ||
        hypothesis.OnlyLosesPrecision() || hypothesis.Apply(base_).unwritten) {
      return false;
    }
    // A 16-bit output keeps the error of its cast, so there the wrong last bits are counted too.
    return comparison_.problem().out_format == kF32
               ? outcome.rms_error > 0.2 * before.rms_error
               : outcome.rms_error > 0.7 * before.rms_error &&
                     4 * outcome.misses > comparison_.inexact();
  }

  // Whether a hypothesis may hold only because the test was too weak to refute it.
  bool IsDoubtful(const Hypothesis& hypothesis, const Confirmation& outcome) const {
    if (!std::ranges::all_of(hypothesis.faults, &Fault::provable)) return true;
    if (outcome.informative && !outcome.tight) return true;
    if (LeavesMuchOfASmallError(hypothesis, outcome)) return true;
    // One of two faults can excuse what the other leaves, just by reading out of bounds.
    if (hypothesis.faults.size() > 1 && outcome.unknown > 0) return true;
    // A rounded alpha is itself a small factor, so beside a wrong factor it only refines the fit.
    const std::vector<std::string> ids = hypothesis.Ids();
    if (std::ranges::count(ids, "alpha-rounding") > 0 &&
        std::ranges::count(ids, "global-scale") > 0)
      return true;
    // A fitted parameter widens the bound by its own uncertainty, the slack, which can hide a small
    // second fault. In a 16-bit output that fault still shows as many wrong last bits.
    constexpr double kMostF32Slack = 1e-4;
    constexpr int kOutputsPerMiss = 10;
    const double slack = hypothesis.Apply(base_).slack;
    const Problem& problem = comparison_.problem();
    return problem.out_format == kF32
               ? slack > kMostF32Slack
               : slack > 0 && outcome.misses > problem.outputs() / kOutputsPerMiss;
  }

  // The first hypothesis that fits the grid and holds on the whole output. Fewer misses go first,
  // then the order of `scored`, which is simplest first. Later ones that hold become its rivals.
  std::optional<Explanation> Settle(const Bench& bench, std::vector<Scored> scored) {
    std::erase_if(scored, [&](const Scored& x) { return !x.Fits(bench.grid()); });
    std::ranges::stable_sort(scored, {}, [](const Scored& x) { return x.misses / kMissesPerRank; });
    constexpr int kMostTries = 5;
    constexpr int kMostRefuted = 4;
    std::optional<Explanation> found;
    int tries = 0;
    for (const Scored& candidate : scored) {
      const Hypothesis& hypothesis = candidate.hypothesis;
      const std::vector<std::string> ids = hypothesis.Ids();
      const auto is_new = [&](const std::string& id) {
        return std::ranges::count(found->hypothesis.Ids(), id) +
                   std::ranges::count(found->rivals, id) ==
               0;
      };
      if (found && (std::ranges::none_of(ids, is_new) || hypothesis.OnlyLosesPrecision())) continue;
      const auto same = [&](const Explanation& x) {
        return x.hypothesis.faults == hypothesis.faults;
      };
      if (std::ranges::any_of(refuted_, same)) continue;
      if (tries++ == kMostTries || confirmations_ >= kMostConfirmations) break;
      Confirmation outcome = Emulate(hypothesis);
      if (!Holds(outcome)) {
        if (!found && refuted_.size() < kMostRefuted)
          refuted_.push_back({hypothesis, std::move(outcome)});
      } else if (!found && IsDoubtful(hypothesis, outcome)) {
        if (!fallback_) fallback_ = {hypothesis, std::move(outcome), true};
      } else if (found) {
        std::ranges::copy_if(ids, std::back_inserter(found->rivals), is_new);
      } else {
        found = {hypothesis, std::move(outcome)};
        if (hypothesis.OnlyLosesPrecision()) break;
      }
    }
    return found;
  }

  // One more fault on top of the bench's starting point, the cheap and simple families first.
  std::optional<Explanation> OneMore(const Bench& bench) {
    if (progress_) progress_("trying known faults", 0);
    std::vector<FaultRef> faults = Fitted(bench, {FitPrecision});
    // Naming a misused alpha helps more than naming the factor that it amounts to, so the
    // catalogue's gain faults go before the fitted gain.
    const auto others = std::ranges::find_if(
        catalogue_, [](const FaultRef& fault) { return fault->aspects != kGain; });
    faults.insert(faults.end(), catalogue_.begin(), others);
    fitted_ = Fitted(bench, {FitGain});
    Append(faults, fitted_);
    faults.insert(faults.end(), others, catalogue_.end());
    Append(faults, placed_);
    const std::vector<FaultRef> ranges = Fitted(bench, {FitKRange});
    Append(faults, ranges);
    Append(fitted_, ranges);
    if (std::optional<Explanation> found = Settle(bench, bench.Try(faults, false))) return found;

    faults = Fitted(bench, {FitFusedScales, FitScaleShift, FitValueTable});
    Append(fitted_, faults);
    Append(faults, Unwritten());
    return Settle(bench, bench.Try(faults, true));
  }

  const std::vector<FaultRef>& Unwritten() {
    if (!unwritten_) {
      Faults faults;
      AddUnwritten(comparison_, faults);
      unwritten_ = Share(faults);
    }
    return *unwritten_;
  }

  // The faults that bring the bench's prediction nearest, best first, one of each kind and operand.
  std::vector<Scored> Leads(const Bench& bench, size_t most) {
    std::vector<FaultRef> faults = fitted_;
    Append(faults, catalogue_);
    Append(faults, placed_);
    std::vector<Scored> scored = bench.Try(faults, true);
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
    Append(rivals, catalogue_);
    Append(rivals, placed_);
    std::erase_if(rivals,
                  [&](const FaultRef& fault) { return fault->causes[0].id == lead->causes[0].id; });
    std::optional<Explanation> rival = Settle(reverse, reverse.Try(rivals, false));
    if (!rival) return found;
    const bool placed = std::ranges::any_of(rival->hypothesis.faults, [&](const FaultRef& fault) {
      return fault != other && std::ranges::count(placed_, fault) > 0;
    });
    if (!placed && std::ranges::count(catalogue_, lead) == 0) std::swap(found, *rival);
    for (const std::string& id : rival->hypothesis.Ids()) {
      if (std::ranges::count(found.hypothesis.Ids(), id) + std::ranges::count(found.rivals, id) ==
          0)
        found.rivals.push_back(id);
    }
    return found;
  }

  // Looks for a pair: takes each lead in turn, and searches for a second fault on top of it.
  std::optional<Explanation> Two(const Bench& bench) {
    constexpr int kMostLeads = 10;
    constexpr int kNearestLeads = 5;
    constexpr double kMostlyMended = 0.5;
    // Distances are logarithms: a drop of 1.2 makes the typical error about 3.3 times smaller.
    constexpr double kSuspectDrop = 1.2;
    // The first kRestartTurns leads each queue up to kRestartLeads second faults as new leads.
    constexpr int kRestartTurns = 3;
    constexpr int kRestartLeads = 2;
    constexpr double kRestartDrop = 0.1;
    fitted_ = Fitted(bench, {FitGain, FitKRange, FitFusedScales, FitScaleShift, FitValueTable});
    std::deque<Scored> leads;
    for (const Explanation& partial : refuted_) leads.push_back({partial.hypothesis, 0, 0, 1});
    const std::vector<Scored> nearest = Leads(bench, kNearestLeads);
    const auto others = std::ssize(leads);
    leads.insert(leads.end(), nearest.begin(), nearest.end());
    for (const FaultRef& fault : Unwritten())
      leads.insert(fault->provable ? leads.begin() + others : leads.end(), {{{fault}}, 0, 0, 1});
    if (!nearest.empty() && (nearest[0].mended > kMostlyMended ||
                             nearest[0].distance < bench.prediction().distance - kSuspectDrop))
      suspect_lead_ = nearest[0].hypothesis;
    std::vector<FaultRef> followed;
    for (int turn = 0; turn < kMostLeads && !leads.empty(); leads.pop_front()) {
      const Scored lead = leads.front();
      if (std::ranges::count(followed, lead.hypothesis.faults[0]) > 0) continue;
      followed.push_back(lead.hypothesis.faults[0]);
      if (progress_) progress_("trying pairs of faults", static_cast<double>(turn) / kMostLeads);
      ++turn;
      // Where the lead explains most of the grid, the second fault must be sought elsewhere.
      std::optional<Confirmation> outcome;
      if (lead.mended > kMostlyMended && confirmations_ < kMostConfirmations)
        outcome = Emulate(lead.hypothesis);
      if (outcome && outcome->anchors.empty()) {
        if (!Holds(*outcome)) continue;
        if (!IsDoubtful(lead.hypothesis, *outcome)) return Explanation{lead.hypothesis, *outcome};
        if (!fallback_) fallback_ = {lead.hypothesis, *outcome, true};
        continue;
      }
      const Bench second = outcome ? NewBench(outcome->anchors, lead.hypothesis, outcome->marks)
                                   : Bench(bench.grid(), base_, lead.hypothesis, {});
      if (std::optional<Explanation> found = OneMore(second))
        return WithRivalsOf(lead.hypothesis.faults[0], *found, bench.grid());
      // The lead was fitted with the second fault still in the data, so it may be inexact. Queue
      // the best second faults as leads of their own.
      for (const Scored& pair :
           turn <= kRestartTurns ? Leads(second, kRestartLeads) : std::vector<Scored>{}) {
        if (pair.distance > second.prediction().distance - kRestartDrop &&
            pair.mended < kMostlyMended)
          continue;
        const FaultRef& added =
            pair.hypothesis.faults[pair.hypothesis.faults[0] == lead.hypothesis.faults[0] ? 1 : 0];
        leads.insert(leads.begin() + 1, {{{added}}});
      }
    }
    // Two faults that each scramble the output leave no lead.
    if (!IsScrambled(bench)) return std::nullopt;
    std::vector<FaultRef> scramblers = catalogue_;
    std::erase_if(scramblers, [](const FaultRef& fault) { return fault->aspects > kBranches; });
    std::stable_partition(scramblers.begin(), scramblers.end(), std::mem_fn(&Fault::common));
    return Settle(bench, bench.TryPairs(scramblers));
  }

  void AddSuspect(Diagnosis& diagnosis) {
    if (!suspect_lead_ && !Unwritten().empty() && Unwritten()[0]->provable)
      suspect_lead_ = {Unwritten()};
    if (!suspect_lead_ || suspect_lead_->Ids().front().empty()) return;
    const int64_t bad = std::ranges::count_if(
        comparison_.marks(), [](uint8_t marks) { return (marks & judge::kOutOfBound) != 0; });
    Append(diagnosis.causes, Suspects(*suspect_lead_->faults[0], Emulate(*suspect_lead_), bad));
  }

  Diagnosis Conclude(const std::optional<Explanation>& found) const {
    return DiagnosisOf(input_, comparison_.problem().outputs(), found ? *found : *fallback_);
  }

  const Case& input_;
  judge::Comparison& comparison_;
  Engine& engine_;
  const Progress& progress_;
  Model base_;
  judge::Bound bound_;
  std::vector<Position> anchors_;
  std::vector<FaultRef> catalogue_;
  std::vector<FaultRef> placed_;  // found from where the bad outputs lie
  std::vector<FaultRef> fitted_;  // on the latest bench
  std::optional<std::vector<FaultRef>> unwritten_;
  std::vector<Grid> used_;
  std::vector<Explanation> refuted_;     // fitted a grid, but not the whole output
  std::optional<Explanation> fallback_;  // the first explanation that held but is doubtful
  std::optional<Hypothesis> suspect_lead_;
  int confirmations_ = 0;
};

}  // namespace

Diagnosis Diagnose(const Case& input, judge::Comparison& comparison, double widest_rate,
                   Engine& engine, const Progress& progress) {
  return Detective(input, comparison, widest_rate, engine, progress).FindAny();
}

}  // namespace fpemu::diagnosis
