#include "judge/rounding/observed.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace fpemu::judge {
namespace {

// The values that the epilogue's cast turns into `code`.
Interval CastInto(const Epilogue& epilogue, uint32_t code) {
  const FloatFormat& format = epilogue.output;
  const uint32_t magnitude = code & (SignBit(format) - 1);
  const double size = Decode(format, magnitude);
  const double next = Decode(format, magnitude + 1);
  const double previous = magnitude == 0 ? -next : Decode(format, magnitude - 1);
  const Interval sizes = epilogue.rounding == Rounding::kTowardZero
                             ? Interval{magnitude == 0 ? previous : size, next}
                             : Interval{(previous + size) / 2, (size + next) / 2};
  return code == magnitude ? sizes : Interval{-sizes.high, -sizes.low};
}

// Going from `start` in the direction of `step`, the last point at which `holds` is still true.
template <typename Holds>
double LastThatHolds(double start, double step, const Holds& holds) {
  constexpr int kMostGrowth = 24;
  constexpr int kHalvings = 30;
  double inside = start;
  for (int i = 0; i < kMostGrowth && holds(start + step); ++i, step *= 8) inside = start + step;
  double outside = start + step;
  for (int i = 0; i < kHalvings; ++i) {
    const double middle = (inside + outside) / 2;
    (holds(middle) ? inside : outside) = middle;
  }
  return inside;
}

constexpr double kFirstStep = 0x1p-30;

}  // namespace

ByCell PerGain(const Specimen& specimen) {
  ByCell values(specimen.size());
  std::ranges::transform(specimen.cells(), values.begin(), &Cell::per_gain);
  return values;
}

ByCell PerGainOfUp(const Specimen& specimen) {
  ByCell values;
  for (const Cell& cell : specimen.cells()) values.push_back(cell.slopes[1] * cell.inputs.sum2);
  return values;
}

ByCell Plus(ByCell x, double factor, const ByCell& y) {
  for (size_t i = 0; i < x.size(); ++i) x[i] += factor * y[i];
  return x;
}

double Projection(const ByCell& values, const ByCell& direction) {
  const double squares =
      std::inner_product(direction.begin(), direction.end(), direction.begin(), 0.0);
  return squares > 0
             ? std::inner_product(values.begin(), values.end(), direction.begin(), 0.0) / squares
             : 0;
}

double MeanSize(const ByCell& values) {
  double sum = 0;
  for (const double value : values) sum += std::abs(value);
  return sum / std::max<double>(1, static_cast<double>(values.size()));
}

Observed::Observed(const Specimen& specimen, double factor) {
  for (const Cell& cell : specimen.cells()) Add(specimen, cell, factor * specimen.Got(cell));
}

Observed::Observed(const Specimen& specimen, const ByCell& errors) {
  for (size_t i = 0; i < errors.size(); ++i) {
    const Cell& cell = specimen.cells()[i];
    Add(specimen, cell, cell.value + errors[i] * cell.scale);
  }
}

void Observed::Add(const Specimen& specimen, const Cell& cell, double output) {
  const Epilogue& epilogue = specimen.bound().epilogue();
  const Interval values =
      CastInto(epilogue, Encode(epilogue.output, output, epilogue.rounding, Overflow::kSaturate));
  errors_.push_back({(values.low - cell.slack - cell.value) / cell.scale,
                     (values.high + cell.slack - cell.value) / cell.scale});
}

Observed Observed::Less(double factor, const ByCell& errors) const {
  Observed rest = *this;
  for (size_t i = 0; i < errors.size(); ++i) {
    rest.errors_[i].low -= factor * errors[i];
    rest.errors_[i].high -= factor * errors[i];
  }
  return rest;
}

Observed Observed::WithoutWorst() const {
  const ByCell excess = Excess();
  const auto worst = std::ranges::max_element(excess, {}, [](double x) { return std::abs(x); });
  Observed rest = *this;
  if (worst != excess.end()) rest.errors_[worst - excess.begin()] = {-HUGE_VAL, HUGE_VAL};
  return rest;
}

int64_t Observed::Misses() const {
  return std::ranges::count_if(Excess(), [](double excess) { return excess != 0; });
}

int64_t Observed::MissesAfter(const ByCell& direction) const {
  return Less(BestFactor(direction), direction).Misses();
}

double Observed::ExcessAt(size_t cell, double prediction) const {
  return std::max(errors_[cell].low - prediction, 0.0) +
         std::min(errors_[cell].high - prediction, 0.0);
}

ByCell Observed::Excess() const {
  ByCell excess(errors_.size());
  for (size_t i = 0; i < excess.size(); ++i) excess[i] = ExcessAt(i, 0);
  return excess;
}

ByCell Observed::Extent() const {
  ByCell extent(errors_.size());
  std::ranges::transform(errors_, extent.begin(),
                         [](const Interval& error) { return std::max(-error.low, error.high); });
  return extent;
}

double Observed::ExpectedMisses(double factor, const ByCell& errors) const {
  double misses = 0;
  for (size_t i = 0; i < errors.size(); ++i)
    misses += std::min(1.0, std::abs(factor * errors[i]) / (errors_[i].high - errors_[i].low));
  return misses;
}

double Observed::BestFactor(const ByCell& direction) const {
  const auto pull = [&](double factor) {
    double sum = 0;
    for (size_t i = 0; i < errors_.size(); ++i)
      sum += ExcessAt(i, factor * direction[i]) * direction[i];
    return sum;
  };
  const double first = pull(0);
  if (first == 0) return 0;
  const double sign = std::copysign(1, first);
  return LastThatHolds(0, sign * kFirstStep, [&](double x) { return sign * pull(x) > 0; });
}

FittedFactor Observed::Fit(const ByCell& direction) const {
  constexpr double kDeviations = 5;
  const auto squares = [&](double factor) {
    double sum = 0;
    for (size_t i = 0; i < errors_.size(); ++i) {
      const double excess = ExcessAt(i, factor * direction[i]);
      sum += excess * excess;
    }
    return sum;
  };
  const double best = BestFactor(direction);
  const int64_t outside = Less(best, direction).Misses();
  const double most = squares(best) * (1 + kDeviations * kDeviations /
                                               std::max<double>(1, static_cast<double>(outside)));
  const auto fits = [&](double factor) { return squares(factor) <= most; };
  return {best, {LastThatHolds(best, -kFirstStep, fits), LastThatHolds(best, kFirstStep, fits)}};
}

}  // namespace fpemu::judge
