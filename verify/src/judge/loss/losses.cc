// Each candidate is emulated on the specimen and scored by how many bits of the outputs it misses.
#include "judge/loss/losses.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <set>

#include "fpemu/emu/host_steps.h"
#include "judge/candidates.h"
#include "judge/loss/narrow_paths.h"
#include "judge/rounding/observed.h"

namespace fpemu::judge {
namespace {

// In bits. A step must gain this much to be assumed, and a split of K that is not usual this much
// more.
constexpr double kPriceOfAStep = 2;
constexpr double kPriceOfAnOddSplit = 5;
// A fitted factor must gain this much to be preferred to a step.
constexpr double kPriceOfAFactor = 16;

// What the epilogue gets, by cell, if the kernel does `steps` before it.
struct Sums {
  Settings steps;
  int losses = 0;  // how many of the steps lose precision
  bool has_alpha = false;
  bool has_bias = false;
  std::vector<EpilogueInputs> inputs;
};

struct EpilogueSteps {
  Settings steps;
  Epilogue epilogue;
};

// One setting of the epilogue, and the values to try for it.
struct Choice {
  Key<FloatFormat> setting;
  std::vector<FloatFormat> formats;
  std::function<void(Epilogue&, const FloatFormat&)> apply;
};

std::function<void(Epilogue&, const FloatFormat&)> SetsIntermediate(
    FloatFormat Intermediates::*which) {
  return [which](Epilogue& epilogue, const FloatFormat& format) {
    Intermediates formats = epilogue.intermediates.value_or(Intermediates{});
    formats.*which = format;
    epilogue.intermediates = formats;
  };
}

// Rounding both branches is `product_dtype`, and that leaves nothing for either branch to round.
bool RoundsAProductTwice(const Epilogue& epilogue) {
  const Intermediates formats = epilogue.intermediates.value_or(Intermediates{});
  return epilogue.dual &&
         std::ranges::count(std::array{formats.product, formats.gate, formats.up}, kF32) < 2;
}

// Every combination of the steps that the case leaves open, with `narrow` as their format.
std::vector<EpilogueSteps> EpiloguesIn(const FloatFormat& narrow, const Epilogue& declared,
                                       const Sums& sums, const Settings& settings) {
  std::vector<FloatFormat> precisions = {narrow};
  if (narrow == kF16) precisions.push_back(kTf32);
  std::vector<Choice> choices;
  const bool something_follows = sums.has_bias || declared.dual || declared.activates;
  if (sums.has_alpha || !something_follows)
    choices.push_back({key::kSumDtype, precisions, SetsIntermediate(&Intermediates::sum)});
  if (sums.has_alpha) {
    choices.push_back(
        {key::kAlphaDtype, {kBf16, kF16, kTf32}, [](Epilogue& epilogue, const FloatFormat& format) {
           epilogue.alpha = format;
         }});
  }
  if (sums.has_alpha || something_follows)
    choices.push_back({key::kProductDtype, {narrow}, SetsIntermediate(&Intermediates::product)});
  if (declared.dual || (declared.activates && sums.has_bias))
    choices.push_back({key::kGateDtype, {narrow}, SetsIntermediate(&Intermediates::gate)});
  if (declared.dual) {
    choices.push_back({key::kUpDtype, {narrow}, SetsIntermediate(&Intermediates::up)});
    choices.push_back(
        {key::kActivationDtype, {narrow}, SetsIntermediate(&Intermediates::activation)});
  }
  if ((declared.dual || declared.activates) &&
      declared.activation.function == Activation::Function::kSigmoid)
    choices.push_back({key::kSigmoidDtype, {narrow}, SetsIntermediate(&Intermediates::sigmoid)});
  std::vector<EpilogueSteps> all = {{{}, declared}};
  for (const Choice& choice : choices) {
    if (settings.Get(choice.setting).value_or(kF32) != kF32) continue;
    for (size_t i = 0, count = all.size(); i < count; ++i) {
      for (const FloatFormat& format : choice.formats) {
        EpilogueSteps more = all[i];
        more.steps.Set(choice.setting, format);
        choice.apply(more.epilogue, format);
        if (!RoundsAProductTwice(more.epilogue)) all.push_back(more);
      }
    }
  }
  const bool may_truncate = declared.output != kF32 && declared.rounding == Rounding::kNearestEven;
  for (size_t i = 0, count = all.size(); may_truncate && i < count; ++i) {
    all.push_back(all[i]);
    all.back().steps.Set(key::kOutRounding, Rounding::kTowardZero);
    all.back().epilogue.rounding = Rounding::kTowardZero;
  }
  return all;
}

int WidestItem(const Problem& problem) {
  return std::max(problem.a.format.item_bytes(), problem.branches[0].b.format.item_bytes());
}

class LossSearch {
 public:
  LossSearch(const Specimen& specimen, const Settings& settings)
      : specimen_(specimen),
        problem_(specimen.problem()),
        settings_(settings),
        declared_(ArithmeticOf(settings)),
        epilogue_(specimen.bound().epilogue()),
        engine_(MakeCpuEngine()),
        order_(specimen.size()) {
    declared_.preparation = {};  // the specimen has been through it
    std::iota(order_.begin(), order_.end(), 0);
  }

