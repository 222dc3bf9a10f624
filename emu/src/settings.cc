#include "fpemu/emu/settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <sstream>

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

std::vector<std::string> SplitAtCommas(std::string_view list) {
  std::vector<std::string> items;
  std::istringstream stream{std::string(list)};
  for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
  return items;
}

// Settings that round a value to the output's format, in alphabetical order.
std::string StepList(std::string_view value) {
  const Check step = OneOf({"activation_dtype", "alpha_dtype", "gate_dtype", "none",
                            "operand_dtype", "partial_dtype", "product_dtype", "sigmoid_dtype",
                            "sum_dtype", "total_dtype", "up_dtype"});
  std::set<std::string> steps;
  for (const std::string& item : SplitAtCommas(value)) steps.insert(step(item));
  return steps.empty() ? "none" : fmt::to_string(fmt::join(steps, ","));
}

std::vector<Setting> OperationSettings() {
  const Check format = OneOf(NamesOf(kBlockFormats));
  const Check dtype = OneOf({"f32", "f16", "bf16"});
  return {
      {"like", "PRESET", "A library's conventions in one word (see `fpemu list presets`)",
       [](std::string_view value) { return std::string(FindPreset(value).name); }},
      {"a_format", "FORMAT", "Format of A (default: from dtypes and shapes)", format},
      {"b_format", "FORMAT", "Format of B (default: from dtypes and shapes)", format},
      {"a_layout", "LAYOUT", "Layout of A (default: linear)", LayoutFor(LayoutUse::kData)},
      {"b_layout", "LAYOUT", "Layout of B (default: linear, N x K)", LayoutFor(LayoutUse::kData)},
      {"sfa_layout", "LAYOUT", "Layout of A's scales (default: linear)",
       LayoutFor(LayoutUse::kScales)},
      {"sfb_layout", "LAYOUT", "Layout of B's scales (default: linear)",
       LayoutFor(LayoutUse::kScales)},
      {"a_recipe", "RECIPE", "A is in floats, and the kernel quantizes it by this recipe",
       [](std::string_view value) { return std::string(FindRecipe(value).name); }},
      {"a_amax", "NUMBER",
       "The calibrated maximum that a two-level a_recipe uses (default: A's own)", PositiveFloat},
      {"activation", "NAME", "The dual GEMM's gate: silu (default), silu_clamped or swiglu_oai",
       OneOf({"silu", "silu_clamped", "swiglu_oai"})},
      {"activation_limit", "NUMBER",
       "Where the gate clamps (default: 10 for silu_clamped, 7 for swiglu_oai)", PositiveFloat},
      {"activation_slope", "NUMBER",
       "The factor inside the sigmoid (default: 1, or 1.702 for swiglu_oai)", PositiveFloat},
      {"batch_axis", "first|last", "Where the batch dimension is (default: first)",
       OneOf({"first", "last"})},
      {"n", "COUNT", "How many rows of B count, where B is padded (default: all)", Count(false)},
      {"out_dtype", "f32|f16|bf16", "Format of the output (default: that of out, else f32)", dtype},
  };
}

