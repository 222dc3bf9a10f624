#include "fpemu/emu/settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "case/setting_values.h"
#include "fpemu/emu/like.h"
#include "fpemu/emu/unit.h"
#include "fpemu/formats/block_format.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/names.h"
#include "fpemu/formats/numbers.h"
#include "fpemu/formats/recipe.h"

namespace fpemu {
namespace {

using Check = std::function<std::string(std::string_view)>;

Check OneOf(std::vector<std::string> choices) {
  return [choices = std::move(choices)](std::string_view value) {
    std::string name = CanonicalTypeName(value);
    if (std::ranges::count(choices, name) == 0) FailUnknownName("value", value, choices);
    return name;
  };
}

Check LayoutFor(LayoutUse use) {
  return [use](std::string_view value) {
    const Layout& layout = FindLayout(value);
    if (layout.use != use && layout.use != LayoutUse::kAny) {
      Fail("{} is a layout of {}; `fpemu list layouts` shows which are for {}", layout.name,
           use == LayoutUse::kData ? "scales" : "data",
           use == LayoutUse::kData ? "data" : "scales");
    }
    return std::string(layout.name);
  };
}

// A positive whole number or, where allowed, "none".
Check Count(bool allow_none) {
  return [allow_none](std::string_view value) -> std::string {
    const std::string text = CanonicalName(value);
    if (allow_none && (text == "none" || text == "null" || text == "0")) return "none";
    const std::optional<int64_t> count = ParseNumber<int64_t>(text);
    if (!count || *count <= 0) {
      Fail("\"{}\" is not a positive whole number{}", value, allow_none ? ", or none" : "");
    }
    return std::to_string(*count);
  };
}

std::string PositiveFloat(std::string_view value) {
  const std::optional<float> number = ParseNumber<float>(value);
  if (!number || !std::isfinite(*number) || *number <= 0) {
    Fail("\"{}\" is not a positive number such as 7 or 1.702", value);
  }
  return fmt::format("{}", *number);
}

// Settings that round a value to the output's format, in alphabetical order.
std::string StepList(std::string_view value) {
  const Check step = OneOf({"activation_dtype", "alpha_dtype", "gate_dtype", "none",
                            "operand_dtype", "partial_dtype", "product_dtype", "sigmoid_dtype",
                            "sum_dtype", "total_dtype", "up_dtype"});
  std::set<std::string> steps;
  for (const std::string& item : cases::Parsed<std::vector<std::string>>(value))
    steps.insert(step(item));
  return steps.empty() ? "none" : cases::Spelling(std::vector(steps.begin(), steps.end()));
}

std::vector<Setting> OperationSettings() {
  const Check format = OneOf(NamesOf(kBlockFormats));
  const Check dtype = OneOf({"f32", "f16", "bf16"});
  return {
      {key::kLike, "PRESET", "A library's conventions in one word (see `fpemu list presets`)",
       [](std::string_view value) { return std::string(FindPreset(value).name); }},
      {key::kAFormat, "FORMAT", "Format of A (default: from dtypes and shapes)", format},
      {key::kBFormat, "FORMAT", "Format of B (default: from dtypes and shapes)", format},
      {key::kALayout, "LAYOUT", "Layout of A (default: linear)", LayoutFor(LayoutUse::kData)},
      {key::kBLayout, "LAYOUT", "Layout of B (default: linear, N x K)",
       LayoutFor(LayoutUse::kData)},
      {key::kSfaLayout, "LAYOUT", "Layout of A's scales (default: linear)",
       LayoutFor(LayoutUse::kScales)},
      {key::kSfbLayout, "LAYOUT", "Layout of B's scales (default: linear)",
       LayoutFor(LayoutUse::kScales)},
      {key::kARecipe, "RECIPE", "A is in floats, and the kernel quantizes it by this recipe",
       [](std::string_view value) { return std::string(FindRecipe(value).name); }},
      {key::kAAmax, "NUMBER",
       "The calibrated maximum that a two-level a_recipe uses (default: A's own)", PositiveFloat},
      {key::kActivation, "NAME", "The dual GEMM's gate: silu (default), silu_clamped or swiglu_oai",
       OneOf({"silu", "silu_clamped", "swiglu_oai"})},
      {key::kActivationLimit, "NUMBER",
       "Where the gate clamps (default: 10 for silu_clamped, 7 for swiglu_oai)", PositiveFloat},
      {key::kActivationSlope, "NUMBER",
       "The factor inside the sigmoid (default: 1, or 1.702 for swiglu_oai)", PositiveFloat},
      {key::kBatchAxis, "first|last", "Where the batch dimension is (default: first)",
       OneOf({"first", "last"})},
      {key::kN, "COUNT", "How many rows of B count, where B is padded (default: all)",
       Count(false)},
      {key::kOutDtype, "f32|f16|bf16", "Format of the output (default: that of out, else f32)",
       dtype},
  };
}

std::vector<Setting> ArithmeticSettings() {
  const Check dtype = OneOf({"f32", "f16", "bf16"});
  // tf32 is the precision of f16 where a kernel keeps values in range by a power of two.
  const Check precision = OneOf({"f32", "tf32", "f16", "bf16"});
  return {
      {key::kUnit, "UNIT", "The matrix unit or card (default: verify searches, emulate uses exact)",
       [](std::string_view value) { return std::string(FindUnit(value).name); }},
      {key::kWidenTo, "bf16|f16",
       "What operands become on a unit that cannot take them (default: bf16)",
       OneOf({"bf16", "f16"})},
      {key::kAccDtype, "f32|f16", "Format of the accumulator (default: f32)",
       OneOf({"f32", "f16"})},
      {key::kKSlice, "COUNT|none", "Cut K into slices of this length, and add their sums in order",
       Count(true)},
      {key::kKWays, "COUNT|none",
       "Deal the slices in turn to this many accumulators (default: one each)", Count(true)},
      {key::kKWidth, "8|16|32|64|none",
       "Consecutive elements that each lane of a quad holds (default: index order)",
       OneOf({"8", "16", "32", "64", "none"})},
      {key::kKResidue, "32|64|128|none",
       "Start each slice with what whole tiles of this length leave over (default: end with it)",
       OneOf({"32", "64", "128", "none"})},
      {key::kPartialDtype, "f32|f16|bf16",
       "Format in which the slices' sums are stored (default: f32)", dtype},
      {key::kTotalDtype, "f32|f16|bf16",
       "Format in which the slices' sums are added up (default: f32)", dtype},
      {key::kEpilogue, "fma|separate", "Whether alpha * sum + bias rounds once (default) or twice",
       OneOf({"fma", "separate"})},
      {key::kAccIn, "sum|epilogue",
       "Whether acc starts the sum (default), or is added with the bias",
       OneOf({"sum", "epilogue"})},
      {key::kOperandDtype, "tf32|f16|bf16",
       "Format to which the kernel rounds A and B, with their scales (default: none)",
       OneOf({"tf32", "f16", "bf16"})},
      {key::kOperandRounding, "nearest|away|zero",
       "How they are rounded (default: verify searches, emulate uses nearest)",
       OneOf({"nearest", "away", "zero"})},
      {key::kAlphaIn, "epilogue|slices|operands",
       "What alpha multiplies: the finished sum (default), each slice's sum, or A and B",
       OneOf({"epilogue", "slices", "operands"})},
      {key::kAMultiplier, "NUMBER",
       "A's share of an alpha in the operands (default: verify allows any, emulate uses 1)",
       PositiveFloat},
      {key::kAlphaDtype, "f32|tf32|f16|bf16",
       "Format to which the kernel rounds alpha (default: f32)", precision},
      {key::kSumDtype, "f32|tf32|f16|bf16",
       "Format of the finished sum, before alpha (default: f32)", precision},
      {key::kProductDtype, "f32|f16|bf16",
       "Format of alpha * sum, before the bias or the activation (default: f32)", dtype},
      {key::kGateDtype, "f32|f16|bf16", "As product_dtype, for the gate alone (default: f32)",
       dtype},
      {key::kUpDtype, "f32|f16|bf16", "As product_dtype, for up alone (default: f32)", dtype},
      {key::kSigmoidDtype, "f32|f16|bf16", "Format of the gate's sigmoid (default: f32)", dtype},
      {key::kActivationDtype, "f32|f16|bf16",
       "Format of the activated gate, and of its product with up (default: f32)", dtype},
      {key::kOutRounding, "nearest|zero", "How the output is cast (default: nearest)",
       OneOf({"nearest", "zero"})},
      {key::kAllowedSteps, "SETTING,...",
       "Steps such as partial_dtype that pass where verify finds them in the output's format",
       StepList},
  };
}

std::vector<Setting> MakeSettings() {
  std::vector<Setting> table = OperationSettings();
  for (const Setting& setting : ArithmeticSettings())
    table.emplace_back(setting).kind = SettingKind::kArithmetic;
  return table;
}

}  // namespace

std::span<const Setting> SettingTable() {
  static const std::vector<Setting> table = MakeSettings();
  return table;
}

Settings::Settings(const Metadata& values) {
  for (const auto& [name, value] : values) Set(name, value);
}

Settings Settings::FromMetadata(const Metadata& metadata) {
  Settings settings;
  for (const auto& [key, value] : metadata) {
    const std::string name = CanonicalName(key);
    if (std::ranges::count(SettingTable(), name, &Setting::name) == 0) continue;
    const std::string before = std::exchange(settings.values_[name], "");
    const std::string& after = settings.Set(name, value).values_[name];
    if (!before.empty() && before != after)
      Fail("the metadata sets {} twice, to {} and to {}. Keep one.", name, before, after);
  }
  return settings;
}

Settings& Settings::Set(std::string_view name, std::string_view value) {
  const Setting& setting = FindByName(SettingTable(), "setting", name);
  std::string checked;
  try {
    checked = setting.check(value);
  } catch (const Error& error) {
    Fail("{}: {}", setting.name, error.what());
  }
  values_[std::string(setting.name)] = checked;
  return *this;
}

Settings& Settings::Update(const Settings& other) {
  for (const auto& [name, value] : other.values_) values_[name] = value;
  return *this;
}

Settings Settings::WithoutArithmetic() const {
  Settings rest = *this;
  for (const Setting& setting : SettingTable()) {
    if (setting.kind == SettingKind::kArithmetic) rest.Erase(AnyKey(setting.name));
  }
  return rest;
}

const Layout& Settings::LayoutOf(Key<const Layout*> key) const {
  return Has(key) ? *Get(key) : FindLayout("linear");
}

template <typename Value>
Settings::Found<Value> Settings::Get(Key<Value> key) const {
  const auto found = values_.find(std::string(key.name));
  return found == values_.end() ? Found<Value>() : cases::Parsed<Value>(found->second);
}

template <typename Value>
Settings& Settings::Set(Key<Value> key, const std::type_identity_t<Value>& value) {
  return Set(key.name, cases::Spelling(value));
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type
#define FPEMU_SETTING_TYPE(Value)                                  \
  template Settings::Found<Value> Settings::Get(Key<Value>) const; \
  template Settings& Settings::Set(Key<Value>, const std::type_identity_t<Value>&)
// NOLINTEND(bugprone-macro-parentheses)
FPEMU_SETTING_TYPE(AccIn);
FPEMU_SETTING_TYPE(ActivationKind);
FPEMU_SETTING_TYPE(AlphaIn);
FPEMU_SETTING_TYPE(BatchAxis);
FPEMU_SETTING_TYPE(BlockFormat);
FPEMU_SETTING_TYPE(EpilogueForm);
FPEMU_SETTING_TYPE(FloatFormat);
FPEMU_SETTING_TYPE(Rounding);
FPEMU_SETTING_TYPE(const Layout*);
FPEMU_SETTING_TYPE(const Preset*);
FPEMU_SETTING_TYPE(const Recipe*);
FPEMU_SETTING_TYPE(const Unit*);
FPEMU_SETTING_TYPE(float);
FPEMU_SETTING_TYPE(int64_t);
FPEMU_SETTING_TYPE(std::vector<std::string>);
#undef FPEMU_SETTING_TYPE

}  // namespace fpemu