  std::vector<Loss> Run(LossScope scope) {
    const std::vector<Sums> all =
        scope == LossScope::kAll ? AllSums() : std::vector{SumsAfter({}, 0, {})};
    for (const Sums& sums : all) {
      if (sums.losses == 0) SetBaseline(sums);
    }
    // The cells that the baseline misses tell most, so they come first.
    std::stable_partition(order_.begin(), order_.end(), [&](size_t i) { return baseline_[i] > 0; });
    if (baseline_[order_.front()] == 0) return {};
    for (const Sums& sums : all) TryEpilogues(sums);
    TryPaths();
    const double with_factor = CostOfAWrongFactor(all.front());
    // Where the sums are much alike, a wrong factor gives the same outputs as many a step does.
    // Outputs that share their sums count once.
    std::set<PerBranch> sums;
    for (const Cell& cell : specimen_.cells()) sums.insert(cell.sums());
    const double share = static_cast<double>(sums.size()) / specimen_.size();
    std::erase_if(found_, [&](const Scored& x) {
      return share * (x.cost - 1.1 * with_factor) > kPriceOfAFactor;
    });
    for (Scored& x : found_) {
      const double advantage = share * (with_factor - x.cost);
      x.loss.beats_a_factor = advantage >= kPriceOfAFactor / 2;
      if (specimen_.has_few_sums()) x.loss.evidence = std::min(x.loss.evidence, advantage);
    }
    constexpr size_t kMostProposed = 3;
    std::ranges::stable_sort(found_, {}, &Scored::price);
    std::vector<Loss> losses;
    for (size_t i = 0; i < found_.size() && losses.size() < kMostProposed; ++i) {
      const auto same = [&](const Loss& loss) {
        return loss.steps.values() == found_[i].loss.steps.values();
      };
      // After the best, only what scores about as well: a loss with a step more or less does not.
      const bool rivals = i == 0 || found_[i].cost <= 1.1 * found_[0].cost + kPriceOfAStep;
      if (!rivals || std::ranges::any_of(losses, same)) continue;
      losses.emplace_back(found_[i].loss).alternatives = AlternativesTo(found_[i]);
    }
    return losses;
  }

 private:
  struct Scored {
    Loss loss;
    double cost = 0;
    double price = 0;  // the cost, with the price of the loss's steps
  };

  // A loss with a step more that changes nothing is no alternative.
  std::vector<std::string> AlternativesTo(const Scored& chosen) const {
    std::vector<std::string> own;
    for (const Cause& cause : CausesOfLoss(problem_, chosen.loss.steps)) own.push_back(cause.id);
    std::set<std::string> ids;
    for (const Scored& other : found_) {
      if (other.cost > chosen.cost + kPriceOfAStep ||
          std::ranges::includes(other.loss.steps.values(), chosen.loss.steps.values())) {
        continue;
      }
      for (const Cause& cause : CausesOfLoss(problem_, other.loss.steps)) {
        if (std::ranges::count(own, cause.id) == 0) ids.insert(cause.id);
      }
    }
    return {ids.begin(), ids.end()};
  }

  // What the outputs cost if the sums are simply off by a factor, which is a fault and no loss.
  double CostOfAWrongFactor(const Sums& sums) const {
    double least = HUGE_VAL;
    for (const bool first_branch : {true, false}) {
      ByCell errors;
      for (const Cell& cell : specimen_.cells())
        errors.push_back((specimen_.Got(cell) - cell.value) / cell.scale);
      const ByCell per_gain = first_branch ? PerGain(specimen_) : PerGainOfUp(specimen_);
      const auto factor = static_cast<float>(1 + Projection(errors, per_gain));
      double cost = 0;
      for (size_t i = 0; i < errors.size(); ++i) {
        EpilogueInputs inputs = sums.inputs[i];
        if (first_branch) inputs.sum *= factor;
        inputs.sum2 *= factor;
        cost += Cost(i, epilogue_, inputs);
      }
      least = std::min(least, cost);
    }
    return least;
  }

