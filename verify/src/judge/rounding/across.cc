#include "judge/rounding/across.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "fpemu/formats/advice.h"
#include "text.h"

namespace fpemu::judge {
namespace {

using Test = Resemblance::Test;

// One output may be off by this many times the RMS error of the honest orders.
constexpr double kMostDeviations = 8;
// A long 13-bit sum errs in proportion to how far its running total strays, which is chance too.
// So its errors pass x deviations with a chance near exp(-1.3 x), far more often than Gaussians do.
constexpr int64_t kLongSum = 16384;
constexpr double kMostDeviationsOfLongSums = 14;

// How far beyond the measured orders an honest kernel may be, on average and in its worst output.
// f32 errors are so small that a wide margin hides nothing, and on inputs with few different values
// they point one way by chance, which a handful of orders measures only roughly.
struct Margins {
  double mean;
  double worst;
};

Margins MarginsOf(const Family& family) {
  if (family.kind == Family::Kind::kNearest) return {4, 4};
  return family.kind == Family::Kind::kTruncating ? Margins{2.5, 2} : Margins{1.5, 2};
}

double RootMeanSquare(const std::vector<double>& values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) /
                   std::max<double>(1, static_cast<double>(values.size())));
}

// For the sizes of errors around zero, this is `deviations` times their RMS. It is far less for
// errors that all lean by about the same amount.
double FarOut(std::vector<double> sizes, double deviations = kMostDeviations) {
  const double mean = MeanSize(sizes);
  const double around_zero = deviations * RootMeanSquare(sizes);
  for (double& size : sizes) size -= mean;
  return std::min(around_zero, mean + 1.5 * deviations * RootMeanSquare(sizes));
}

