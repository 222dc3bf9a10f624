#include "judge/hearing.h"

#include <fmt/core.h>

#include <cmath>

#include "fpemu/emu/host_steps.h"
#include "fpemu/emu/reference.h"
#include "judge/bad_input.h"
#include "judge/candidates.h"

namespace fpemu::judge {
namespace {

// The other values of the settings that are searched, but that change the problem itself.
std::vector<Settings> OpenPreparations(const Case& input, const Problem& problem) {
  const Settings& settings = input.settings;
  std::vector<Settings> open;
  if (problem.acc && !settings.Has(key::kAccIn))
    open.push_back(Settings().Set(key::kAccIn, AccIn::kEpilogue));
  if (!settings.Has(key::kScaleOrder) && !settings.Has(key::kOperandDtype) &&
      CanScaleInUnit(problem))
    open.push_back(Settings().Set(key::kScaleOrder, ScaleOrder::kUnit));
  if (settings.Has(key::kOperandRounding)) return open;
  // Rounding any other format but to nearest is a loss of its own.
  const bool is_tf32 = settings.Get(key::kOperandDtype) == kTf32;
  if (!is_tf32 && settings.Get(key::kAFormat) != Unscaled(kTf32) &&
      settings.Get(key::kBFormat) != Unscaled(kTf32))
    return open;
  for (const Rounding rounding :
       {is_tf32 ? Rounding::kTowardZero : Rounding::kNearestEven, Rounding::kNearestAway})
    open.push_back(Settings().Set(key::kOperandRounding, rounding));
  return open;
}

// f16 cannot hold every e8m0 scale. A kernel that widens to it unannounced answers for what is
// lost.
bool MayLoseScales(const Case& input, const Problem& problem, const Arithmetic& arithmetic) {
  return arithmetic.widen_to == kF16 && !input.settings.Has(key::kWidenTo) &&
         (problem.a.format.scale == kE8M0 || problem.branches.front().b.format.scale == kE8M0);
}

// Where the products have one sign, each split of a 13-bit sum loses its own share. So one of the
// hundreds that are searched can reproduce a few 16-bit outputs that only have a wrong factor.
// On constant inputs there is one output to match, which even the few units can hit by chance.
bool CouldBeAFactor(const Comparison& comparison, const Settings& settings,
                    const Arithmetic& declared, const Arithmetic& found) {
  constexpr int64_t kOutputs = 1024;
  if (!HasShortSums(MakePlan(comparison.problem(), found).datapath)) return false;
  const bool searched_path =
      found.path != declared.path && found.path != Path{.k_slice = kPromotion};
  const Drift& drift = comparison.drift();
  const bool one_short_sum = !settings.Has(key::kUnit) && comparison.card() == nullptr &&
                             comparison.problem().out_format != kF32 &&
                             comparison.DistinctInexact(2) < 2 &&
                             std::abs(drift.bias) > kProvenGain / 4 * drift.rms_exact;
  return one_short_sum || (searched_path && FactorExplains(SpecimenOf(comparison, {}, kOutputs)));
}

// Whether `differs` holds for some finite output. As a rule the first output settles it. Of an
// output on a device, the host has only the search's sample.
template <typename Differs>
bool SomeOutput(const Comparison& comparison, const Sample* sample, const Differs& differs) {
  const bool sampled = comparison.resident() != nullptr && sample != nullptr;
  const Problem& problem = sampled ? sample->problem() : comparison.problem();
  for (int64_t i = 0; i < problem.outputs(); ++i) {
    const Position at = sampled ? sample->At(i) : comparison.PositionOf(i);
    const double got = Decode(problem.out_format, OutputAt(problem, at));
    if (std::isfinite(got) && differs(problem, at, got)) return true;
  }
  comparison.RequireOnHost();
  return false;
}

}  // namespace

bool LeavesShareOpen(const Preparation& preparation) {
  return preparation.folds_alpha && !preparation.a_multiplier;
}

std::unique_ptr<Hearing> Hearing::Of(const Case& input, Engine& engine, const Progress& progress,
                                     const SearchOptions& search) {
  return Of(input, Resolve(input), engine, progress, search);
}

std::unique_ptr<Hearing> Hearing::Of(const Case& input, const Problem& problem, Engine& engine,
                                     const Progress& progress, const SearchOptions& search) {
  if (!problem.out) FailMissingTensor(input, "out");
  std::unique_ptr<Hearing> best(new Hearing(input, problem, false, engine, progress, search));
  if (best->outcome_ == Outcome::kBitExact) return best;
  const auto consider = [&](const Settings& more, bool any_share) {
    if (best->outcome_ == Outcome::kBitExact) return;
    const Case other = {input.tensors, Settings(input.settings).Update(more)};
    std::unique_ptr<Hearing> hearing(
        new Hearing(other, problem, any_share, engine, progress, search));
    // A failure is shown against the wider of the two, so that its marks are the fault's alone.
    if (hearing->outcome_ < best->outcome_ || (any_share && hearing->outcome_ == best->outcome_))
      best = std::move(hearing);
  };
  for (const Settings& more : OpenPreparations(input, problem)) consider(more, false);
  if (LeavesShareOpen(best->preparation_) && HasAlpha(problem) && !best->passes())
    consider({}, true);
  return best;
}

Hearing::Hearing(const Case& input, const Problem& problem, bool any_share, Engine& engine,
                 const Progress& progress, const SearchOptions& search)
    : input_(input),
      preparation_(ArithmeticOf(input).preparation),
      comparison_(any_share ? problem : Prepared(problem, preparation_), ArithmeticOf(input),
                  engine, progress) {
  Decide(ArithmeticOf(input), any_share, search);
  if (passes()) RequireProof();
}

void Hearing::Decide(Arithmetic declared, bool any_share, const SearchOptions& search) {
  if (any_share) {
    found_ = {{comparison_.exact()}, comparison_.inexact()};
  } else {
    declared.preparation = {};
    found_ = Search(comparison_, input_.settings, declared, search);
  }
  if (comparison_.telling() == 0 && comparison_.inexact() == 0) {
    const std::optional<Cause> bad = FindBadInput(problem());
    reason_ = fmt::format(
        "each of its {} outputs is zero, NaN or infinite by its inputs alone. {}",
        problem().outputs(),
        bad ? bad->text
            : "Check that the inputs were filled and that the output's dtype can hold the result, "
              "or make inputs with `fpemu generate`.");
    return;
  }
  const Arithmetic& nearest = found_.best.arithmetic;
  const bool may_lose_scales = MayLoseScales(input_, problem(), nearest);
  const bool reproduced = found_.misses == 0 && found_.proven &&
                          !CouldBeAFactor(comparison_, input_.settings, declared, nearest);
  outcome_ = Outcome::kBitExact;
  if (reproduced && !may_lose_scales) return;

  comparison_.RequireOnHost();
  if (nearest != comparison_.exact() && !may_lose_scales) options_.nearest = nearest;
  judgement_ = JudgeRounding(comparison_, input_.settings, declared, options_);
  if (judgement_->outcome == Judgement::Outcome::kDishonest) {
    outcome_ = Outcome::kFailed;
  } else if (judgement_->outcome == Judgement::Outcome::kUndecided) {
    outcome_ = Outcome::kUndecided;
    reason_ = "a gain of 2% on every output could pass. " + judgement_->reason;
  } else if (!reproduced) {
    outcome_ = Outcome::kRounding;
  }
}

// A declared arithmetic may overflow, or flush the products away. Reproducing that proves nothing.
void Hearing::RequireProof() {
  const Epilogue& epilogue = comparison_.epilogue();
  const FloatFormat& format = epilogue.output;
  const auto shows_gain = [&](const Problem& /*problem*/, const Position& /*at*/, double got) {
    return Decode(format, Encode(format, got * (1 + kProvenGain))) != got;
  };
  const auto shows_products = [&](const Problem& own, const Position& at, double got) {
    EpilogueInputs inputs = EpilogueInputsAt(own, at.batch, at.row, at.column);
    inputs.sum = AccAt(own, at);
    return Decode(format, Finish(epilogue, inputs)) != got;
  };
  if (!SomeOutput(comparison_, found_.sample.get(), shows_gain)) {
    reason_ = fmt::format(
        "{} makes every output zero, NaN, infinite or too small to show a gain of 2%. Check the "
        "settings, or use inputs and an alpha that keep the sums in range.",
        Describe(found_.best.arithmetic));
  } else if (!SomeOutput(comparison_, found_.sample.get(), shows_products)) {
    reason_ =
        "the products are too small to change any output, which the bias or \"acc\" alone would "
        "give. Use larger inputs, or smaller addends.";
  } else {
    return;
  }
  outcome_ = Outcome::kUndecided;
}

}  // namespace fpemu::judge
