// The tensors of a MoE layer. Each expert's GEMMs are ordinary cases, with views of the stacks.
#include <algorithm>

#include "fpemu/emu/groups.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/layout.h"
#include "fpemu/ops/coded.h"
#include "resolving.h"

namespace fpemu::ops {
namespace {

// The layer's name for a tensor of one of its GEMMs.
std::string NameInLayer(const std::string& role, const std::string& digit) {
  if (role == "a") return digit == "1" ? "x" : "h";
  return role == "b" ? "w" + digit : role == "sfb" ? "sfw" + digit : role + digit;
}

std::string InTermsOfTheLayer(std::string message, const std::string& digit) {
  for (const std::string role : {"a", "b", "sfb", "alpha", "bias"}) {
    for (size_t at = 0; (at = message.find('"' + role + '"', at)) != std::string::npos; ++at)
      message.replace(at + 1, role.size(), NameInLayer(role, digit));
  }
  return message;
}

std::vector<int64_t> IntegersOf(const Case& input, const std::string& name) {
  const Tensor& tensor = input.tensors.at(name);
  if (!Info(tensor.dtype).is_integer)
    Fail("\"{}\" is {}, but it must hold integers.", name, Describe(tensor));
  const std::vector<double> values = Values(tensor);
  return {values.begin(), values.end()};
}

// From the router's ids to indices into w1, with -1 for the experts of other ranks.
std::vector<int64_t> LocalIds(const Case& input, const Experts& experts) {
  const std::optional<int64_t> first = input.settings.Get(key::kFirstExpert);
  const bool mapped = input.tensors.contains("expert_map");
  if (first && mapped) Fail("give \"expert_map\" or first_expert, but not both.");
  const std::vector<int64_t> map =
      mapped ? IntegersOf(input, "expert_map") : std::vector<int64_t>();
  for (const int64_t local : map) {
    if (local < -1 || local >= experts.count) {
      Fail("\"expert_map\" holds {}, but \"w1\" has the experts 0 to {}, and -1 is another rank's.",
           local, experts.count - 1);
    }
  }
  const int64_t known = mapped ? std::ssize(map) : experts.count;
  std::vector<int64_t> ids = IntegersOf(input, "topk_ids");
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    int64_t& id = ids[i];
    if (id < -1 || (!first && id >= known)) {
      Fail(
          "\"topk_ids\" holds {} for token {}, but the experts are 0 to {}. An id of -1 adds "
          "nothing. For other ranks' experts, add {} or {}.",
          id, i / experts.slots, known - 1, advice::Tensor("expert_map"),
          advice::Option(key::kFirstExpert));
    }
    if (mapped && id >= 0) id = map[id];
    if (first) id = id >= *first && id - *first < experts.count ? id - *first : -1;
  }
  return ids;
}

void ResolveRouting(const Case& input, int64_t tokens, Experts& experts) {
  const Tensor& ids = input.tensors.at("topk_ids");
  if (ids.rank() < 2 || ids.items() == 0 || ids.items() != tokens * ids.shape.back()) {
    Fail("\"topk_ids\" is {}, but {} tokens need the shape [{}, topk].", Describe(ids), tokens,
         tokens);
  }
  const Tensor& weights = input.tensors.at("topk_weights");
  if (weights.shape != ids.shape || Info(weights.dtype).is_integer) {
    Fail("\"topk_weights\" is {}, but it must hold floats in the shape of \"topk_ids\", {}.",
         Describe(weights), ToString(ids.shape));
  }
  experts.slots = ids.shape.back();
  experts.ids = LocalIds(input, experts);
  for (const double weight : Values(weights)) experts.weights.push_back(static_cast<float>(weight));
}

// Tokens that the caller has quantized already.
void ResolveQuantizedTokens(const Case& input, const Recipe* recipe, Layer& layer) {
  if (recipe == nullptr) {
    Fail("\"sfx\" says that the tokens are quantized. Name the intermediate's recipe with {}.",
         advice::Option(key::kARecipe));
  }
  if (input.settings.Get(key::kRouterIn) == RouterIn::kInput)
    Fail("router_in is input, but the tokens are quantized already. Give the weighted tokens.");
  layer.x = AsMatrix(input.tensors.at("x"));
  const Tensor& given = input.tensors.at("sfx");
  const Shape values = {layer.x.shape[0], layer.x.shape[1] * recipe->format.elements_per_item()};
  const Shape shape = ScalesShape(*recipe, values);
  layer.x_scales = LinearScales(given, *recipe, input.settings.LayoutOf(key::kSfaLayout), shape);
  if (layer.x.item_bytes() != 1 || layer.x.items() == 0 || !layer.x_scales) {
    Fail("\"x\" is {} and \"sfx\" is {}, but {} makes codes of a byte, and scales of the shape {}.",
         Describe(input.tensors.at("x")), Describe(given), recipe->name, ToString(shape));
  }
  layer.output.shape = values;
}

void CheckRecipes(const Settings& settings) {
  const Recipe* recipe = settings.Get(key::kARecipe);
  for (const Key<const Recipe*>& form : {key::kXRecipe, key::kHRecipe}) {
    const Recipe* own = settings.Get(form);
    if (own != nullptr &&
        (recipe == nullptr || own->format != recipe->format ||
         own->floats.columns != recipe->floats.columns || own->floats.rows != recipe->floats.rows ||
         own->floats.given != recipe->floats.given)) {
      Fail("{} is {}, which needs an a_recipe with the same format and blocks.", form.name,
           own->name);
    }
  }
  if (recipe != nullptr && (recipe->nv.hadamard || recipe->nv.tile_rows > 1 ||
                            (recipe->floats.rows > 1 && recipe->floats.rows != kWhole))) {
    Fail("{} shares scales between rows, which the tokens of a MoE layer cannot.", recipe->name);
  }
}

void ResolveGlobalScales(const Case& input, const Experts& experts, ExpertProducts& products) {
  const Recipe* recipe = input.settings.Get(key::kARecipe);
  const std::string prefix = NameInLayer("a", products.digit);
  const std::string divisor = prefix + "_global_scale";
  const std::string multiplier = prefix + "_scale";
  const bool is_static = recipe != nullptr && recipe->floats.given;
  const bool quantizes = prefix == "h" || !input.tensors.contains("sfx");
  const bool needs_one = is_static || (recipe != nullptr && recipe->nv.form != GlobalForm::kNone);
  if (input.tensors.contains(multiplier)) {
    if (!is_static || input.tensors.contains(divisor)) {
      Fail("\"{}\" is the one scale of the recipe fp8_static, in place of \"{}\". Remove it.",
           multiplier, divisor);
    }
    products.static_scale = PositiveNumbers(input, multiplier, 1, "layer").front();
  } else if (input.tensors.contains(divisor)) {
    if (!needs_one)
      Fail("\"{}\" needs an a_recipe that has a global scale, such as nv_vllm.", divisor);
    products.global_scales = PositiveNumbers(input, divisor, experts.count, "expert");
  } else if (needs_one && quantizes) {
    FailMissingTensor(input, divisor);
  }
}

// One row of zeros, as the stages would hand it to this GEMM.
TensorMap BlankOperand(const Case& input, const Layer& layer, int64_t k) {
  const Recipe* recipe = input.settings.Get(key::kARecipe);
  if (recipe == nullptr) return {{"a", NewTensor(layer.x.dtype, {1, k}).tensor}};
  QuantizeOptions options;
  if (recipe->floats.given) options.global = 1;
  const Quantized quantized = Quantize(NewTensor(DType::kF32, {1, k}).tensor, *recipe, options);
  return {{"a", CodesAsOperand(quantized)}, {"sfa", quantized.scales}};
}

ExpertProducts ResolveProducts(const Case& input, const Layer& layer, const Experts& experts,
                               const std::string& digit, int64_t k) {
  ExpertProducts products = {.digit = digit, .k = k};
  for (const std::string role : {"b", "sfb", "alpha", "bias"}) {
    const std::string name = NameInLayer(role, digit);
    if (!input.tensors.contains(name)) continue;
    const Tensor& stack = products.stacks[role] = input.tensors.at(name);
    const bool by_expert = stack.rank() > 0 && stack.shape[0] == experts.count;
    if (!PartOfStack(stack, 0, experts.count) || (role == "b" && stack.rank() != 3) ||
        (role == "bias" && stack.rank() != 2) ||
        (role != "sfb" && !by_expert && (role != "alpha" || stack.items() != 1))) {
      Fail("\"{}\" is {}, but it must have {} for each of the {} experts.", name, Describe(stack),
           role == "alpha"  ? "a number"
           : role == "bias" ? "a row"
                            : "a matrix",
           experts.count);
    }
  }
  ResolveGlobalScales(input, experts, products);

  for (const AnyKey own : std::initializer_list<AnyKey>{key::kBFormat, key::kBLayout,
                                                        key::kSfbLayout, key::kBScaling}) {
    if (input.settings.Has(own))
      products.settings.Set(own, input.settings.values().at(std::string(own.name)));
  }
  const Recipe* recipe = input.settings.Get(key::kARecipe);
  products.settings.Set(key::kOutDtype, kF32);
  if (recipe != nullptr) products.settings.Set(key::kAFormat, recipe->format);

  const Problem& first = products.sample =
      experts.ProductOf(products, 0, BlankOperand(input, layer, k));
  MakePlan(first, ArithmeticOf(ProductArithmetic(input.settings)));
  products.settings.Set(key::kBFormat, first.branches.front().b.format);
  products.n = first.n;
  return products;
}

}  // namespace