double LargestSize(const std::vector<double>& values) {
  double largest = 0;
  for (const double value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

// The larger of a cell's sum errors, after a gain is taken out, as a share of the typical total.
double RateOf(const Cell& cell, const PerBranch& errors, double gain) {
  double rate = 0;
  for (size_t branch = 0; branch < errors.size(); ++branch) {
    if (cell.totals[branch] > 0)
      rate = std::max(rate,
                      std::abs(errors[branch] - gain * cell.sums()[branch]) / cell.totals[branch]);
  }
  return rate;
}

// An order that overflows excuses nothing.
std::vector<SumErrors> FiniteErrors(const Specimen& specimen, const Family& family, int orders) {
  std::vector<SumErrors> all = family.run(specimen, orders);
  for (SumErrors& sums : all)
    std::ranges::replace_if(
        sums, [](const PerBranch& x) { return !std::isfinite(x[0] + x[1]); }, PerBranch{});
  return all;
}

// The excess that a prediction leaves: its sum of squares, and how many cells have any.
struct Leftover {
  double squares = 0;
  double cells = 0;

  explicit Leftover(const Observed& observed) {
    for (const double excess : observed.Excess()) {
      squares += excess * excess;
      cells += excess != 0 ? 1 : 0;
    }
  }
};

class Examination {
 public:
  Examination(const Specimen& specimen, const Observed& observed, const Family& family,
              const Measured& measured, const Floor& floor)
      : specimen_(specimen),
        observed_(observed),
        family_(family),
        measured_(measured),
        floor_(floor),
        per_gain_(PerGain(specimen)) {}

  Resemblance Run() {
    if (!family_.keeps_f32()) gain_ = observed_.Fit(per_gain_);
    result_.gain = gain_.best;
    const Observed rest = observed_.Less(gain_.best, per_gain_);
    SetLevel(rest);
    // A sum is at most twice its typical total, and a declared step may tip one rounding over.
    result_.rate =
        floor_.most + result_.level * measured_.rate + 2 * family_.half_ulp +
        std::min(gain_.range.high - gain_.range.low, result_.level * measured_.whole_rate);
    if (!HasHonestSpread(rest) || (leans() && !HasHonestLines(rest))) return result_;
    if (family_.kind == Family::Kind::kDeclared) result_.spread = SpreadAfterTheCast();
    if (!family_.keeps_f32() && !(HasHonestGain() && HasHonestOffset(rest))) return result_;
    if (leans() && !ScattersAsItLeans()) return result_;
    if (const auto lost = FindLostProduct(specimen_, observed_, measured_)) {
      Object(Test::kLostProduct, *lost);
    } else if (family_.kind == Family::Kind::kShortSums) {
      RequireLittleRoom();
    } else if (family_.keeps_f32() && family_.run && specimen_.has_few_sums()) {
      RequireKnownOrder();
    }
    return result_;
  }

 private:
  bool leans() const {
    return family_.kind == Family::Kind::kTruncating || family_.kind == Family::Kind::kShortSums;
  }

  double roundings() const { return static_cast<double>(family_.roundings); }

  bool Object(Test test, const std::string& objection) {
    result_.failed = test;
    result_.objection = objection;
    return false;
  }

  // Splitting K shrinks a truncating family's lean and its scatter alike. So a kernel that shows a
  // tenth of the lean may have a tenth of the scatter, with a margin, and no more.
  void SetLevel(const Observed& rest) {
    if (!leans()) return;
    constexpr int64_t kEnoughToSpareOne = 24;
    lean_ = (observed_.Misses() >= kEnoughToSpareOne ? observed_.WithoutWorst() : observed_)
                .Fit(measured_.lean);
    result_.level = std::clamp(2 * lean_.range.high, 0.0, 1.0);
    // Nor may one output err as the family does, where the kernel's other outputs err less.
    constexpr int64_t kManyCells = 256;
    const ByCell& scatter = measured_.scatter.front();
    if (!family_.keeps_f32() && specimen_.size() >= kManyCells && MeanSize(scatter) > 0)
      result_.level = std::min(result_.level, 1.1 * MeanSize(rest.Extent()) / MeanSize(scatter));
    if (specimen_.has_few_sums()) return;
    // Errors that are smaller than the output's last bit show in how many outputs they tip over.
    const double misses = Leftover(observed_).cells;
    const double most_misses = 1.5 * (misses + 4 * std::sqrt(misses) + 6);
    // Where most sums are exact, taking out the gain leaves a scatter in cells that had no error.
    while (std::min(observed_.ExpectedMisses(result_.level, scatter),
                    observed_.ExpectedMisses(result_.level, measured_.errors.front())) >
           most_misses)
      result_.level *= 0.9;
  }

  // Over all cells, and over the suspects alone, which a fault in a few outputs stands out in.
  bool HasHonestSpread(const Observed& rest) {
    const ByCell excess = rest.Excess();
    // The measured orders give equal sums equal errors, but atomics give each output its own.
    double honest = specimen_.equal_sums_scatter() ? family_.half_ulp * std::sqrt(roundings()) : 0;
    for (const bool only_suspects : {false, true}) {
      const auto chosen = [&](const ByCell& values) {
        ByCell some;
        for (size_t i = 0; i < values.size(); ++i) {
          if (!only_suspects || specimen_.cells()[i].suspect) some.push_back(values[i]);
        }
        return some;
      };
      for (const ByCell& scatter : measured_.scatter)
        honest = std::max(honest, MeanSize(chosen(scatter)));
      const ByCell own = chosen(excess);
      if (own.empty()) continue;
      const double usual = floor_.mean + result_.level * honest;
      const double limit = (floor_.mean + result_.level * honest * MarginsOf(family_).mean) *
                           (1 + 4 / std::sqrt(own.size()));
      // The bound itself comes later, with a second look at each output that breaks it.
      constexpr double kSurelyOutside = 4;
      if (MeanSize(own) <= limit && LargestSize(own) <= kSurelyOutside * result_.rate) continue;
      return Object(Test::kSpread,
                    fmt::format("the errors are {:.2g} times those of any honest arithmetic that "
                                "resembles the output",
                                std::max(MeanSize(own) / usual, LargestSize(own) / result_.rate)));
    }
    return true;
  }

  // The same in each row and each column, where a fault at a ragged edge stands out.
  bool HasHonestLines(const Observed& rest) {
    constexpr double kShortestLine = 16;
    const ByCell excess = rest.Excess();
    for (const int64_t Position::*axis : {&Position::row, &Position::column}) {
      for (const std::vector<size_t>& line : specimen_.Lines(axis)) {
        const auto total = [&](const ByCell& values) {
          double sum = 0;
          for (const size_t i : line) sum += std::abs(values[i]);
          return sum;
        };
        double honest = 0;
        for (const ByCell& scatter : measured_.scatter) honest = std::max(honest, total(scatter));
        const auto cells = static_cast<double>(line.size());
        const double usual = cells * floor_.mean + result_.level * honest;
        if (cells < kShortestLine || total(excess) <= usual * (1.5 + 5 / std::sqrt(cells)))
          continue;
        return Object(
            Test::kSpread,
            fmt::format("in one {}, the errors are {:.2g} times those of any honest "
                        "arithmetic that resembles the output",
                        axis == &Position::row ? "row" : "column", total(excess) / usual));
      }
    }
    return true;
  }

  double SpreadAfterTheCast() const {
    if (specimen_.has_few_sums()) return 1;  // a single error can have any size
    double least = HUGE_VAL;
    for (const ByCell& errors : measured_.errors)
      least = std::min(least, MeanSize(Observed(specimen_, errors).Excess()));
    return MeanSize(observed_.Excess()) / (floor_.mean + least);
  }

  // The gains of the measured orders, and as much again as they differ.
  Interval GainsOfOrders() const {
    const auto [least, most] = std::ranges::minmax(measured_.gains);
    // Where all outputs round alike, so does every order, and a declared step can go either way.
    const double step =
        family_.half_ulp * (specimen_.has_few_sums() ? std::max(2.0, roundings() / 4) : 1);
    const double margin = most - least + step + floor_.most;
    return {least - margin, most + margin};
  }

  bool HasHonestGain() {
    Interval honest = GainsOfOrders();
    if (leans()) honest = {1.25 * std::min(honest.low, 0.0), std::max(honest.high, 0.0)};
    // The gain is fitted to the outputs whose errors show through the cast, which may be few.
    if (leans() && !specimen_.has_few_sums()) {
      const double chance = 3 * MeanSize(measured_.scatter.front()) / MeanSize(per_gain_) /
                            std::sqrt(std::max(1.0, Leftover(observed_).cells));
      honest = {honest.low - chance, honest.high + chance};
    }
    return gain_.range.Overlaps(honest) ||
           Object(Test::kGain,
                  fmt::format(
                      "the sums are {:.5g} times the exact ones, where {} gives {:.5g} to {:.5g}",
                      1 + gain_.best, family_.name, 1 + honest.low, 1 + honest.high));
  }

  bool HasHonestOffset(const Observed& rest) {
    if (specimen_.has_few_sums()) return true;
    const ByCell ones(specimen_.size(), 1);
    double honest = floor_.mean;
    for (const ByCell& scatter : measured_.scatter) {
      honest = std::max(honest, 3 * std::abs(Projection(scatter, ones)) + 0.3 * MeanSize(scatter));
    }
    const FittedFactor offset = rest.Fit(ones);
    return offset.range.Overlaps({-honest, honest}) ||
           Object(Test::kOffset,
                  fmt::format(
                      "the outputs are too {} on average, as those of no honest arithmetic are",
                      offset.best > 0 ? "high" : "low"));
  }

  // A wrong factor can pass for a lean toward zero. But it leaves nothing else over, where a sum
  // that leans also scatters. It is looked for on the exact sums and on the family's first order.
  bool ScattersAsItLeans() {
    constexpr double kFewestTelling = 8;
    const double shrinkage = family_.keeps_f32() ? 100 : 25;
    const auto after_gain = [&](const Observed& errors) {
      return Leftover(errors.Less(errors.BestFactor(per_gain_), per_gain_));
    };
    for (const double first_order : {0, 1}) {
      const Observed own = observed_.Less(first_order, measured_.errors.front());
      const Leftover left = after_gain(own);
      const Leftover with_gain(own);
      if (with_gain.cells < kFewestTelling || with_gain.squares <= shrinkage * left.squares)
        continue;
      const double level = first_order == 1 ? 1 : std::clamp(lean_.best, 0.0, 1.0);
      const ByCell none(specimen_.size());
      const Leftover honest =
          after_gain(Observed(specimen_, Plus(none, level, measured_.errors.back()))
                         .Less(first_order, measured_.errors.front()));
      if (honest.cells < kFewestTelling || honest.squares <= shrinkage * left.squares) continue;
      return Object(
          Test::kPureGain,
          fmt::format("the sums are {:.6g} times {}, with none of the scatter that rounding has",
                      1 + own.BestFactor(per_gain_),
                      first_order == 1 ? "those of an honest kernel" : "the exact ones"));
    }
    return true;
  }

  static std::string TooFewFor13Bits() {
    return "The FP8 units of Ada and Hopper keep 13 bits, and these outputs are too few to tell "
           "their errors from a fault's. " +
           DeclareTheSplitOr("check more outputs");
  }

  // A kernel that sums in f32 but loses a few products has errors as large as a 13-bit sum's. It
  // takes a few dozen outputs to tell the two apart, and hundreds where both are mostly a factor.
  bool CouldBeLostProducts() const {
    constexpr double kLarge = 0.004;
    if (family_.is_declared_unit) return false;
    if (specimen_.size() < 64 && MeanSize(observed_.Excess()) > kLarge / 2 * MeanSize(per_gain_))
      return true;
    return specimen_.size() < 512 && specimen_.problem().out_format != kF32 &&
           std::abs(gain_.best) > kLarge;
  }

  // Where the products have one sign, a 13-bit sum loses a share that depends on how K is split,
  // and a wrong factor looks just the same. Only the share of a measured split then proves
  // anything.
  void RequireLittleRoom() {
    const double lean = LargestSize(measured_.gains);
    const bool scatters = lean * MeanSize(per_gain_) <= 2 * MeanSize(measured_.scatter.front());
    const bool few = specimen_.has_few_sums();
    if (!few && CouldBeLostProducts()) {
      Object(Test::kTooWide, TooFewFor13Bits());
      return;
    }
    if (scatters && !few && lean * result_.level < 0.01) return;
    // A factor this small hardly changes the output.
    const FloatFormat& output = specimen_.problem().out_format;
    if (!few && std::abs(gain_.best) <= HalfUlp(output) / 2) return;
    const bool as_measured = gain_.range.Overlaps(GainsOfOrders());
    // One of many splits will give any single 16-bit output.
    const bool by_chance = few && output != kF32 && std::abs(gain_.best) > HalfUlp(output);
    if (as_measured && !by_chance && (!few || !scatters)) return;
    const double step = 2.5 * HalfUlp(output == kF16 ? kF16 : kBf16);
    const Interval orders = GainsOfOrders();
    if (few && !scatters && !gain_.range.Overlaps({orders.low - step, orders.high + step})) {
      // All orders give the same sum, and no 16-bit step after it reaches this far.
      Object(Test::kGain, fmt::format("the sums are {:.5g} times the exact ones", 1 + gain_.best));
      return;
    }
    Object(
        Test::kTooWide,
        few ? TooFewFor13Bits()
            : fmt::format(
                  "The sums are {:.4g} times the exact ones. The FP8 units of Ada and Hopper keep "
                  "13 bits, and on these inputs lose up to {}, depending on how K is split. "
                  "{}",
                  1 + gain_.best, Percent(lean), DeclareTheSplitOr("use inputs of both signs")));
  }

  // Where all sums are alike, f32's errors all point one way, and can add up to whole products.
  // Errors of that size prove nothing, unless they are exactly those of the indices' order.
  void RequireKnownOrder() {
    const double half_a_product = 0.5 / static_cast<double>(specimen_.problem().k);
    const ByCell excess = observed_.Excess();
    const ByCell unexplained = observed_.Less(1, measured_.errors.front()).Excess();
    for (size_t i = 0; i < excess.size(); ++i) {
      if (std::abs(excess[i]) < std::max(floor_.most, half_a_product * std::abs(per_gain_[i])) ||
          std::abs(unexplained[i]) <= floor_.most) {
        continue;
      }
      Object(Test::kTooWide,
             "The sums are all alike, and are off by as much as some lost products or a long run "
             "of roundings would make them. " +
                 DeclareTheSplitOr("use inputs that vary"));
      return;
    }
  }

  const Specimen& specimen_;
  const Observed& observed_;
  const Family& family_;
  const Measured& measured_;
  const Floor& floor_;
  ByCell per_gain_;
  FittedFactor lean_;
  FittedFactor gain_;
  Resemblance result_;
};

}  // namespace

std::string DeclareTheSplitOr(std::string_view remedy) {
  return fmt::format("Declare {} and {}, or {}.", advice::Option(key::kUnit),
                     advice::Option(key::kKSlice), remedy);
}

Measured::Measured(const Specimen& specimen, const Family& family) : lean(specimen.size()) {
  if (!family.run) return;
  const ByCell per_gain = PerGain(specimen);
  std::vector<double> rates;
  std::vector<double> whole_rates;
  for (const SumErrors& sums : FiniteErrors(specimen, family, family.orders)) {
    ByCell& own = errors.emplace_back(specimen.size());
    for (size_t i = 0; i < own.size(); ++i) own[i] = specimen.ErrorOf(specimen.cells()[i], sums[i]);
    const double gain = gains.emplace_back(family.keeps_f32() ? 0 : Projection(own, per_gain));
    scatter.push_back(Plus(own, -gain, per_gain));
    lean = Plus(lean, 1.0 / family.orders, own);
    for (size_t i = 0; i < own.size(); ++i) {
      rates.push_back(RateOf(specimen.cells()[i], sums[i], gain));
      whole_rates.push_back(RateOf(specimen.cells()[i], sums[i], 0));
    }
  }
  const auto limit = [&](const std::vector<double>& all) {
    return std::max(MarginsOf(family).worst * LargestSize(all), FarOut(all));
  };
  rate = limit(rates);
  whole_rate = limit(whole_rates);
}

ByCell OwnRates(const Specimen& specimen, const Family& family, int orders, double gain) {
  const std::vector<SumErrors> errors = FiniteErrors(specimen, family, orders);
  const bool strays = family.kind == Family::Kind::kShortSums && specimen.problem().k >= kLongSum;
  ByCell limits(specimen.size());
  for (size_t i = 0; i < limits.size(); ++i) {
    std::vector<double> rates;
    rates.reserve(errors.size());
    for (const SumErrors& sums : errors)
      rates.push_back(RateOf(specimen.cells()[i], sums[i], gain));
    limits[i] = std::max(2 * LargestSize(rates), FarOut(rates));
    if (strays) limits[i] = std::max(limits[i], FarOut(rates, kMostDeviationsOfLongSums));
  }
  return limits;
}

bool HasOutlier(const Specimen& specimen, const Family& family, const Resemblance& resemblance,
                const Floor& floor, int64_t outputs) {
  constexpr int kOrders = 48;
  // Chance takes one of the outputs this far in fewer than one case of 10^4.
  const double deviations = 1.15 * std::sqrt(2 * std::log(1e4 * static_cast<double>(outputs)));
  const std::vector<SumErrors> orders = FiniteErrors(specimen, family, kOrders);
  ByCell largest;
  ByCell leans;
  ByCell scatters;  // as values of the output, not in scales
  for (size_t i = 0; i < specimen.cells().size(); ++i) {
    const Cell& cell = specimen.cells()[i];
    std::vector<double> errors;
    errors.reserve(orders.size());
    for (const SumErrors& sums : orders) errors.push_back(specimen.ErrorOf(cell, sums[i]));
    largest.push_back(LargestSize(errors));
    leans.push_back(std::reduce(errors.begin(), errors.end()) / kOrders);
    for (double& error : errors) error -= leans.back();
    scatters.push_back(RootMeanSquare(errors) * cell.scale);
  }
  // In a rare order, the running total of a small sum strays as far as those of the largest sums
  // do, and then errs as much: over 10 of its own deviations.
  const double shared = RootMeanSquare(scatters);
  const ByCell excess = Observed(specimen).Excess();
  for (size_t i = 0; i < excess.size(); ++i) {
    const double scatter = std::max(scatters[i], shared) / specimen.cells()[i].scale;
    const double limit = std::max(1.5 * largest[i], std::abs(leans[i]) + deviations * scatter);
    if (std::abs(excess[i]) > floor.most + resemblance.level * limit) return true;
  }
  return false;
}

Floor::Floor(const Problem& problem, const Settings& settings) {
  // Each of K additions errs by 0.42 half ulps of the running total, RMS. A few more are the
  // kernel's scaling, and the rounding of the exact sum itself.
  const double walk = HalfUlp(kF32) * (std::sqrt(problem.k) + 4);
  mean = 0.5 * walk;
  most = 4 * walk;
  // CDNA4 has no model. Its scaled FP8 instruction was seen to err by 68 * 2^-24 of the sum of the
  // products' sizes, at K = 128, which is 2^-16.5 of a typical total.
  const BlockFormat& a = problem.a.format;
  const BlockFormat& b = problem.branches.front().b.format;
  if (!settings.Has(key::kUnit) && a.item_bytes() == 1 && b.item_bytes() == 1 &&
      (a.element != kE2M1 || b.element != kE2M1)) {
    mean += 0x1p-17;
    most += 0x1p-15;
  }
}

Resemblance Compare(const Specimen& specimen, const Observed& observed, const Family& family,
                    const Measured& measured, const Floor& floor) {
  return Examination(specimen, observed, family, measured, floor).Run();
}

}  // namespace fpemu::judge
