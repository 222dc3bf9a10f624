#include "fpemu/formats/block_quantizer.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace fpemu {
namespace {

float ValueIn(const FloatFormat& format, uint32_t code) {
  return static_cast<float>(Decode(format, code));
}

// The biased exponent of the power of two that t goes to.
int RoundedExponent(float t, ExponentRule rule) {
  const auto after_adding = [&](uint32_t add) {
    return static_cast<int>((std::bit_cast<uint32_t>(t) + add) >> 23);
  };
  switch (rule) {
    case ExponentRule::kFloor:
      return after_adding(0);
    case ExponentRule::kFrom175:
      return after_adding(0x200000);
    case ExponentRule::kFrom150:
      return after_adding(0x400000);
    case ExponentRule::kCeil:
      return after_adding(0x7FFFFF);
    case ExponentRule::kLogFloor:
    case ExponentRule::kLogCeil:
      break;
  }
  if (t == 0) return 0;
  const auto log = static_cast<float>(std::log2(static_cast<double>(t)));
  return 127 + static_cast<int>(rule == ExponentRule::kLogFloor ? std::floor(log) : std::ceil(log));
}

BlockScale MxScale(const MxRules& rules, float t) {
  const int exponent = RoundedExponent(t, rules.exponent);
  int byte = exponent >= 255 ? rules.top : std::max(exponent - rules.subtract, 0);
  if (rules.tiny == MxRules::Tiny::kLowest && t <= 0x1p-127F) byte = 0;
  if (byte == 255) return {255, NAN};
  if (byte == 0 && rules.tiny == MxRules::Tiny::kZeroed) return {0, 0};
  return {static_cast<uint8_t>(byte), static_cast<float>(PowerOfTwo(127 - byte))};
}

// ggml jumps from 240 to 448, and its subnormals never carry into the first normal number.
uint32_t GgmlScaleByte(float t) {
  if (t >= 248) return MaxFiniteCode(kUE4M3);
  if (t < 0x1p-6F) return std::min(static_cast<uint32_t>(std::floor(t * 512 + 0.5F)), 7U);
  return Encode(kUE4M3, t, Rounding::kNearestAway);
}

BlockScale NvScale(const NvRules& rules, Terms terms) {
  const float t = std::clamp(terms.t, rules.lowest, 448.0F);
  uint32_t byte = rules.ggml_rounding ? GgmlScaleByte(t) : Encode(kUE4M3, t);
  if (byte == 0) byte = Encode(kUE4M3, rules.if_zero);
  terms.s = ValueIn(kUE4M3, byte);
  return {static_cast<uint8_t>(byte), rules.factor.evaluate(terms)};
}

}  // namespace

BlockQuantizer::BlockQuantizer(const Recipe& recipe, const FloatFormat& input, float amax,
                               std::optional<float> global)
    : recipe_(&recipe), terms_{&input, amax} {
  if (recipe.nv.form == GlobalForm::kNone) return;
  if (recipe.nv.form == GlobalForm::kAmax) terms_.amax = global.value_or(amax);
  terms_.g = global && recipe.nv.form != GlobalForm::kAmax ? *global : recipe.nv.g.evaluate(terms_);
}

std::optional<GlobalScale> BlockQuantizer::global() const {
  const NvRules& rules = recipe_->nv;
  if (rules.form == GlobalForm::kNone) return std::nullopt;
  return GlobalScale{rules.form == GlobalForm::kAmax ? terms_.amax : terms_.g, rules.form,
                     rules.range};
}

float BlockQuantizer::Target(float a) const {
  Terms terms = terms_;
  terms.a = a;
  const float t = (recipe_->format.scale == kE8M0 ? recipe_->mx.t : recipe_->nv.t).evaluate(terms);
  // A global scale of 0 or infinity, as of a tensor of zeros, must not turn numbers into NaN.
  return std::isnan(t) ? 0 : t;
}

BlockScale BlockQuantizer::RoundScale(float t) const {
  if (recipe_->format.scale == kE8M0) return MxScale(recipe_->mx, t);
  Terms terms = terms_;
  terms.t = t;
  return NvScale(recipe_->nv, terms);
}

BlockScale BlockQuantizer::Scale(float a) const {
  const FloatFormat& format = recipe_->format.scale;
  if (std::isnan(a) || (std::isinf(a) && format == kE8M0)) {
    return {static_cast<uint8_t>(NanCode(format)), NAN};
  }
  return RoundScale(Target(a));
}

