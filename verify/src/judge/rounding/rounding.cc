#include "judge/rounding/rounding.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "fpemu/emu/random.h"
#include "judge/rounding/across.h"

namespace fpemu::judge {
namespace {

Bound BaseBound(const Comparison& comparison, const RoundingOptions& options) {
  return Bound(comparison.epilogue(), comparison.problem().k)
      .With(comparison.epilogue(), options.slack);
}

class RoundingJudge {
 public:
  RoundingJudge(Comparison& comparison, const Settings& settings, const RoundingOptions& options,
                int64_t specimen_outputs)
      : comparison_(comparison),
        settings_(settings),
        options_(options),
        specimen_(SpecimenOf(comparison, options, specimen_outputs)),
        observed_(specimen_),
        floor_(comparison.problem(), settings),
        result_{.bound = specimen_.bound()} {}

  Judgement Run(const Arithmetic& declared) {
    for (const Family& family : Families(declared)) {
      if (!IsHopeless(family) && Fits(family)) return result_;
    }
    MarkBadOutputs();
    return result_;
  }

  // None unless some outputs are so far beyond every family that no larger specimen could excuse
  // them.
  std::optional<Judgement> Condemn(const Arithmetic& declared) {
    constexpr double kFarBeyond = 4;
    constexpr int64_t kFewestOutputs = 4;
    const ByCell excess = observed_.Excess();
    const auto some_beyond = [&](double rate) {
      return std::ranges::count_if(excess, [&](double own) {
               return std::abs(own) > kFarBeyond * rate;
             }) >= kFewestOutputs;
    };
    if (specimen_.has_few_sums() || !some_beyond(floor_.most)) return std::nullopt;
    for (const Family& family : Families(declared)) {
      if (!IsHopeless(family)) Widen(family, Measured(specimen_, family));
      if (!some_beyond(result_.widest_rate)) return std::nullopt;
    }
    MarkByWidestBound();
    return result_.broken.out_of_bound > 0 ? std::optional(result_) : std::nullopt;
  }

 private:
  std::vector<Family> Families(const Arithmetic& declared) const {
    // Among hundreds of paths, one comes near to any output that is too small by a factor. That is
    // no evidence, unless the outputs vary and have enough bits to show more than the factor.
    // A factor that is a good part of kProvenGain needs a path that reproduces every output.
    const bool narrow = declared.path.partial != kF32 || declared.path.total != kF32;
    const bool telling = !specimen_.has_few_sums() && !FactorExplains(specimen_) &&
                         std::abs(observed_.BestFactor(PerGain(specimen_))) < kProvenGain / 4;
    return HonestFamilies(specimen_, settings_, declared,
                          narrow || telling ? options_.nearest : std::nullopt);
  }

  // Plain truncation is the widest f32 family, and is measured before the units. Where even the
  // mean error breaks its bound, it is enough to mark the bad outputs by.
  bool IsHopeless(const Family& family) const {
    return family.keeps_f32() && family.is_unit && !settings_.Has(key::kUnit) &&
           MeanSize(observed_.Excess()) >
               std::min(WorstF32Rate(specimen_.problem().k) + floor_.mean, result_.widest_rate);
  }

  void Widen(const Family& family, const Measured& measured) {
    const double widest = floor_.most + measured.whole_rate + 2 * family.half_ulp;
    if (widest < result_.widest_rate) return;
    result_.widest_rate = widest;
    widest_name_ = family.name;
  }

  bool Fits(const Family& family) {
    const Measured measured(specimen_, family);
    Widen(family, measured);
    const Resemblance resemblance = Compare(specimen_, observed_, family, measured, floor_);
    if (resemblance.failed != Resemblance::Test::kPassed) {
      if (!closest_ || resemblance.failed >= closest_->failed) closest_ = resemblance;
      return false;
    }
    if (!HoldsEverywhere(family, resemblance) || !WorstAreHonest(family, resemblance)) return false;
    result_.outcome = Judgement::Outcome::kHonest;
    result_.kind = family.kind;
    result_.spread = resemblance.spread;
    for (const double factor : {1 + kProvenGain, 1 - kProvenGain}) {
      if (Compare(specimen_, Observed(specimen_, factor), family, measured, floor_).failed !=
          Resemblance::Test::kPassed) {
        continue;
      }
      result_.outcome = Judgement::Outcome::kUndecided;
      result_.reason =
          family.keeps_f32()
              ? "The outputs are lost in the rounding of their sums or of their dtype. Use "
                "inputs whose products do not cancel, and an alpha that keeps the outputs in range."
              : fmt::format("That much can be lost by {}. {}", family.name,
                            DeclareTheSplitOr("check more outputs"));
    }
    return true;
  }

