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

inline Spellings<ActivationKind> SpellingsOf(ActivationKind /*any*/) {
  using enum ActivationKind;
  return {{"silu", kSilu}, {"silu_clamped", kSiluClamped}, {"swiglu_oai", kSwigluOai}};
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
    return &FindRecipe(text);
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
  } else if constexpr (std::is_pointer_v<Value>) {
    return std::string(value->name);
  } else if constexpr (std::is_same_v<Value, std::vector<std::string>>) {
    return fmt::to_string(fmt::join(value, ","));
  } else {
    return std::string(value.name);
  }
}

}  // namespace fpemu::cases
