#include "quantizer/stochastic.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "fpemu/verify/verify.h"
#include "text.h"

namespace fpemu::quantizer {

void StochasticTest::Add(double y, uint32_t code) {
  constexpr double kFewUlps = 0x1p-21;  // by which the kernel's own y may differ
  if (!std::isfinite(y)) return;
  const auto neighbour = [&](double size, Rounding rounding) {
    return Decode(element_, Encode(element_, size, rounding, Overflow::kSaturate));
  };
  const double size = std::abs(y);
  const double got = std::signbit(y) ? -Decode(element_, code) : Decode(element_, code);
  const double below = neighbour(size, Rounding::kTowardZero);
  const double above = neighbour(size, Rounding::kAwayFromZero);
  if (!(neighbour(size * (1 - kFewUlps), Rounding::kTowardZero) <= got &&
        got <= neighbour(size * (1 + kFewUlps), Rounding::kAwayFromZero))) {
    ++strays_;
  }
  if (below == above) return;
  const double place = (size - below) / (above - below);
  Bin& bin = bins_[static_cast<size_t>(place * kPlaces) + (y < 0 ? kPlaces : 0)];
  bin.surplus += (got >= above ? 1 : 0) - place;
  bin.variance += place * (1 - place);
  ++bin.count;
  farther_ += std::abs(got - size) > (above - below) / 2 ? 1 : 0;
}

std::string StochasticTest::Bias() const {
  constexpr double kDeviations = 5.5;
  constexpr double kOfFewRandomBits = 0x1p-8;
  const auto is_biased = [&](const Bin& bin) {
    return std::abs(bin.surplus) >
           kDeviations * std::sqrt(bin.variance) + 2 + kOfFewRandomBits * bin.count;
  };
  // Single bins show a wrong dependence on the place, and their sums a small lean.
  Bin outward;
  Bin upward;
  Bin to_nearest;
  for (size_t i = 0; i < bins_.size(); ++i) {
    const Bin& bin = bins_[i];
    for (const auto& [sum, sign] : {std::pair(&outward, 1),
                                    {&upward, i < kPlaces ? 1 : -1},
                                    {&to_nearest, i % kPlaces < kPlaces / 2 ? -1 : 1}}) {
      *sum = {sum->surplus + sign * bin.surplus, sum->variance + bin.variance,
              sum->count + bin.count};
    }
  }
  if (is_biased(outward)) return outward.surplus > 0 ? "away from zero" : "toward zero";
  if (is_biased(upward)) return upward.surplus > 0 ? "upward" : "downward";
  if (is_biased(to_nearest))
    return to_nearest.surplus > 0 ? "toward the nearer one" : "toward the farther one";
  return std::ranges::any_of(bins_, is_biased) ? "at some places between them" : "";
}

void StochasticTest::Conclude(const Settings& settings, QuantizerReport& report) const {
  // Enough to tell rounding at random from rounding to nearest.
  constexpr double kFewestElements = 256;
  const bool declared = settings.Get(key::kCodeRounding) == CodeRounding::kStochastic;
  double count = 0;
  for (const Bin& bin : bins_) count += bin.count;
  if (declared && strays_ == 0 && count < kFewestElements) {
    throw Inconclusive(fmt::format(
        "this case cannot tell a right kernel from a wrong one: only {} elements lie between two "
        "codes, and it takes {} to show a bias. Use a larger \"x\".",
        count, kFewestElements));
  }
  const std::string bias = Bias();
  if (strays_ > 0 || !bias.empty() || count < kFewestElements) {
    if (!declared) return;
    report.verdict = Verdict::kWrong;
    report.recipes.clear();
    report.notes.push_back(
        strays_ > 0
            ? fmt::format("{} codes are neither of their element's two neighbours.",
                          Grouped(strays_))
            : fmt::format("Each code is one of its two neighbours, but they lean {}.", bias));
    return;
  }
  report.verdict = declared ? Verdict::kRounding : Verdict::kLossy;
  report.recipes = {report.closest};
  report.near_tie_blocks = std::exchange(report.differing_blocks, 0);
  report.unexplained_blocks = 0;
  report.examples.clear();
  report.notes = {fmt::format(
      "The rounding is stochastic: each code is one of its two neighbours, {} are the farther one, "
      "and they show no bias.",
      Percent(static_cast<double>(farther_) / count))};
  if (declared) return;
  report.causes.push_back({"recipe", "x_codes", true, "The kernel rounds at random.",
                           "Round to nearest, unless this is for training.",
                           Settings().Set(key::kCodeRounding, CodeRounding::kStochastic)});
}

}  // namespace fpemu::quantizer
