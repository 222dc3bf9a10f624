// Between a setting's typed value and its one spelling.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <sstream>

#include "fpemu/emu/keys.h"
#include "fpemu/emu/like.h"
#include "fpemu/emu/unit.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/names.h"
#include "fpemu/formats/numbers.h"
#include "fpemu/formats/recipe.h"

namespace fpemu::cases {

template <typename Enum>
using Spellings = std::vector<std::pair<std::string_view, Enum>>;

inline Spellings<Op> SpellingsOf(Op /*any*/) {
  using enum Op;
  return {{"gemm", kGemm},
          {"quantize", kQuantize},
          {"gate", kGate},
          {"rmsnorm", kRmsNorm},
          {"moe", kMoe}};
}

inline Spellings<ActivationKind> SpellingsOf(ActivationKind /*any*/) {
  using enum ActivationKind;
  return {{"silu", kSilu},        {"silu_clamped", kSiluClamped}, {"swiglu_oai", kSwigluOai},
          {"gelu", kGelu},        {"gelu_tanh", kGeluTanh},       {"relu", kRelu},
          {"relu2", kReluSquared}};
}

inline Spellings<Scaling> SpellingsOf(Scaling /*any*/) {
  using enum Scaling;
  return {{"tensor", kTensor}, {"row", kRow}, {"1x128", kBlock}, {"128x128", kTile}};
}

inline Spellings<CodeRounding> SpellingsOf(CodeRounding /*any*/) {
  using enum CodeRounding;
  return {{"nearest", kNearest}, {"stochastic", kStochastic}};
}

inline Spellings<ScaleOrder> SpellingsOf(ScaleOrder /*any*/) {
  using enum ScaleOrder;
  return {{"product", kProduct}, {"a_first", kAFirst}, {"b_first", kBFirst}, {"unit", kUnit}};
}

inline Spellings<RouterIn> SpellingsOf(RouterIn /*any*/) {
  using enum RouterIn;
  return {{"output", kOutput},
          {"intermediate", kIntermediate},
          {"product", kProduct},
          {"input", kInput}};
}

inline Spellings<SumOrder> SpellingsOf(SumOrder /*any*/) {
  using enum SumOrder;
  return {{"slots", kSlots},
          {"slots_fma", kSlotsFused},
          {"experts", kExperts},
          {"experts_fma", kExpertsFused}};
}

inline Spellings<NormOrder> SpellingsOf(NormOrder /*any*/) {
  using enum NormOrder;
  return {{"root_first", kRootFirst}, {"weight_first", kWeightFirst}};
}

inline Spellings<NormTree> SpellingsOf(NormTree /*any*/) {
  using enum NormTree;
  return {{"pairs_in_order", kPairsThenInOrder},
          {"halves", kHalves},
          {"halves_in_order", kHalvesThenInOrder},
          {"pairs", kPairs}};
}

inline Spellings<NormRoot> SpellingsOf(NormRoot /*any*/) {
  using enum NormRoot;
  return {
      {"exact", kExact}, {"rsqrt", kRsqrt}, {"rsqrt_fma", kFusedRsqrt}, {"quotient", kQuotient}};
}

inline Spellings<Point> SpellingsOf(Point /*any*/) {
  using enum Point;
  return {{"product", kProduct},   {"exponential", kExponential},
          {"sigmoid", kSigmoid},   {"activation", kActivation},
          {"residual", kResidual}, {"reloaded", kReloaded},
          {"squares", kSquares},   {"mean", kMean},
          {"root", kRoot},         {"normalized", kNormalized},
          {"result", kResult},     {"router", kRouter},
          {"expert", kExpert},     {"weighted", kWeighted},
          {"total", kTotal}};
}

// "gate_first" or "up_first", perhaps with the length of a run: "up_first_64".
inline std::optional<GateOrder> ParseGateOrder(std::string_view text) {
  if (text == "interleaved") return GateOrder{false, 1};
  const bool up_first = text.starts_with("up_first");
  if (!up_first && !text.starts_with("gate_first")) return std::nullopt;
  text.remove_prefix(text.find("first") + 5);
  if (text.empty()) return GateOrder{up_first, 0};
  const int64_t run = text[0] == '_' ? ParseNumber<int64_t>(text.substr(1)).value_or(0) : 0;
  return run > 0 ? std::optional(GateOrder{up_first, run}) : std::nullopt;
}

inline Spellings<BatchAxis> SpellingsOf(BatchAxis /*any*/) {
  return {{"first", BatchAxis::kFirst}, {"last", BatchAxis::kLast}};
}
inline Spellings<EpilogueForm> SpellingsOf(EpilogueForm /*any*/) {
  return {{"fma", EpilogueForm::kFma}, {"separate", EpilogueForm::kSeparate}};
}
inline Spellings<AccIn> SpellingsOf(AccIn /*any*/) {
  return {{"sum", AccIn::kSum}, {"epilogue", AccIn::kEpilogue}};
}
inline Spellings<AlphaIn> SpellingsOf(AlphaIn /*any*/) {
  using enum AlphaIn;
  return {{"epilogue", kEpilogue}, {"slices", kSlices}, {"operands", kOperands}};
}
inline Spellings<Rounding> SpellingsOf(Rounding /*any*/) {
  using enum Rounding;
  return {{"nearest", kNearestEven}, {"away", kNearestAway}, {"zero", kTowardZero}};
}

// `text` has passed the setting's check.
template <typename Value>
Value Parsed(std::string_view text) {
  if constexpr (std::is_enum_v<Value>) {
    const Spellings<Value> all = SpellingsOf(Value{});
    return std::ranges::find(all, text, &Spellings<Value>::value_type::first)->second;
  } else if constexpr (std::is_arithmetic_v<Value>) {
    return ParseNumber<Value>(text).value_or(0);  // "none" is 0
  } else if constexpr (std::is_same_v<Value, FloatFormat>) {
    return FindByName(kFloatFormats, "format", text);
  } else if constexpr (std::is_same_v<Value, BlockFormat>) {
    return FindByName(kBlockFormats, "format", text);
  } else if constexpr (std::is_same_v<Value, const Layout*>) {
    return &FindLayout(text);
  } else if constexpr (std::is_same_v<Value, const Preset*>) {
    return &FindPreset(text);
  } else if constexpr (std::is_same_v<Value, const Recipe*>) {
    return &FindAnyRecipe(text);
  } else if constexpr (std::is_same_v<Value, ActivationForm>) {
    return FindByName(ActivationForms(), "form", text);
  } else if constexpr (std::is_same_v<Value, GateOrder>) {
    return ParseGateOrder(text).value();
  } else if constexpr (std::is_same_v<Value, Points>) {
    Points points;
    for (const std::string& item : Parsed<std::vector<std::string>>(text)) {
      if (item != "none") points.insert(Parsed<Point>(item));
    }
    return points;
  } else if constexpr (std::is_same_v<Value, const Unit*>) {
    return &FindUnit(text);
  } else {
    std::vector<std::string> items;
    std::istringstream stream{std::string(text)};
    for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
    return items;
  }
}

template <typename Value>
std::string Spelling(const Value& value) {
  if constexpr (std::is_enum_v<Value>) {
    for (const auto& [text, own] : SpellingsOf(value)) {
      if (own == value) return std::string(text);
    }
    return "";  // which the setting's check refuses
  } else if constexpr (std::is_arithmetic_v<Value>) {
    return fmt::format("{}", value);
  } else if constexpr (std::is_same_v<Value, GateOrder>) {
    if (value == GateOrder{false, 1}) return "interleaved";
    return fmt::format("{}_first{}", value.up_first ? "up" : "gate",
                       value.run == 0 ? "" : fmt::format("_{}", value.run));
  } else if constexpr (std::is_same_v<Value, Points>) {
    std::vector<std::string> names;
    names.reserve(value.size());
    for (const Point point : value) names.push_back(Spelling(point));
    return names.empty() ? "none" : Spelling(names);
  } else if constexpr (std::is_pointer_v<Value>) {
    return std::string(value->name);
  } else if constexpr (std::is_same_v<Value, std::vector<std::string>>) {
    return fmt::to_string(fmt::join(value, ","));
  } else {
    return std::string(value.name);
  }
}

}  // namespace fpemu::cases