  uint8_t excused() const { return options_.nearest ? kReproduced : 0; }

  void Apply(const Bound& bound, const std::string& name, uint8_t excused,
             std::optional<double> total_per_root = std::nullopt) {
    result_.bound = bound;
    result_.bound_name = "that of " + name;
    result_.broken = ApplyBound(comparison_, bound, excused, total_per_root);
  }

  // The specimen may have missed the outputs whose honest errors are largest. So outputs that break
  // its bound are measured themselves, and the bound widens to what they honestly need.
  bool HoldsEverywhere(const Family& family, const Resemblance& resemblance) {
    constexpr int kMostRounds = 4;
    double rate = resemblance.rate;
    for (int round = 0; round < kMostRounds; ++round) {
      if (result_.broken.out_of_bound > 0) {
        const std::optional<double> needed = RateOfSuspects(family, resemblance, rate);
        if (!needed) return false;
        rate = std::max(*needed, round == 0 ? rate : 1.25 * rate);
      }
      Apply(specimen_.bound().WithRate(rate, resemblance.gain), family.name, excused());
      if (result_.broken.out_of_bound == 0) return true;
    }
    return false;
  }

  // One rate for all outputs leaves most of them more room than they need, and with 13-bit sums
  // that room is wide. So the outputs with the largest errors are measured on their own.
  bool WorstAreHonest(const Family& family, const Resemblance& resemblance) {
    if (family.kind != Family::Kind::kShortSums || specimen_.has_few_sums()) return true;
    std::vector<Position> anchors;
    for (const WorstOutput& worst : comparison_.drift().worst) anchors.push_back(worst.at);
    const Problem& problem = comparison_.problem();
    const Specimen worst(problem, SelectAround(problem, anchors, 25), specimen_.bound(),
                         [&](const Position& at) -> uint8_t {
                           const bool counts =
                               std::ranges::count(anchors, at) > 0 &&
                               (comparison_.MarksAt(at) & (kIgnored | excused())) == 0;
                           return counts ? 0 : kIgnored;
                         });
    if (!HasOutlier(worst, family, resemblance, floor_, problem.outputs())) return true;
    // The bound narrows until the outlier is marked.
    constexpr int kMostRounds = 32;
    for (int round = 0; round < kMostRounds && result_.broken.out_of_bound == 0; ++round) {
      Apply(result_.bound.WithRate(0.8 * result_.bound.rate(), resemblance.gain), family.name,
            excused());
    }
    return result_.broken.out_of_bound == 0;
  }

  // None if some output that is marked kOutOfBound is beyond its own honest errors too.
  std::optional<double> RateOfSuspects(const Family& family, const Resemblance& resemblance,
                                       double rate) const {
    constexpr int kOrders = 16;
    constexpr int64_t kSuspects = 12;
    std::vector<Position> anchors;
    for (const WorstOutput& worst : result_.broken.worst) {
      if (!std::isfinite(worst.got)) return std::nullopt;
      anchors.push_back(worst.at);
    }
    for (const Position& at : comparison_.Pick(kOutOfBound, kSuspects)) anchors.push_back(at);
    const Problem& problem = comparison_.problem();
    const Specimen suspects(problem, SelectAround(problem, anchors, 256), specimen_.bound(),
                            [&](const Position& at) -> uint8_t {
                              const uint8_t marks = comparison_.MarksAt(at);
                              return (marks & kOutOfBound) != 0 ? marks : uint8_t{kIgnored};
                            });
    if (suspects.size() == 0 || !family.run) return std::nullopt;
    const ByCell excess = Observed(suspects).Less(resemblance.gain, PerGain(suspects)).Excess();
    const ByCell own = OwnRates(suspects, family, kOrders, resemblance.gain);
    double needed = 0;
    for (size_t i = 0; i < excess.size(); ++i) {
      const double limit = floor_.most + resemblance.level * own[i];
      if (std::abs(excess[i]) > std::max(rate, limit)) return std::nullopt;
      needed = std::max(needed, limit);
    }
    return needed;
  }

