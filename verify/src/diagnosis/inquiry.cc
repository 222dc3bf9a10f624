#include "diagnosis/inquiry.h"

#include <algorithm>
#include <cmath>

namespace fpemu::diagnosis {
namespace {

// The tolerance on the grid. It must pass the right fault whatever legitimate arithmetic the kernel
// uses. It can afford to be wide, since Confirm applies the real bound afterwards.
judge::Bound SiftingBound(const Model& model, double widest_rate) {
  constexpr int kOperandHalfUlps = 4;  // allowed for rounding the operands
  const std::optional<FloatFormat>& rounded = model.arithmetic.preparation.operand_format;
  return judge::Bound(model.epilogue(), model.problem.k)
      .WithRate(std::max(widest_rate, judge::WorstF32Rate(model.problem.k)) +
                kOperandHalfUlps * judge::HalfUlp(rounded.value_or(kF32)));
}

// An emulation costs about as much as a passing check. Small cases can afford many.
int64_t AffordableEmulations(const Problem& problem) {
  constexpr int64_t kFewest = 3;
  constexpr int64_t kMost = 24;
  constexpr double kProductsOfAll = 6e9;  // about a quarter of a second
  // Judging an output, or reading an element again, costs as much as this many products.
  constexpr double kPerOutput = 2000;
  constexpr double kPerElement = 100;
  const auto branches = static_cast<double>(problem.branches.size());
  const double each = static_cast<double>(problem.outputs()) * (branches * problem.k + kPerOutput) +
                      kPerElement * problem.batch * problem.k * (problem.m + branches * problem.n);
  return std::clamp(static_cast<int64_t>(kProductsOfAll / each), kFewest, kMost);
}

bool Holds(const Confirmation& outcome) {
  // Outputs that depend on bytes outside the tensors cannot refute a fault, so the more there
  // are, the more other outputs the fault must explain.
  constexpr int kFewestFresh = 4;
  constexpr int kUnknownPerFresh = 16;
  return outcome.failing == 0 &&
         (outcome.unknown == 0 ||
          outcome.fresh_and_known >=
              std::max<int64_t>(kFewestFresh, outcome.unknown / kUnknownPerFresh));
}

}  // namespace

std::vector<FaultRef> Fitted(const Bench& bench, std::initializer_list<Fit> families) {
  Faults faults;
  for (const Fit fit : families) fit(bench.fitting(), faults);
  return Share(faults);
}

Inquiry::Inquiry(const Case& input, const Siblings& siblings, judge::Comparison& comparison,
                 double widest_rate, Engine& engine, const Progress& progress)
    : comparison_(comparison),
      engine_(engine),
      progress_(progress),
      base_(input, siblings),
      bound_(SiftingBound(base_, widest_rate)),
      geometry_(comparison.problem(), comparison.marks()),
      scene_(SceneOf(comparison, base_, bound_, geometry_, used_)),
      emulations_left_(AffordableEmulations(base_.problem)) {
  Faults faults;
  AddSiblingAlphas(siblings, faults);
  Append(faults, Catalogue(base_));
  AddUndeclaredRecipes(comparison.drift(), base_, faults);
  catalogue_ = Share(faults);
}

const std::vector<FaultRef>& Inquiry::Unwritten() {
  if (!unwritten_) {
    Faults faults;
    AddUnwritten(comparison_, faults);
    unwritten_ = Share(faults);
  }
  return *unwritten_;
}

void Inquiry::Announce(std::string_view stage, double share) const {
  if (progress_) progress_(stage, share);
}

Bench Inquiry::NewBench(const std::vector<Position>& anchors, const Hypothesis& start,
                        std::span<const uint8_t> marks, int64_t cells) {
  const Grid grid = Grid::Around(comparison_.problem(), bound_, anchors, cells);
  scene_.Use(grid);
  return {grid, base_, start, marks};
}

std::vector<FaultRef> Inquiry::SimpleFaults(const Bench& bench) const {
  std::vector<FaultRef> faults = Fitted(bench, {FitPrecision});
  // Naming a misused alpha helps more than naming the factor that it amounts to, so the
  // catalogue's gain faults go before the fitted gain.
  const auto others = std::ranges::find_if(
      catalogue_, [](const FaultRef& fault) { return fault->aspects != kGain; });
  faults.insert(faults.end(), catalogue_.begin(), others);
  Append(faults, Fitted(bench, {FitGain}));
  faults.insert(faults.end(), others, catalogue_.end());
  Append(faults, Fitted(bench, {FitKRange}));
  return faults;
}

Confirmation Inquiry::Emulate(const Hypothesis& hypothesis, bool confined) {
  --emulations_left_;
  const Strikes strikes = [&](const Position& at) { return geometry_.Surrounds(at); };
  return Confirm(hypothesis.Apply(base_), confined ? strikes : Strikes(), comparison_, used_,
                 engine_, progress_);
}

// A small error that the hypothesis hardly reduces has been excused by a wide bound, not
// explained.
bool Inquiry::LeavesMuchOfASmallError(const Explanation& candidate) const {
  const Hypothesis& hypothesis = candidate.hypothesis;
  const Confirmation& outcome = candidate.outcome;
  constexpr double kSmall = 0.005;  // of the outputs' RMS
  const Drift& before = comparison_.drift();
  const bool finite =
      std::ranges::all_of(before.worst, [](const WorstOutput& x) { return std::isfinite(x.got); });
  if (!finite || before.rms_error > kSmall * before.rms_exact || outcome.unknown > 0 ||
      candidate.region || hypothesis.OnlyLosesPrecision() || hypothesis.Apply(base_).unwritten) {
    return false;
  }
  // A 16-bit output keeps the error of its cast, so there the wrong last bits are counted too.
  return comparison_.problem().out_format == kF32 ? outcome.rms_error > 0.2 * before.rms_error
                                                  : outcome.rms_error > 0.7 * before.rms_error &&
                                                        4 * outcome.misses > comparison_.inexact();
}

// Whether a hypothesis may hold only because the test was too weak to refute it.
bool Inquiry::IsDoubtful(const Explanation& candidate) const {
  const Hypothesis& hypothesis = candidate.hypothesis;
  const Confirmation& outcome = candidate.outcome;
  if (!std::ranges::all_of(hypothesis.faults, &Fault::provable)) return true;
  if (outcome.informative && !outcome.tight) return true;
  if (LeavesMuchOfASmallError(candidate)) return true;
  // One of two faults can excuse what the other leaves, just by reading out of bounds.
  if (hypothesis.faults.size() > 1 && outcome.unknown > 0) return true;
  // A handful of scales can be mistaken in many ways, all of which a second fault or a region
  // mends.
  constexpr int64_t kFewestScales = 24;
  constexpr uint32_t kOfScales = kScalesOfA | kScalesOfB | kScaleValues | kScaleIndex;
  for (const FaultRef& fault : hypothesis.faults) {
    const bool alone = hypothesis.faults.size() == 1 &&
                       ((!candidate.region && fault->bits <= Fault().bits) || fault->map);
    const Stored& scales = base_.operands[fault->causes[0].operand == "sfa" ? 0 : 1]->stored_scales;
    if (!alone && (fault->aspects & kOfScales) != 0 && scales.site() &&
        (scales.site()->items() <= kFewestScales || scales.columns() <= 2))
      return true;
  }
  // A rounded alpha is itself a small factor, so beside a wrong factor it only refines the fit.
  const std::vector<std::string> ids = hypothesis.Ids();
  if (std::ranges::count(ids, "alpha-rounding") > 0 && std::ranges::count(ids, "global-scale") > 0)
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

std::optional<Explanation> Inquiry::Accept(Explanation candidate) {
  constexpr size_t kMostRefuted = 4;
  if (!Holds(candidate.outcome)) {
    if (!candidate.region && refuted_.size() < kMostRefuted)
      refuted_.push_back(std::move(candidate));
    return std::nullopt;
  }
  // What lies outside a tensor is emulated as zero, so a rule that only leads there gives any
  // blank.
  for (FaultRef& fault : candidate.hypothesis.faults) {
    if (!fault->is_rule()) continue;
    if (candidate.outcome.mended_and_known == 0) return std::nullopt;
    if (fault->map || candidate.hypothesis.faults.size() > 1) continue;
    constexpr int64_t kBadOutputs = 64;
    Fault mapped = *fault;
    fault->add_map(base_, comparison_.Pick(judge::kOutOfBound, kBadOutputs), mapped);
    if (mapped.map || !mapped.doubt.empty())
      fault = std::make_shared<const Fault>(std::move(mapped));
  }
  candidate.doubtful = IsDoubtful(candidate);
  // Outputs that are all zero or NaN fit any fault that destroys them.
  if (!candidate.doubtful && candidate.outcome.informative) return candidate;
  // Among thousands of rules and pairs, some lead to zeros or out of the tensor.
  if (!candidate.outcome.informative &&
      (candidate.hypothesis.faults[0]->map || candidate.hypothesis.faults.size() > 1 ||
       candidate.outcome.unknown > 0))
    return std::nullopt;
  if (doubtful_ && candidate.Bits() < doubtful_->Bits()) std::swap(*doubtful_, candidate);
  if (!doubtful_) {
    doubtful_ = std::move(candidate);
  } else if (doubtful_->IsRivalledBy(candidate.hypothesis)) {
    doubtful_->rivals.push_back(candidate.hypothesis);
  }
  return std::nullopt;
}

std::optional<Explanation> Inquiry::Settle(const Bench& bench, std::vector<Scored> scored) {
  constexpr size_t kMostWeighed = 12;
  constexpr int kMostTries = 5;
  constexpr int kMissesPerRank = 4;  // so that a stray miss seldom changes the order
  std::erase_if(scored, [&](const Scored& x) {
    const auto same = [&](const Explanation& y) {
      return y.hypothesis.faults == x.hypothesis.faults;
    };
    return !x.Fits(bench.grid()) || std::ranges::any_of(refuted_, same) ||
           (doubtful_ && same(*doubtful_));
  });
  std::ranges::stable_sort(scored, {}, [](const Scored& x) {
    return std::pair(x.misses / kMissesPerRank, x.hypothesis.Bits());
  });
  std::vector<std::pair<int64_t, Explanation>> candidates;
  for (const Scored& x : std::span(scored).first(std::min(scored.size(), kMostWeighed))) {
    // A grid does not model lost precision, so it cannot say where that would spoil an output.
    const bool single = x.hypothesis.faults.size() == 1 &&
                        (x.hypothesis.faults[0]->aspects & (kPrecision | kAlphaPrecision)) == 0;
    candidates.emplace_back(
        x.misses / kMissesPerRank,
        Explanation{.hypothesis = x.hypothesis,
                    .region = single ? Confine(scene_, geometry_, x.hypothesis.Apply(base_))
                                     : std::nullopt});
  }
  std::ranges::stable_sort(candidates, {},
                           [](const auto& x) { return std::pair(x.first, x.second.Bits()); });

  std::optional<Explanation> found;
  int tries = 0;
  for (auto& [rank, candidate] : candidates) {
    if (found &&
        (!found->IsRivalledBy(candidate.hypothesis) || candidate.hypothesis.OnlyLosesPrecision()))
      continue;
    // A fault that needs a region is no rival to one that needs none.
    if (found && candidate.region && !found->region) continue;
    if (tries++ == kMostTries || (!found && !CanEmulate())) break;
    const bool emulates = CanEmulate();
    if (emulates) candidate.outcome = Emulate(candidate.hypothesis, candidate.region.has_value());
    if (!found) {
      found = Accept(std::move(candidate));
      if (found && found->hypothesis.OnlyLosesPrecision()) break;
    } else if (emulates
                   ? Holds(candidate.outcome) && candidate.outcome.unknown <= found->outcome.unknown
                   : rank == 0) {
      found->rivals.push_back(candidate.hypothesis);
    }
  }
  return found;
}

}  // namespace fpemu::diagnosis
