#include "judge/bound.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "judge/candidates.h"

namespace fpemu {
namespace {

constexpr double kUlp = 0x1p-23;  // of f32, relative: what one truncation can lose

double HalfUlp(const FloatFormat& format) { return PowerOfTwo(-format.mantissa_bits - 1); }

struct Estimate {
  double value;
  double error;

  Estimate Times(double alpha) const {
    return {alpha * value, std::abs(alpha) * (error + kUlp * std::abs(value))};
  }
};

Estimate Gated(const Activation& activation, const Estimate& gate, const Estimate& up) {
  const double limit = activation.limit;
  const auto activate = [&](double g) {
    g = std::min(g, limit);
    return g / (1 + std::exp(-activation.slope * g));
  };
  const double g = activate(gate.value);
  double error = std::max(std::abs(activate(gate.value - gate.error) - g),
                          std::abs(activate(gate.value + gate.error) - g));
  // The curve has one dip, which the two ends can miss.
  const double argument = std::abs(activation.slope * std::min(gate.value, limit));
  if (argument < 2 + activation.slope * gate.error)
    error += std::pow(std::min(activation.slope * gate.error, 1.0), 2) * 0.3 / activation.slope;
  // A fast exponential loses bits in proportion to its argument, and overflows with a large one.
  error += std::abs(g) *
           (gate.value < 0 && argument > 80 ? 1 : kUlp * (8 + (gate.value < 0 ? 2 * argument : 0)));
  // A sigmoid made of the hardware's tanh is good to 2^-12 until it saturates.
  if (argument < 20) error += argument / activation.slope * 0x1p-12;
  const auto linear = [&](double u) { return std::clamp(u, -limit, limit) + activation.shift; };
  const double u = linear(up.value);
  const double u_error =
      std::max(linear(up.value + up.error) - u, u - linear(up.value - up.error)) +
      kUlp * std::abs(u);
  return {g * u, error * (std::abs(u) + u_error) + std::abs(g) * u_error};
}

}  // namespace

Bound::Bound(const Problem& problem, const Settings& settings, const Arithmetic& declared)
    : largest_sum_(std::min({MaxFinite(declared.accumulator), MaxFinite(declared.path.partial),
                             MaxFinite(declared.path.total)})) {
  const auto k = static_cast<double>(problem.k);
  const auto consider = [&](const std::string& name, const Rate& rate) {
    if (!name_.empty() && rate.sums + rate.products <= rate_.sums + rate_.products) return;
    name_ = name;
    rate_ = rate;
  };
  if (!settings.Has("unit"))
    consider("that of f32 additions in any order, rounding or truncating", {k * kUlp, 0});
  for (const Candidate& candidate : UnitCandidates(problem, settings, declared)) {
    const Datapath& unit = candidate.plan.datapath;
    const std::string name =
        fmt::format("that of {}{} in any order", candidate.arithmetic().unit->name,
                    settings.Has("unit") ? "" : ", the loosest unit for these formats,");
    epilogue_ = candidate.plan.epilogue;
    if (unit.algorithm == Algorithm::kExact) {
      consider(name, {2 * HalfUlp(unit.accumulator), 0});
    } else if (unit.algorithm == Algorithm::kFp32) {
      consider(name, {k * kUlp / 2, 0});
    } else {
      // Each step cuts C and its products onto a grid, and then its result. A group of algorithm G
      // can be 2^8 times smaller than the exponent that it sets.
      const double steps = std::ceil(k / unit.step) * (unit.algorithm == Algorithm::kH ? 3 : 1);
      const double grid = PowerOfTwo(-unit.grid_bits);
      consider(name, {steps * (grid + PowerOfTwo(-unit.result_bits)),
                      k * grid * (unit.algorithm == Algorithm::kG ? 16 : 1)});
    }
  }
  has_short_sums_ = rate_.products > 2 * k * kUlp;
  // Joining the slices. Their number is open unless the case gives it.
  const Path& path = declared.path;
  const double partials = settings.Has("k_slice")
                              ? static_cast<double>(path.Accumulators(problem.k))
                              : std::ceil(k / 64);
  rate_.sums += partials * HalfUlp(path.total) + 2 * std::sqrt(partials) * HalfUlp(path.partial);
  // A kernel may fold alpha into its operands, which rounds them.
  rate_.sums += 2 * kUlp;
  for (const FloatFormat& format : {declared.accumulator, path.partial, path.total}) {
    underflow_ = std::max(underflow_, k * Decode(format, 1));
  }
}

Bound Bound::With(const Epilogue& epilogue, double slack) const {
  Bound bound = *this;
  bound.epilogue_ = epilogue;
  bound.slack_ = slack;
  return bound;
}

double Bound::SumError(double sum, double acc, const PartialSums& partials) const {
  // In a shuffled order, the running total is a straight line plus a random bridge, whose mean
  // size passes twice the spread with a probability below 10^-10.
  const double typical =
      std::abs(acc) + std::max(partials.walk, std::abs(sum - acc) / 2 + 2 * partials.spread);
  return (rate_.sums + rate_.products * partials.imbalance + slack_) * typical + underflow_;
}

bool Bound::MayOverflow(double acc, const PartialSums& partials) const {
  return std::abs(acc) + std::abs(partials.sum) + 2 * std::max(partials.walk, 2 * partials.spread) >
         largest_sum_;
}

Interval Bound::Outputs(const EpilogueInputs& exact, const std::array<double, 2>& errors) const {
  const auto alpha = [&](float value) { return RoundTo(epilogue_.alpha, value); };
  Estimate y = {exact.sum, errors[0]};
  if (epilogue_.dual) {
    y = Gated(epilogue_.activation, y.Times(alpha(exact.alpha1)),
              Estimate{exact.sum2, errors[1]}.Times(alpha(exact.alpha2)));
  }
  y = y.Times(alpha(exact.alpha));
  // A kernel may start its accumulator from the bias.
  y.error += (rate_.sums + rate_.products) * std::abs(exact.bias) + Decode(kF32, 1);
  y.value += exact.bias;
  const auto cast = [&](double value) {
    return Decode(epilogue_.output,
                  Cast(epilogue_.output, static_cast<float>(value), epilogue_.rounding));
  };
  return {cast(y.value - y.error), cast(y.value + y.error)};
}

}  // namespace fpemu
