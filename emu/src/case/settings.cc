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

template <typename Enum>
Check OneOf(Key<Enum> /*key*/) {
  std::vector<std::string> names;
  for (const auto& [name, value] : cases::SpellingsOf(Enum{})) names.emplace_back(name);
  return OneOf(names);
}

std::string AnyRecipe(std::string_view value) { return std::string(FindAnyRecipe(value).name); }

std::string AnyGateOrder(std::string_view value) {
  const std::optional<GateOrder> order = cases::ParseGateOrder(CanonicalName(value));
  if (!order) {
    Fail("\"{}\" is not gate_first, up_first, interleaved, or runs such as up_first_64", value);
  }
  return cases::Spelling(*order);
}

std::string PointList(std::string_view value) {
  const Check point = OneOf(Key<Point>(""));
  Points points;
  for (const std::string& item : cases::Parsed<std::vector<std::string>>(value)) {
    if (CanonicalName(item) != "none") points.insert(cases::Parsed<Point>(point(item)));
  }
  return cases::Spelling(points);
}

Check LayoutFor(LayoutUse use) {
  return [use](std::string_view value) {
    const Layout& layout = FindLayout(value);
    if (layout.use != LayoutUse::kAny &&
        (layout.use == LayoutUse::kData) != (use == LayoutUse::kData)) {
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
  using enum Op;
  const Check format = OneOf(NamesOf(kBlockFormats));
  const std::vector<Op> all = {kGemm, kQuantize, kGate, kRmsNorm, kMoe};
  const std::vector<Op> of_a = {kGemm, kQuantize, kMoe};
  const std::vector<Op> gated = {kGemm, kGate, kMoe};
  const std::vector<Op> producers = {kGemm, kGate, kRmsNorm};
  return {
      {key::kOp, "NAME", "gemm, quantize, gate, rmsnorm or moe (default: as the tensors say)",
       OneOf(key::kOp), all},
      {key::kLike, "PRESET", "A library's conventions in one word (see `fpemu list presets`)",
       [](std::string_view value) { return std::string(FindPreset(value).name); }, all},
      {key::kAFormat, "FORMAT", "Format of A (default: from dtypes and shapes)", format, all},
      {key::kBFormat, "FORMAT", "Format of B, or of the experts (default: from dtypes and shapes)",
       format},
      {key::kALayout,
       "LAYOUT",
       "Layout of A (default: linear)",
       LayoutFor(LayoutUse::kData),
       {kGemm, kQuantize}},
      {key::kBLayout, "LAYOUT", "Layout of B (default: linear, N x K)",
       LayoutFor(LayoutUse::kData)},
      {key::kSfaLayout, "LAYOUT", "Layout of A's scales (default: linear)",
       LayoutFor(LayoutUse::kScales), of_a},
      {key::kSfbLayout, "LAYOUT", "Layout of B's scales (default: linear)",
       LayoutFor(LayoutUse::kScales)},
      {key::kAScaling,
       "TILE",
       "What a float scale of A serves: tensor, row, 1x128 or 128x128 (default: as its shape says)",
       OneOf(key::kAScaling),
       {kGemm}},
      {key::kBScaling, "TILE", "The same for B", OneOf(key::kBScaling)},
      {key::kARecipe, "RECIPE", "A is in floats, and the kernel quantizes it by this recipe",
       AnyRecipe, of_a},
      {key::kAAmax,
       "NUMBER",
       "The calibrated maximum that a two-level a_recipe uses (default: A's own)",
       PositiveFloat,
       {kGemm, kQuantize}},
      {key::kCodeRounding,
       "nearest|stochastic",
       "How a quantizer rounds (default: nearest)",
       OneOf(key::kCodeRounding),
       {kQuantize}},
      {key::kActivation, "NAME",
       "silu (a gate's default), silu_clamped, swiglu_oai, gelu, gelu_tanh, relu or relu2",
       OneOf(key::kActivation), gated},
      {key::kActivationLimit, "NUMBER",
       "Where the gate clamps (default: 10 for silu_clamped, 7 for swiglu_oai)", PositiveFloat,
       gated},
      {key::kActivationSlope, "NUMBER",
       "The factor inside the sigmoid (default: 1, or 1.702 for swiglu_oai)", PositiveFloat, gated},
      {key::kGateOrder, "ORDER",
       "gate_first (default), up_first, interleaved, or runs such as up_first_64", AnyGateOrder,
       gated},
      {key::kWeightOffset,
       "NUMBER",
       "What RMSNorm adds to its weight, as Gemma adds 1",
       PositiveFloat,
       {kRmsNorm}},
      {key::kFirstExpert,
       "ID",
       "The id of the first expert in w1; ids outside w1 are then another rank's",
       Count(true),
       {kMoe}},
      {key::kGroupAlignment,
       "COUNT",
       "With offsets, each group starts at a multiple of this",
       Count(false),
       {kGemm}},
      {key::kBatchAxis,
       "first|last",
       "Where the batch dimension is (default: first)",
       OneOf(key::kBatchAxis),
       {kGemm, kQuantize}},
      {key::kN,
       "COUNT",
       "How many rows of B count, where B is padded (default: all)",
       Count(false),
       {kGemm}},
      {key::kK,
       "COUNT",
       "How many elements of a row count, where rows are padded (default: all)",
       Count(false),
       {kGemm}},
      {key::kOutDtype, "DTYPE",
       "f32, f16, bf16, or FP8 for a plain cast (default: that of out, else f32 or that of x)",
       OneOf({"f32", "f16", "bf16", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"}), all},
      {key::kOutRecipe, "RECIPE", "How the result is quantized (default: verify searches)",
       AnyRecipe, producers},
      {key::kOutScaleLayout, "LAYOUT",
       "Layout of out_scale (default: verify searches, emulate uses linear)",
       LayoutFor(LayoutUse::kScales), producers},
  };
}

std::vector<Setting> ArithmeticSettings() {
  using enum Op;
  const Check dtype = OneOf({"f32", "f16", "bf16"});
  // tf32 is the precision of f16 where a kernel keeps values in range by a power of two.
  const Check precision = OneOf({"f32", "tf32", "f16", "bf16"});
  return {
      {key::kUnit,
       "UNIT",
       "The matrix unit or card (default: verify searches, emulate uses exact)",
       [](std::string_view value) { return std::string(FindUnit(value).name); },
       {kGemm, kQuantize, kGate, kRmsNorm, kMoe}},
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
      {key::kEpilogue, "fma|separate",
       "Whether alpha * sum + bias, and a promotion, round once (default) or twice",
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
      {key::kGateDtype,
       "f32|f16|bf16",
       "Format of what goes into the activation (default: f32)",
       dtype,
       {kGemm}},
      {key::kUpDtype,
       "f32|f16|bf16",
       "As product_dtype, for up alone (default: f32)",
       dtype,
       {kGemm}},
      {key::kSigmoidDtype,
       "f32|f16|bf16",
       "Format of the gate's sigmoid (default: f32)",
       dtype,
       {kGemm}},
      {key::kActivationDtype,
       "f32|f16|bf16",
       "Format of the activated gate, and of its product with up (default: f32)",
       dtype,
       {kGemm}},
      {key::kOutRounding,
       "nearest|zero",
       "How the output is cast (default: nearest)",
       OneOf({"nearest", "zero"}),
       {kGemm, kGate, kRmsNorm, kMoe}},
      {key::kAllowedSteps,
       "SETTING,...",
       "Steps such as partial_dtype that pass where verify finds them in the output's format",
       StepList,
       {kGemm}},
      {key::kScaleOrder, "ORDER",
       "How float scales multiply a sum: product (default), a_first, b_first or unit",
       OneOf(key::kScaleOrder)},
      {key::kActivationForm,
       "FORM",
       "How the activation is written, such as fast or tanh (default: verify searches)",
       OneOf(NamesOf(ActivationForms())),
       {kGemm, kGate, kMoe}},
      {key::kRoundAt,
       "POINT,...",
       "The values that are rounded to the case's 16-bit type (default: verify searches)",
       PointList,
       {kGemm, kGate, kRmsNorm, kMoe}},
      {key::kXRecipe,
       "RECIPE",
       "The form of a_recipe that quantizes a MoE layer's tokens",
       AnyRecipe,
       {kMoe}},
      {key::kHRecipe, "RECIPE", "The form that quantizes its intermediate", AnyRecipe, {kMoe}},
      {key::kRouterIn,
       "PLACE",
       "What the router's weights multiply: output (default), intermediate, product or input",
       OneOf(key::kRouterIn),
       {kMoe}},
      {key::kSumOrder,
       "ORDER",
       "How a token's experts are added: slots (default), slots_fma, experts or experts_fma",
       OneOf(key::kSumOrder),
       {kMoe}},
      {key::kNormOrder,
       "root_first|weight_first",
       "Which factor of RMSNorm multiplies first",
       OneOf(key::kNormOrder),
       {kRmsNorm}},
      {key::kNormThreads,
       "COUNT|none",
       "The threads that share a row's sum of squares (default: none, the exact sum)",
       OneOf({"32", "64", "128", "256", "512", "1024", "none"}),
       {kRmsNorm}},
      {key::kNormVector,
       "COUNT",
       "The consecutive elements that such a thread loads (default: 1)",
       OneOf({"1", "2", "4", "8", "16"}),
       {kRmsNorm}},
      {key::kNormTree,
       "TREE",
       "How the threads' sums are added: pairs_in_order, halves, halves_in_order or pairs",
       OneOf(key::kNormTree),
       {kRmsNorm}},
      {key::kNormRoot,
       "FORM",
       "How the root is taken: exact, rsqrt, rsqrt_fma or quotient",
       OneOf(key::kNormRoot),
       {kRmsNorm}},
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

std::string Name(Op op) { return cases::Spelling(op); }

void Settings::RequireSuitFor(Op op) const {
  for (const Setting& setting : SettingTable()) {
    if (!Has(AnyKey(setting.name)) || std::ranges::count(setting.ops, op) > 0) continue;
    std::vector<std::string> takers(setting.ops.size());
    std::ranges::transform(setting.ops, takers.begin(), cases::Spelling<Op>);
    Fail("{} is a setting of {}, but this case's operation is {}. Remove it.", setting.name,
         ListNames(takers, "and"), Name(op));
  }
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
FPEMU_SETTING_TYPE(ActivationForm);
FPEMU_SETTING_TYPE(CodeRounding);
FPEMU_SETTING_TYPE(GateOrder);
FPEMU_SETTING_TYPE(NormOrder);
FPEMU_SETTING_TYPE(NormRoot);
FPEMU_SETTING_TYPE(NormTree);
FPEMU_SETTING_TYPE(Op);
FPEMU_SETTING_TYPE(Points);
FPEMU_SETTING_TYPE(RouterIn);
FPEMU_SETTING_TYPE(ScaleOrder);
FPEMU_SETTING_TYPE(Scaling);
FPEMU_SETTING_TYPE(SumOrder);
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
