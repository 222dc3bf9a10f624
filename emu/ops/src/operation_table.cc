#include <algorithm>

#include "fpemu/formats/advice.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/names.h"
#include "stages.h"

namespace fpemu::ops {
namespace {

std::vector<Operation> MakeOperations() {
  using enum Point;
  const Stage read = {"read", stages::Read};
  const Stage gate = {"gate",
                      stages::Gate,
                      {key::kActivationForm, key::kRouterIn},
                      {kExponential, kSigmoid, kActivation, kResult}};
  return {
      {Op::kGemm,
       "alpha * A B^T + bias, perhaps gated, activated or quantized",
       {"a"},
       {"out_global_scale"},
       {"out", "out_scale"},
       {{"product", stages::Product, {key::kActivationForm}, {kProduct}, true}, gate}},
      {Op::kQuantize,
       "codes and scales for x",
       {"x"},
       {"x_global_scale", "x_scale_2", "x_amax"},
       {"x_codes", "x_scale"},
       {read}},
      {Op::kGate,
       "activation(gate) * up, of the two halves of x",
       {"x"},
       {"out_global_scale"},
       {"out", "out_scale"},
       {read, gate}},
      {Op::kRmsNorm,
       "x + residual, over its root mean square, times the weight",
       {"x", "weight", "eps"},
       {"residual", "out_global_scale"},
       {"out", "out_scale", "residual_out"},
       {read,
        {"rmsnorm",
         stages::RmsNorm,
         {key::kNormOrder, key::kNormThreads, key::kNormVector, key::kNormTree, key::kNormRoot},
         {kResidual, kReloaded, kSquares, kMean, kRoot, kNormalized, kResult}}}},
      {Op::kMoe,
       "each token through two GEMMs and a gate in each of its experts, and their weighted sum",
       {"x", "w1", "w2", "topk_ids", "topk_weights"},
       {"sfx", "sfw1", "sfw2", "alpha1", "alpha2", "bias1", "bias2", "x_global_scale",
        "h_global_scale", "x_scale", "h_scale", "expert_map"},
       {"out", "h"},
       {{"dispatch", stages::Dispatch, {key::kXRecipe, key::kRouterIn}},
        {"first product", stages::FirstProduct, {}, {}, true},
        {"storing the product", stages::StoreProduct, {key::kRouterIn}, {kProduct}},
        gate,
        {"requantize", stages::Requantize, {key::kHRecipe}},
        {"second product", stages::SecondProduct, {}, {}, true},
        {"combine",
         stages::Combine,
         {key::kRouterIn, key::kSumOrder},
         {kRouter, kExpert, kWeighted, kTotal}}}},
  };
}

Op OpOfTensors(const Case& input) {
  const auto has = [&](const char* name) { return input.tensors.contains(name); };
  const Settings& settings = input.settings;
  if (has("a") || has("b") || has("b1")) return Op::kGemm;
  if (has("w1") || has("w2") || has("topk_ids")) return Op::kMoe;
  if (has("x_codes") || has("x_scale")) return Op::kQuantize;
  if (!has("x")) return Op::kGemm;
  if (has("weight") || has("eps")) return Op::kRmsNorm;
  if (settings.Has(key::kActivation) || settings.Has(key::kGateOrder)) return Op::kGate;
  if (settings.Has(key::kARecipe) && !has("out")) return Op::kQuantize;
  const Shape& x = input.tensors.at("x").shape;
  if (has("out") && !has("out_scale") && !x.empty() && input.tensors.at("out").rank() > 0 &&
      x.back() == 2 * input.tensors.at("out").shape.back()) {
    return Op::kGate;
  }
  Fail("the case has \"x\", but its tensors do not say what is computed from it. Add {}.",
       advice::Choices(key::kOp, {"gate", "rmsnorm", "quantize", "moe"}));
}

}  // namespace

bool Operation::Takes(std::string_view name) const {
  return std::ranges::any_of(
      std::array{&inputs, &further_inputs, &outputs},
      [&](const auto* names) { return std::ranges::count(*names, name) > 0; });
}

std::span<const Operation> Operations() {
  static const std::vector<Operation> table = MakeOperations();
  return table;
}

const Operation& OperationOf(const Case& input) {
  const Op op =
      input.settings.Has(key::kOp) ? input.settings.Get(key::kOp).value() : OpOfTensors(input);
  return *std::ranges::find(Operations(), op, &Operation::op);
}

bool IsPlainProduct(const Case& input) {
  const Settings& settings = input.settings;
  if (OperationOf(input).op != Op::kGemm || input.tensors.contains("out_scale") ||
      settings.Has(key::kOutRecipe) || settings.Has(key::kGateOrder)) {
    return false;
  }
  if (const std::optional<FloatFormat> format = settings.Get(key::kOutDtype))
    return CodeBits(*format) >= 16;
  const auto out = input.tensors.find("out");
  return out == input.tensors.end() || out->second.item_bytes() > 1 ||
         Info(out->second.dtype).is_integer;
}

std::vector<std::string> IgnoredTensors(const Case& input) {
  const Operation& operation = OperationOf(input);
  std::vector<std::string> unused;
  for (const auto& [name, tensor] : input.tensors) unused.push_back(name);
  if (operation.op == Op::kGemm) unused = UnusedTensors(input);
  std::erase_if(unused, [&](const std::string& name) { return operation.Takes(name); });
  return unused;
}

Settings ProductArithmetic(const Settings& settings) {
  Settings own;
  for (const Setting& setting : SettingTable()) {
    const auto value = settings.values().find(std::string(setting.name));
    if (value != settings.values().end() && setting.kind == SettingKind::kArithmetic &&
        std::ranges::count(setting.ops, Op::kGemm) > 0) {
      own.Set(setting.name, value->second);
    }
  }
  for (const AnyKey later :
       std::initializer_list<AnyKey>{key::kRoundAt, key::kOutRounding, key::kActivationForm}) {
    own.Erase(later);
  }
  return own;
}

}  // namespace fpemu::ops