  Sums SumsAfter(const Settings& steps, int losses, Arithmetic arithmetic) const {
    const Problem prepared = Prepared(problem_, ArithmeticOf(steps).preparation);
    Sums sums = {steps, losses, HasAlpha(prepared), prepared.bias.has_value()};
    if (arithmetic.path == Path{})
      arithmetic.path = {declared_.path.k_slice, declared_.path.k_ways};
    arithmetic.path.partial = declared_.path.partial;
    arithmetic.path.total = declared_.path.total;
    arithmetic.scales_slices = declared_.scales_slices;
    if (!TryPlan(prepared, arithmetic)) arithmetic = {};
    std::vector<std::vector<double>> totals;
    for (size_t branch = 0; branch < prepared.branches.size(); ++branch)
      totals.push_back(BareSums(prepared, branch, arithmetic, *engine_));
    for (const Cell& cell : specimen_.cells()) {
      const Position at = specimen_.PositionOf(cell);
      EpilogueInputs& inputs =
          sums.inputs.emplace_back(EpilogueInputsAt(prepared, at.batch, at.row, at.column));
      inputs.sum = static_cast<float>(totals.front()[cell.index]);
      inputs.sum2 = static_cast<float>(totals.back()[cell.index]);
    }
    return sums;
  }

  std::vector<Sums> AllSums() const {
    std::vector<Sums> all = {SumsAfter({}, 0, {})};
    if (problem_.acc)
      all.push_back(SumsAfter(Settings().Set(key::kAccIn, AccIn::kEpilogue), 0, {}));
    AddUnits(all);
    if (!settings_.Has(key::kOperandDtype) && !settings_.Has(key::kAlphaIn))
      AddRoundedOperands(all);
    return all;
  }

  // Units whose own errors would drown a 16-bit step, and units with an f16 accumulator.
  void AddUnits(std::vector<Sums>& all) const {
    for (const FloatFormat& accumulator : {kF32, kF16}) {
      const Arithmetic bare = {declared_.unit, declared_.widen_to, accumulator};
      const bool loses = accumulator != declared_.accumulator;
      if ((loses && accumulator == kF32) || !TryPlan(problem_, bare)) continue;
      for (const Candidate& unit : UnitCandidates(
               problem_, Settings(settings_).Set(key::kEpilogue, EpilogueForm::kFma), bare)) {
        if (!HasShortSums(unit.plan.datapath) || unit.plan.datapath.algorithm == Algorithm::kExact)
          continue;
        Arithmetic arithmetic = unit.arithmetic();
        all.push_back(SumsAfter(loses ? Settings().Set(key::kAccDtype, kF16) : Settings(),
                                loses ? 1 : 0, arithmetic));
        arithmetic.path.k_slice = kPromotion;
        if (!loses && !settings_.Has(key::kKSlice)) all.push_back(SumsAfter({}, 0, arithmetic));
      }
    }
  }

  void AddRoundedOperands(std::vector<Sums>& all) const {
    const int widest = WidestItem(problem_);
    const auto rounded_to = [](const FloatFormat& format) {
      return Settings().Set(key::kOperandDtype, format);
    };
    for (const Rounding rounding :
         {Rounding::kNearestEven, Rounding::kNearestAway, Rounding::kTowardZero}) {
      if (widest == 4)
        all.push_back(SumsAfter(rounded_to(kTf32).Set(key::kOperandRounding, rounding), 1, {}));
    }
    const float alpha = specimen_.cells().front().inputs.*AlphaOf(problem_, 0);
    for (const FloatFormat& format : {kBf16, kF16}) {
      if (widest > 1) all.push_back(SumsAfter(rounded_to(format), 1, {}));
      if (!CanFoldAlpha(problem_)) continue;
      Settings folded = rounded_to(format).Set(key::kAlphaIn, AlphaIn::kOperands);
      all.push_back(SumsAfter(folded, 1, {}));
      all.push_back(SumsAfter(Settings(folded).Set(key::kAlphaDtype, format), 2, {}));
      if (alpha > 0) all.push_back(SumsAfter(folded.Set(key::kAMultiplier, alpha), 1, {}));
    }
  }

  // How many of the output's bits the prediction misses.
  double Cost(size_t i, const Epilogue& epilogue, const EpilogueInputs& inputs) const {
    constexpr double kAllBits = 32;
    const Cell& cell = specimen_.cells()[i];
    const uint32_t code = Finish(epilogue, inputs);
    if (code == cell.code) return 0;
    const FloatFormat& format = epilogue.output;
    const double got = specimen_.Got(cell);
    const double last_bit = std::max(HalfUlp(format) * std::abs(got), HalfUlp(kF32) * cell.scale);
    const double bits = std::log2(1 + std::abs(Decode(format, code) - got) /
                                          std::max(last_bit, Decode(format, 1) / 2));
    return bits < kAllBits ? bits : kAllBits;
  }