uint8_t BlockQuantizer::Code(float y) const {
  if (std::isnan(y)) return 0;
  const FloatFormat& format = recipe_->format.element;
  const ElementRules& rules = recipe_->element;
  uint32_t magnitude = Encode(format, std::abs(y), rules.tie, Overflow::kSaturate);
  if (rules.adds_half && std::abs(y) == 0.25F - 0x1p-26F) magnitude = 1;
  bool negative = y < 0;
  if (rules.sign == SignRule::kKeep) negative = std::signbit(y);
  if (rules.sign == SignRule::kNegativeInInput) negative = Decode(input(), Encode(input(), y)) < 0;
  if (rules.sign == SignRule::kNotPositive) negative = y <= 0;
  if (rules.sign == SignRule::kNoNegativeZero) negative &= magnitude != 0;
  return static_cast<uint8_t>(magnitude | (negative ? SignBit(format) : 0));
}

float BlockQuantizer::Error(std::span<const float> x, uint8_t scale, const uint8_t* codes) const {
  static constexpr std::array<float, 16> kValues = {0,     0.5,  1,  1.5,  2,  3,  4,  6,
                                                    -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};
  const NvRules& rules = recipe_->nv;
  const float s = ValueIn(kUE4M3, scale);
  std::array<float, 16> terms{};
  for (int i = 0; i < 16; ++i) terms[i] = kValues[codes[i]] * s * terms_.amax / rules.range - x[i];
  for (float& d : terms) d = rules.four_over_six == FourOverSix::kAbsolute ? std::abs(d) : d * d;
  const bool in_pairs = rules.four_over_six == FourOverSix::kSquaredInPairs;
  float error = 0;
  for (int i = 0; i < (in_pairs ? 8 : 16); ++i)
    error += in_pairs ? terms[i] + terms[i + 8] : terms[i];
  return error;
}

uint8_t BlockQuantizer::Quantize(std::span<const float> x, float a, uint8_t* codes) const {
  const BlockScale six = Scale(a);
  for (size_t i = 0; i < x.size(); ++i) codes[i] = Code(Scaled(x[i], six));
  if (recipe_->nv.four_over_six == FourOverSix::kNo || std::isnan(a)) return six.byte;
  const BlockScale four = ScaleForFour(a);
  std::array<uint8_t, kLargestBlock> other{};
  for (size_t i = 0; i < x.size(); ++i) other[i] = Code(Scaled(x[i], four));
  if (!(Error(x, four.byte, other.data()) < Error(x, six.byte, codes))) return six.byte;
  std::copy_n(other.begin(), x.size(), codes);
  return four.byte;
}

BlockQuantizer::Defined BlockQuantizer::DefinedPart(std::span<const float> x) const {
  const std::string_view name = recipe_->name;
  const float a = LargestMagnitude(x);
  const BlockScale scale = Scale(a);
  const auto any_y = [&](const BlockScale& with, const auto& test) {
    return std::ranges::any_of(x, [&](float v) { return test(Scaled(v, with)); });
  };
  const auto is_nan = [](float y) { return std::isnan(y); };
  if (recipe_->format.scale == kE8M0) {
    const bool open = !std::isfinite(a) || (name == "mx_ct" && a >= 0x1.Cp127F) ||
                      (name == "mx_ggml" && a > 0 && a < 0x1p-125F);
    return open ? Defined::kNothing : scale.byte == 255 ? Defined::kScale : Defined::kAll;
  }
  Terms terms = terms_;
  terms.a = a;
  if (std::isnan(recipe_->nv.t.evaluate(terms))) return Defined::kNothing;
  if (recipe_->nv.four_over_six != FourOverSix::kNo) {
    const auto is_open = [&](float y) {
      return is_nan(y) || (name == "nv_46_mit" && std::abs(y) >= 7);
    };
    if (any_y(scale, is_open) || any_y(ScaleForFour(a), is_open)) return Defined::kNothing;
  }
  return any_y(scale, is_nan) || (name == "nv_ggml" && a >= 0x1p30F) ? Defined::kScale
                                                                     : Defined::kAll;
}

float LargestMagnitude(std::span<const float> x) {
  uint32_t largest = 0;  // as integers, NaNs lie above infinity
  for (const float v : x) largest = std::max(largest, std::bit_cast<uint32_t>(v) & 0x7FFFFFFF);
  return std::bit_cast<float>(largest);
}

void WidenToFloat(DType dtype, const uint8_t* items, int64_t count, float* values) {
  if (dtype == DType::kF32) {
    std::copy_n(items, count * 4, reinterpret_cast<uint8_t*>(values));
    return;
  }
  for (int64_t i = 0; i < count; ++i) {
    uint16_t code = 0;
    std::memcpy(&code, items + 2 * i, 2);
    values[i] =
        dtype == DType::kBf16 ? std::bit_cast<float>(uint32_t{code} << 16) : ValueIn(kF16, code);
  }
}

}  // namespace fpemu
