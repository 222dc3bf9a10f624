// Each output must be what some value in its range is stored as.
#include <fmt/core.h>

#include <set>

#include "judge/rounding/rounding.h"
#include "layers/ranges.h"
#include "layers/rounding.h"

namespace fpemu::layers {
namespace {

class ElementJudge {
 public:
  ElementJudge(const Evidence& evidence, const Tier& tier)
      : evidence_(evidence),
        context_(evidence.context),
        tier_(tier),
        ranges_(ResultRanges(context_, evidence.trace, tier)) {
    if (!context_.layer.output.quantized) {
      low_ = ops::Encoded(context_, ranges_.low);
      high_ = ops::Encoded(context_, ranges_.high);
      return;
    }
    // A recipe's scale rises with the block's largest magnitude.
    Ranges sizes = ranges_.Sizes();
    for (float& size : sizes.low.values) size *= 1 - 0x1p-21F;
    for (float& size : sizes.high.values) size *= 1 + 0x1p-21F;
    Settings in_f32 = context_.settings;
    in_f32.Erase(key::kRoundAt);
    const ops::Context unrounded = {context_.layer, in_f32, context_.piece, context_.engine};
    low_ = ops::Encoded(unrounded, sizes.low);
    high_ = ops::Encoded(unrounded, sizes.high);
  }

  Ruling Judge(const ops::Coded& got) const {
    Ruling ruling = {std::vector<bool>(got.size()), "that of " + tier_.name};
    ruling.lenient = tier_.narrow_activation;
    GainFit fit;
    double moved = 0;
    double outward = 0;  // how many more outputs have moved away from zero than toward it
    std::set<std::pair<float, double>> seen;  // equal values err alike
    const bool by_statistics = tier_.lean > 0 || tier_.narrow_activation;
    for (int64_t i = 0; i < got.size(); ++i) {
      const ops::Coded& emulated = evidence_.emulated;
      ruling.bad[i] = !got.SameAt(emulated, i) && !Allows(got, i);
      const double width = double{ranges_.high.values[i]} - ranges_.low.values[i];
      const double step = StepAt(got.element, emulated.codes[i]) * emulated.ScaleAt(i);
      const double error = got.At(i) - emulated.At(i);
      if (!std::isfinite(width + step + error) || step == 0) continue;
      ruling.hidden_fault = std::max(ruling.hidden_fault, width + step);
      if (by_statistics && seen.size() < kMostFitted &&
          seen.emplace(evidence_.trace.back().values[i], error).second) {
        fit.Add(error, emulated.At(i), width * width + step * step);
        if (error == 0 || got.ScaleAt(i) != emulated.ScaleAt(i)) continue;
        ++moved;
        outward += std::abs(got.At(i)) > std::abs(emulated.At(i)) ? 1 : -1;
      }
    }
    // A gate multiplies a gain on its sums by up to three.
    const double lean = tier_.narrow_activation ? judge::HalfUlp(context_.layer.half.value()) / 4
                                                : 1.5 * tier_.lean * (is_gated() ? 3 : 1);
    if (by_statistics && fit.Exceeds(lean)) {
      ruling.objection = fmt::format("the outputs are {:.4g} times those of the nearest arithmetic",
                                     1 + fit.gain());
    }
    // Codes of 4 or 8 bits drown a gain in their steps, but show it in which way they flip.
    if (tier_.narrow_activation && CodeBits(got.element) < 16 &&
        std::abs(outward) > moved / 2 + 2 * std::sqrt(moved)) {
      ruling.objection = fmt::format("the codes that differ are nearly all too {}",
                                     outward > 0 ? "large" : "small");
    }
    return ruling;
  }

 private:
  static constexpr size_t kMostFitted = 1 << 16;

  bool is_gated() const {
    const std::optional<Problem>& product = context_.layer.product;
    return !product || product->dual() || product->activates || context_.layer.stages.size() > 1;
  }