Problem Experts::ProductOf(const ExpertProducts& products, int64_t expert,
                           const TensorMap& operand) const {
  Case input = {operand, products.settings};
  for (const auto& [role, stack] : products.stacks)
    input.tensors[role] = PartOfStack(stack, expert, count).value();
  try {
    return Resolve(input);
  } catch (const Error& error) {
    Fail("in the GEMM of an expert's \"w{}\" with rows of {} values: {}", products.digit,
         products.k, InTermsOfTheLayer(error.what(), products.digit));
  }
}

void RequireOnHost(const Layer& layer) {
  if (!layer.experts) return;
  for (const ExpertProducts* products : {&layer.experts->first, &layer.experts->second}) {
    for (const auto& [role, stack] : products->stacks) stack.RequireOnHost();
  }
}

void ResolveExperts(const Case& input, Layer& layer) {
  CheckRecipes(input.settings);
  const Recipe* recipe = input.settings.Get(key::kARecipe);
  if (input.tensors.contains("sfx")) {
    ResolveQuantizedTokens(input, recipe, layer);
  } else if (input.settings.Has(key::kSfaLayout)) {
    Fail("sfa_layout is the layout of \"sfx\", but the tokens are floats. Remove it.");
  } else {
    layer.x = FloatMatrix(input, "x");
    layer.output.shape = input.tensors.at("x").shape;
  }
  const Tensor& w1 = input.tensors.at("w1");
  if (w1.rank() != 3 || w1.items() == 0)
    Fail("\"w1\" is {}, but it must be E x 2I x H.", Describe(w1));

  Experts& experts = layer.experts.emplace();
  experts.count = w1.shape[0];
  ResolveRouting(input, layer.x.shape[0], experts);
  const int64_t hidden = layer.output.shape.back();
  experts.first = ResolveProducts(input, layer, experts, "1", hidden);
  const int64_t multiple = 2 * std::max<int64_t>(layer.gate_order.run, 1);
  if (experts.first.n % multiple != 0) {
    Fail("\"w1\" has {} rows for each expert, but gate and up together need a multiple of {}.",
         experts.first.n, multiple);
  }
  experts.second = ResolveProducts(input, layer, experts, "2", experts.first.n / 2);
  if (experts.second.n != hidden) {
    Fail("\"w2\" is {}, but it must be E x H x I, with E = {}, H = {} and I = {}.",
         Describe(input.tensors.at("w2")), experts.count, hidden, experts.second.k);
  }
  layer.work = experts.slots * 3 * hidden * experts.second.k;
  layer.splits_columns = true;
  layer.couples_rows = recipe != nullptr && recipe->floats.rows == kWhole && !recipe->floats.given;
}

}  // namespace fpemu::ops