  // The baseline is the nearest of the sums that lose nothing.
  void SetBaseline(const Sums& sums) {
    ByCell costs(order_.size());
    for (size_t i = 0; i < costs.size(); ++i) costs[i] = Cost(i, epilogue_, sums.inputs[i]);
    if (baseline_.empty() || MeanSize(costs) < MeanSize(baseline_)) baseline_ = costs;
  }

  // None if the candidate is no nearer than the baseline, which most show on their first cells.
  std::optional<Scored> Score(const Epilogue& epilogue, bool is_path,
                              const std::function<EpilogueInputs(size_t)>& inputs_of) const {
    double cost = 0;
    double baseline = 0;
    int64_t hits = 0;
    for (size_t done = 0; done < order_.size(); ++done) {
      const size_t i = order_[done];
      const double own = Cost(i, epilogue, inputs_of(i));
      cost += own;
      baseline += baseline_[i];
      hits += own == 0 ? 1 : 0;
      if (done >= (is_path ? 4 : 12) && cost > (is_path ? 0.7 : 0.9) * baseline + 2)
        return std::nullopt;
    }
    if (cost >= 0.9 * baseline) return std::nullopt;
    // A split of K is one of thousands, so it must come much nearer than a single step.
    const auto cells = static_cast<double>(order_.size());
    const bool reproduces =
        problem_.out_format == kF32
            ? baseline - cost >= (is_path ? 5 : 1.5) * cells
            : static_cast<double>(hits) >= 0.7 * cells && cost <= 0.35 * baseline;
    // In 16 bits, a cell that stays as it was tells something too.
    const double evidence = (baseline - cost) * (problem_.out_format == kF32 ? 1 : 1.5);
    return Scored{
        {{}, reproduces ? Loss::Proof::kReproduced : Loss::Proof::kNone, evidence}, cost, cost};
  }

  void TryEpilogues(const Sums& sums) {
    for (const FloatFormat& narrow : {kBf16, kF16}) {
      for (const EpilogueSteps& candidate : EpiloguesIn(narrow, epilogue_, sums, settings_)) {
        const auto steps = static_cast<double>(sums.losses + candidate.steps.values().size());
        if (steps == 0) continue;
        Epilogue epilogue = candidate.epilogue;
        epilogue.fused = declared_.fused_epilogue;
        std::optional<Scored> scored =
            Score(epilogue, false, [&](size_t i) { return sums.inputs[i]; });
        if (!scored) continue;
        scored->loss.steps = Settings(sums.steps).Update(candidate.steps);
        // By chance, a further step can mend an output or two, and a good part of many misses.
        const double by_chance =
            2 * MeanSize(baseline_) + std::min(0.75 * scored->cost, kPriceOfAFactor);
        scored->price += kPriceOfAStep * steps + by_chance * (steps - 1);
        // Within its range f16 rounds as TF32 does, and TF32 is far more common.
        if (scored->loss.steps.Get(key::kOperandDtype) == kF16 && WidestItem(problem_) == 4)
          scored->price += kPriceOfAStep + 0.05 * scored->cost;
        found_.push_back(*scored);
      }
    }
  }

  void TryPaths() {
    RunningSums sums(specimen_);
    for (const NarrowPath& narrow : NarrowPaths(problem_, settings_)) {
      std::optional<Scored> scored =
          Score(epilogue_, true, [&](size_t i) { return sums.Follow(narrow, i); });
      if (!scored || scored->loss.proof != Loss::Proof::kReproduced) continue;
      scored->loss.steps = narrow.Steps();
      scored->loss.usual = narrow.usual;
      scored->price += 2 * kPriceOfAStep + (narrow.usual ? 0 : kPriceOfAnOddSplit);
      found_.push_back(*scored);
    }
  }

  const Specimen& specimen_;
  const Problem& problem_;
  const Settings& settings_;
  Arithmetic declared_;
  Epilogue epilogue_;
  std::unique_ptr<Engine> engine_;
  std::vector<size_t> order_;  // of the cells
  ByCell baseline_;            // costs
  std::vector<Scored> found_;
};

}  // namespace

std::vector<Loss> ProposeLosses(const Specimen& specimen, const Settings& settings,
                                LossScope scope) {
  // A 16-bit total that stops growing can lose most of a sum. But no loss scatters the outputs this
  // far, in scales.
  constexpr double kWidestScatter = 0.05;
  if (specimen.size() == 0) return {};
  const Observed observed(specimen);
  const ByCell per_gain = PerGain(specimen);
  if (MeanSize(observed.Less(observed.BestFactor(per_gain), per_gain).Excess()) > kWidestScatter)
    return {};
  return LossSearch(specimen, settings).Run(scope);
}

}  // namespace fpemu::judge
