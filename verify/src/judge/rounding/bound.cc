#include "judge/rounding/bound.h"

#include <algorithm>
#include <cmath>

namespace fpemu::judge {
namespace {

constexpr double kUlp = 0x1p-23;  // of f32, relative: what one truncation can lose

Estimate Between(double one, double other) {
  return {(one + other) / 2, std::abs(other - one) / 2};
}

Estimate Times(const Estimate& x, const Estimate& y) {
  const double value = x.value * y.value;
  return {value, x.error * (std::abs(y.value) + y.error) + std::abs(x.value) * y.error +
                     kUlp * std::abs(value)};
}

// Takes estimates through the roundings of an epilogue's intermediates.
struct Rounder {
  bool rounds;  // if not, it only allows for them

  Estimate operator()(const FloatFormat& format, const Estimate& x) const {
    if (format == kF32) return x;
    if (!rounds) {
      return {x.value, x.error + HalfUlp(format) * (std::abs(x.value) + x.error) +
                           Decode(format, 1U << format.padding_bits) / 2};
    }
    return Between(RoundTo(format, static_cast<float>(x.value - x.error)),
                   RoundTo(format, static_cast<float>(x.value + x.error)));
  }
};

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// What the fast forms of a sigmoid lose, at this argument.
double SigmoidError(double argument) {
  const double size = std::abs(argument);
  // A fast exponential loses bits in proportion to its argument.
  const double by_exponential = Sigmoid(argument) * kUlp * (8 + (argument < 0 ? 2 * size : 0));
  // In (tanh(x / 2) + 1) / 2 the error does not shrink with the result. The hardware's tanh is good
  // to 2^-11 until it saturates, and no f32 near 1 is better than 2^-24.
  if (size < 80) return by_exponential + (size < 20 ? 0x1p-12 : kUlp);
  // Here every form has saturated, and a fast exponential may overflow.
  return argument < 0 ? Sigmoid(argument) : kUlp;
}

Estimate Activated(const Activation& activation, const Estimate& gate) {
  const auto activate = [&](double g) { return g * Sigmoid(activation.slope * g); };
  const double middle = std::min<double>(gate.value, activation.limit);
  const auto change = [&](double g) {
    return std::abs(activate(std::min<double>(g, activation.limit)) - activate(middle));
  };
  double error = std::max(change(gate.value - gate.error), change(gate.value + gate.error));
  // The curve has one dip, which the two ends can miss.
  if (std::abs(activation.slope * middle) < 2 + activation.slope * gate.error)
    error += std::pow(std::min(activation.slope * gate.error, 1.0), 2) * 0.3 / activation.slope;
  return {activate(middle), error + std::abs(middle) * SigmoidError(activation.slope * middle)};
}

Estimate Clamped(const Estimate& x, double low, double high) {
  const double value = std::clamp(x.value, low, high);
  return {value, std::max(std::clamp(x.value + x.error, low, high) - value,
                          value - std::clamp(x.value - x.error, low, high))};
}

// For an activation whose sigmoid is stored in `format`.
Estimate ActivatedInSteps(const Activation& activation, const FloatFormat& format,
                          const Estimate& unclamped, const Rounder& round) {
  const Estimate gate = Clamped(unclamped, -HUGE_VAL, activation.limit);
  const Estimate argument = round(format, Times(gate, {activation.slope}));
  const double sigmoid = Sigmoid(argument.value);
  const double error = std::max(Sigmoid(argument.value + argument.error) - sigmoid,
                                sigmoid - Sigmoid(argument.value - argument.error));
  return Times(gate, round(format, {sigmoid, error + SigmoidError(argument.value)}));
}

}  // namespace

double TypicalTotal(double sum, double acc, const PartialSums& partials) {
  // In a shuffled order, the running total is a straight line plus a random bridge, whose mean
  // size passes twice the spread with a probability below 10^-10.
  return std::abs(acc) + std::max(partials.walk, std::abs(sum - acc) / 2 + 2 * partials.spread);
}

double WorstF32Rate(int64_t k) { return (1.5 * static_cast<double>(k) + 2) * kUlp; }

Bound Bound::WithRate(double rate, double gain) const {
  Bound bound = *this;
  bound.rate_ = rate;
  bound.gain_ = gain;
  return bound;
}

Bound Bound::With(const Epilogue& epilogue, double slack) const {
  Bound bound = *this;
  bound.epilogue_ = epilogue;
  bound.slack_ = slack;
  return bound;
}

double Bound::SumError(double typical_total) const {
  // Each product may also be rounded among f32's subnormals.
  return (rate_ + slack_) * typical_total + k_ * Decode(kF32, 1);
}

Estimate Bound::Propagate(const EpilogueInputs& inputs, const PerBranch& sums,
                          const PerBranch& errors, bool rounds) const {
  const Intermediates formats = epilogue_.intermediates.value_or(Intermediates{});
  const Rounder round = {rounds};
  const auto alpha = [&](float value) { return Estimate{RoundTo(epilogue_.alpha, value)}; };
  const auto product = [&](float factor, size_t branch) {
    const Estimate sum = round(formats.sum, {sums[branch], errors[branch]});
    return round(formats.product, Times(sum, alpha(factor)));
  };
  Estimate y = product(epilogue_.dual ? inputs.alpha1 : inputs.alpha, 0);
  if (epilogue_.dual) {
    const Activation& activation = epilogue_.activation;
    y = round(formats.gate, y);
    const Estimate gate = formats.sigmoid == kF32
                              ? Activated(activation, y)
                              : ActivatedInSteps(activation, formats.sigmoid, y, round);
    Estimate up =
        Clamped(round(formats.up, product(inputs.alpha2, 1)), -activation.limit, activation.limit);
    if (activation.shift != 0)
      up = round(formats.activation, Times({up.value + activation.shift, up.error}, {1}));
    y = Times(round(formats.activation, Times(round(formats.activation, gate), up)),
              alpha(inputs.alpha));
  }
  // A kernel may start its accumulator from the bias, and truncate the total after every 4 of K.
  y.error += (k_ / 4 + 1) * kUlp * std::abs(inputs.bias) + Decode(kF32, 1);
  return {y.value + inputs.bias, y.error};
}

Estimate Bound::Smooth(const EpilogueInputs& inputs, const PerBranch& sums,
                       const PerBranch& errors) const {
  return Propagate(inputs, sums, errors, false);
}

Interval Bound::Outputs(const EpilogueInputs& exact, const PerBranch& errors) const {
  const Estimate y =
      Propagate(exact, {exact.sum * (1 + gain_), exact.sum2 * (1 + gain_)}, errors, true);
  const auto cast = [&](double value) {
    return Decode(epilogue_.output,
                  Cast(epilogue_.output, static_cast<float>(value), epilogue_.rounding));
  };
  return {cast(y.value - y.error), cast(y.value + y.error)};
}

}  // namespace fpemu::judge
