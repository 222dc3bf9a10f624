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
  // In (tanh(x / 2) + 1) / 2 the error does not shrink with the result. The hardware's tanh is off
  // by up to 2^-16.9 until it saturates, and no f32 near 1 is better than 2^-24.
  if (size < 80) return by_exponential + (size < 20 ? 0x1p-17 : kUlp);
  // Here every form has saturated, and a fast exponential may overflow.
  return argument < 0 ? Sigmoid(argument) : kUlp;
}

// What the forms of an activation lose at this gate, as a share of the gate.
double FormError(const Activation& activation, double gate) {
  using enum Activation::Function;
  if (activation.function == kSigmoid) return SigmoidError(activation.slope * gate);
  if (activation.function == kRelu || activation.function == kReluSquared)
    return activation.function == kRelu ? 0 : kUlp * std::abs(gate);
  // 1 + erf cancels, and the usual polynomials for erf are good to about 2^-21.
  return activation.function == kGeluTanh && std::abs(gate) < 6 ? 0x1p-17 + 8 * kUlp : 8 * kUlp;
}

Estimate ActivatedWithin(const Activation& activation, const Estimate& gate) {
  const auto activate = [&](double g) { return TrueActivation(activation, g); };
  const double middle = std::min<double>(gate.value, activation.limit);
  const auto change = [&](double g) {
    return std::abs(activate(std::min<double>(g, activation.limit)) - activate(middle));
  };
  double error = std::max(change(gate.value - gate.error), change(gate.value + gate.error));
  // The curve has one dip, which the two ends can miss.
  const double slope =
      activation.function == Activation::Function::kSigmoid ? activation.slope : 1.7;
  if (std::abs(slope * middle) < 2 + slope * gate.error)
    error += std::pow(std::min(slope * gate.error, 1.0), 2) * 0.3 / slope;
  return {activate(middle), error + std::abs(middle) * FormError(activation, middle)};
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

Interval ActivationRange(const Activation& activation, const ActivationSteps& steps,
                         const Interval& gate) {
  const Estimate x = Between(gate.low, gate.high);
  const bool in_steps =
      steps.sigmoid != kF32 && activation.function == Activation::Function::kSigmoid;
  Estimate y = in_steps ? ActivatedInSteps(activation, steps.sigmoid, x, {true})
                        : ActivatedWithin(activation, x);
  // The steps of an exponential or a tanh are too many to follow, so their sum is allowed for.
  if (steps.exponential != kF32)
    y.error += HalfUlp(steps.exponential) * (3 * std::abs(y.value) + std::abs(x.value));
  return {y.value - y.error, y.value + y.error};
}

double TypicalTotal(double sum, double acc, const PartialSums& partials) {
  // In a shuffled order, the running total is a straight line plus a random bridge, whose mean
  // size passes twice the spread with a probability below 10^-10.
  return std::abs(acc) + std::max(partials.walk, std::abs(sum - acc) / 2 + 2 * partials.spread);
}

double WorstF32Rate(int64_t k) { return (1.5 * static_cast<double>(k) + 2) * kUlp; }

Bound::Bound(const Epilogue& epilogue, int64_t k)
    : epilogue_(epilogue),
      k_(static_cast<double>(k)),
      is_linear_(!epilogue.dual && !epilogue.activates && !epilogue.intermediates &&
                 epilogue.alpha == kF32),
      smallest_(4 * Decode(epilogue.output, 1U << epilogue.output.padding_bits)),
      largest_(MaxFinite(epilogue.output)) {}

Bound Bound::WithRate(double rate, double gain) const {
  Bound bound = *this;
  bound.rate_ = rate;
  bound.gain_ = gain;
  return bound;
}

Bound Bound::With(const Epilogue& epilogue, double slack) const {
  Bound bound = Bound(epilogue, static_cast<int64_t>(k_)).WithRate(rate_, gain_);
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
  const auto activated = [&](const Estimate& x) {
    const Estimate gate = round(formats.gate, x);
    const bool in_steps =
        formats.sigmoid != kF32 && epilogue_.activation.function == Activation::Function::kSigmoid;
    return round(formats.activation,
                 in_steps ? ActivatedInSteps(epilogue_.activation, formats.sigmoid, gate, round)
                          : ActivatedWithin(epilogue_.activation, gate));
  };
  Estimate y = product(epilogue_.dual ? inputs.alpha1 : inputs.alpha, 0);
  if (epilogue_.dual) {
    const Activation& activation = epilogue_.activation;
    const Estimate gate = activated(y);
    Estimate up =
        Clamped(round(formats.up, product(inputs.alpha2, 1)), -activation.limit, activation.limit);
    if (activation.shift != 0)
      up = round(formats.activation, Times({up.value + activation.shift, up.error}, {1}));
    y = Times(round(formats.activation, Times(gate, up)), alpha(inputs.alpha));
  }
  // A kernel may start its accumulator from the bias, and truncate the total after every 4 of K.
  y.error += (k_ / 4 + 1) * kUlp * std::abs(inputs.bias) + Decode(kF32, 1);
  y.value += inputs.bias;
  return epilogue_.activates ? activated({y.value, y.error + kUlp * std::abs(y.value)}) : y;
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