  // Measuring the running totals of every output costs several emulations. Where a good part of a
  // large output fails even with the largest totals that the specimen suggests, that is enough.
  void MarkByWidestBound() {
    constexpr int64_t kManyProducts = int64_t{1} << 31;
    constexpr int64_t kOutputsPerBad = 16;
    const Problem& problem = comparison_.problem();
    const Bound bound = specimen_.bound().WithRate(result_.widest_rate);
    if (comparison_.inexact() > kManyProducts / problem.k && specimen_.size() > 0) {
      Apply(bound, widest_name_, excused(), specimen_.LargestTotalPerRoot());
      if (result_.broken.out_of_bound * kOutputsPerBad >= comparison_.inexact()) return;
    }
    Apply(bound, widest_name_, excused());
  }

  // By the first of these that some output breaks: the bound of the family that the specimen fits,
  // the widest of all, and that of f32. In the last case the errors are wrong only as a whole.
  void MarkBadOutputs() {
    if (result_.broken.out_of_bound > 0) return;
    const Bound& base = specimen_.bound();
    MarkByWidestBound();
    if (result_.broken.out_of_bound > 0) return;
    result_.reason = closest_.value().objection;
    if (closest_.value().failed == Resemblance::Test::kTooWide)
      result_.outcome = Judgement::Outcome::kUndecided;
    Apply(base.WithRate(floor_.most), "f32 additions that round to nearest", excused());
    if (result_.broken.out_of_bound == 0) Apply(base, "the exact sum", 0);
  }

  Comparison& comparison_;
  const Settings& settings_;
  const RoundingOptions& options_;
  Specimen specimen_;
  Observed observed_;
  Floor floor_;
  Judgement result_;
  std::string widest_name_;
  std::optional<Resemblance> closest_;  // of the families that the specimen does not fit
};

}  // namespace

Specimen SpecimenOf(const Comparison& comparison, const RoundingOptions& options, int64_t outputs) {
  constexpr int64_t kAnchors = 64;
  comparison.RequireOnHost();
  std::vector<Position> anchors = options.nearest ? comparison.Pick(kReproduced, kAnchors, false)
                                                  : comparison.Pick(kInexact, kAnchors);
  // Picks come in the order of the outputs, and only the first ones may find room.
  Random random(0, 0);
  for (size_t i = anchors.size(); i > 1; --i) std::swap(anchors[i - 1], anchors[random.Next() % i]);
  const Problem& problem = comparison.problem();
  return {problem, SelectAround(problem, anchors, outputs), BaseBound(comparison, options),
          [&](const Position& at) {
            const uint8_t marks = comparison.MarksAt(at);
            const bool missed =
                options.nearest ? (marks & kReproduced) == 0 : (marks & kInexact) != 0;
            return static_cast<uint8_t>((marks & kIgnored) | (missed ? kOutOfBound : 0));
          }};
}

bool FactorExplains(const Specimen& specimen) {
  const Observed observed(specimen);
  const ByCell per_gain = PerGain(specimen);
  return std::abs(observed.BestFactor(per_gain)) > HalfUlp(specimen.problem().out_format) / 2 &&
         observed.MissesAfter(per_gain) <= 2;
}

Judgement JudgeRounding(Comparison& comparison, const Settings& settings,
                        const Arithmetic& declared, const RoundingOptions& options) {
  // A small specimen is enough to show a gross error.
  constexpr int64_t kOutputsAtAGlance = 100;
  constexpr int64_t kOutputs = 1024;
  const Drift& drift = comparison.drift();
  if (drift.max_error > kProvenGain * drift.rms_exact) {
    if (auto judgement =
            RoundingJudge(comparison, settings, options, kOutputsAtAGlance).Condemn(declared))
      return *judgement;
  }
  return RoundingJudge(comparison, settings, options, kOutputs).Run(declared);
}

}  // namespace fpemu::judge