std::vector<Setting> ArithmeticSettings() {
  const Check dtype = OneOf({"f32", "f16", "bf16"});
  // tf32 is the precision of f16 where a kernel keeps values in range by a power of two.
  const Check precision = OneOf({"f32", "tf32", "f16", "bf16"});
  return {
      {"unit", "UNIT", "The matrix unit or card (default: verify searches, emulate uses exact)",
       [](std::string_view value) { return std::string(FindUnit(value).name); }},
      {"widen_to", "bf16|f16",
       "What operands become on a unit that cannot take them (default: bf16)",
       OneOf({"bf16", "f16"})},
      {"acc_dtype", "f32|f16", "Format of the accumulator (default: f32)", OneOf({"f32", "f16"})},
      {"k_slice", "COUNT|none", "Cut K into slices of this length, and add their sums in order",
       Count(true)},
      {"k_ways", "COUNT|none",
       "Deal the slices in turn to this many accumulators (default: one each)", Count(true)},
      {"k_width", "8|16|32|64|none",
       "Consecutive elements that each lane of a quad holds (default: index order)",
       OneOf({"8", "16", "32", "64", "none"})},
      {"k_residue", "32|64|128|none",
       "Start each slice with what whole tiles of this length leave over (default: end with it)",
       OneOf({"32", "64", "128", "none"})},
      {"partial_dtype", "f32|f16|bf16",
       "Format in which the slices' sums are stored (default: f32)", dtype},
      {"total_dtype", "f32|f16|bf16",
       "Format in which the slices' sums are added up (default: f32)", dtype},
      {"epilogue", "fma|separate", "Whether alpha * sum + bias rounds once (default) or twice",
       OneOf({"fma", "separate"})},
      {"acc_in", "sum|epilogue", "Whether acc starts the sum (default), or is added with the bias",
       OneOf({"sum", "epilogue"})},
      {"operand_dtype", "tf32|f16|bf16",
       "Format to which the kernel rounds A and B, with their scales (default: none)",
       OneOf({"tf32", "f16", "bf16"})},
      {"operand_rounding", "nearest|away|zero",
       "How they are rounded (default: verify searches, emulate uses nearest)",
       OneOf({"nearest", "away", "zero"})},
      {"alpha_in", "epilogue|slices|operands",
       "What alpha multiplies: the finished sum (default), each slice's sum, or A and B",
       OneOf({"epilogue", "slices", "operands"})},
      {"a_multiplier", "NUMBER",
       "A's share of an alpha in the operands (default: verify allows any, emulate uses 1)",
       PositiveFloat},
      {"alpha_dtype", "f32|tf32|f16|bf16", "Format to which the kernel rounds alpha (default: f32)",
       precision},
      {"sum_dtype", "f32|tf32|f16|bf16", "Format of the finished sum, before alpha (default: f32)",
       precision},
      {"product_dtype", "f32|f16|bf16",
       "Format of alpha * sum, before the bias or the activation (default: f32)", dtype},
      {"gate_dtype", "f32|f16|bf16", "As product_dtype, for the gate alone (default: f32)", dtype},
      {"up_dtype", "f32|f16|bf16", "As product_dtype, for up alone (default: f32)", dtype},
      {"sigmoid_dtype", "f32|f16|bf16", "Format of the gate's sigmoid (default: f32)", dtype},
      {"activation_dtype", "f32|f16|bf16",
       "Format of the activated gate, and of its product with up (default: f32)", dtype},
      {"out_rounding", "nearest|zero", "How the output is cast (default: nearest)",
       OneOf({"nearest", "zero"})},
      {"allowed_steps", "SETTING,...",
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

Settings::Settings(const Metadata& metadata) {
  for (const auto& [key, value] : metadata) {
    const std::string name = CanonicalName(key);
    if (std::ranges::count(SettingTable(), name, &Setting::name) == 0) continue;
    const std::optional<std::string> before = Get(name);
    Set(name, value);
    if (before && before != Get(name)) {
      Fail("the metadata sets {} twice, to {} and to {}. Keep one.", name, *before, values_[name]);
    }
  }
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
    if (setting.kind == SettingKind::kArithmetic) rest.Erase(std::string(setting.name));
  }
  return rest;
}

std::vector<std::string> Settings::GetList(const std::string& name) const {
  return SplitAtCommas(Get(name).value_or(""));
}

std::optional<std::string> Settings::Get(const std::string& name) const {
  return Has(name) ? std::optional(values_.at(name)) : std::nullopt;
}

std::optional<int64_t> Settings::GetInteger(const std::string& name) const {
  return ParseNumber<int64_t>(Get(name).value_or(""));
}

std::optional<float> Settings::GetFloat(const std::string& name) const {
  return ParseNumber<float>(Get(name).value_or(""));
}

std::optional<FloatFormat> Settings::GetFormat(const std::string& name) const {
  if (!Has(name)) return std::nullopt;
  return FindByName(kFloatFormats, "format", values_.at(name));
}

std::string FlagOf(std::string_view setting) {
  std::string flag = fmt::format("--{}", setting);
  std::ranges::replace(flag, '_', '-');
  return flag;
}

}  // namespace fpemu