  bool Allows(const ops::Coded& got, int64_t i) const {
    const double value = got.At(i);
    const double low = ranges_.low.values[i];
    const double high = ranges_.high.values[i];
    if (!context_.layer.output.quantized) {
      // Not every conversion to FP8 saturates.
      const bool overflows = CodeBits(got.element) == 8 &&
                             std::max(-low, high) > MaxFinite(got.element) * got.ScaleAt(i);
      return (low_.At(i) <= value && value <= high_.At(i)) || (overflows && !std::isfinite(value));
    }
    // Libraries leave a block with a NaN or an infinity undefined.
    if (!std::isfinite(high_.ScaleAt(i))) return true;
    const double scale = got.ScaleAt(i);
    const auto [least, most] = StoredRange(got.element, scale, low, high);
    const bool is_zero = std::max(-low, high) <= 0x1p-125;
    return ((low_.ScaleAt(i) <= scale && scale <= high_.ScaleAt(i)) || is_zero) && least <= value &&
           value <= most;
  }

  const Evidence& evidence_;
  const ops::Context& context_;
  const Tier& tier_;
  Ranges ranges_;
  // The ends of the ranges as they are stored; for a quantized result, those of the magnitudes.
  ops::Coded low_;
  ops::Coded high_;
};

// A kernel with 16-bit steps that the search does not know misses many outputs. One that misses few
// has the steps that were found, and a fault.
bool MayHaveUnknownSteps(const Evidence& evidence) {
  constexpr int64_t kFewestOutputs = 256;
  const ops::Layer& layer = evidence.context.layer;
  int64_t misses = 0;
  for (int64_t i = 0; i < evidence.got.size(); ++i)
    misses += evidence.got.SameAt(evidence.emulated, i) ? 0 : 1;
  const int64_t rarity = CodeBits(evidence.got.element) < 16 ? 400 : 16;
  using enum Activation::Function;
  const bool has_steps =
      layer.activation.function != kRelu && layer.activation.function != kReluSquared;
  return layer.op == Op::kGate && has_steps && layer.half && !layer.settings.Has(key::kRoundAt) &&
         evidence.got.size() >= kFewestOutputs && rarity * misses > evidence.got.size();
}

}  // namespace

double StepAt(const FloatFormat& format, uint32_t code) {
  return PowerOfTwo(Unpack(format, code).exponent - format.mantissa_bits);
}

ops::Coded WithProvenGain(const Evidence& evidence, int sign) {
  ops::Lines values = evidence.trace.back();
  for (float& value : values.values) value *= static_cast<float>(1 + sign * judge::kProvenGain);
  return ops::Encoded(evidence.context, values);
}

Ruling JudgeElements(const Evidence& evidence) {
  const ops::Layer& layer = evidence.context.layer;
  std::vector<Tier> tiers = {{"f32 steps in any form"}};
  if (layer.product || layer.experts)
    tiers = TiersOf(ProductOfPiece(evidence.context, evidence.trace, false), layer.settings);
  if (MayHaveUnknownSteps(evidence))
    tiers.push_back({.name = "an activation in 16-bit steps", .narrow_activation = true});

  Ruling shown;
  for (const Tier& tier : tiers) {
    const ElementJudge judge(evidence, tier);
    Ruling ruling = judge.Judge(evidence.got);
    if (ruling.passes()) {
      ruling.proves = !judge.Judge(WithProvenGain(evidence)).passes() &&
                      !judge.Judge(WithProvenGain(evidence, -1)).passes();
      return ruling;
    }
    // A failure is shown against the widest bound that some output breaks.
    if (shown.bad.empty() || std::ranges::count(ruling.bad, true) > 0) shown = ruling;
    shown.objection = std::ranges::count(ruling.bad, true) > 0 ? "" : ruling.objection;
  }
  return shown;
}

}  // namespace fpemu::layers
