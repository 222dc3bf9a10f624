#include "case/ignored.h"

#include <algorithm>

#include "case/fit.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/recipe.h"

namespace fpemu::cases {
namespace {

void RefusePartsOfADualGemm(const Case& input) {
  const std::optional<ActivationKind> activation = input.settings.Get(key::kActivation);
  for (const AnyKey setting : std::initializer_list<AnyKey>{
           key::kActivationLimit, key::kActivationSlope, key::kActivationForm, key::kSigmoidDtype,
           key::kActivationDtype, key::kGateDtype}) {
    if (activation || !input.settings.Has(setting)) continue;
    Fail("{} belongs to an activation, but this single product has none. Name it with {}.",
         setting.name, advice::Option(key::kActivation));
  }
  if (input.settings.Has(key::kUpDtype) || activation == ActivationKind::kSiluClamped ||
      activation == ActivationKind::kSwigluOai) {
    Fail(
        "{} needs a gate and an up branch, but this case is a single product. Give \"b1\" and "
        "\"b2\", or say with {} how \"b\" holds both.",
        input.settings.Has(key::kUpDtype) ? "up_dtype" : "this activation",
        advice::Option(key::kGateOrder));
  }
  for (const char* name : {"alpha1", "alpha2", "sfb1", "sfb2", "b1_source", "b2_source"}) {
    if (!input.tensors.contains(name)) continue;
    std::string own = name;
    own.erase(own.find_first_of("12"), 1);
    Fail("\"{}\" belongs to a dual GEMM, but this case is a single product, which takes \"{}\".",
         name, own);
  }
}

void RefusePartsOfASingleProduct(const Case& input) {
  for (const std::string name : {"sfb", "b_source"}) {
    if (!input.tensors.contains(name)) continue;
    const auto own = [&](const char* digit) {
      return std::string(name).insert(name.find('b') + 1, digit);
    };
    Fail(
        "\"{}\" belongs to a single product, but this case is a dual GEMM, which takes \"{}\" and "
        "\"{}\".",
        name, own("1"), own("2"));
  }
}

// The library fpemu::ops takes these away before it resolves a product.
void RefusePartsOfLongerOperations(const Case& input) {
  for (const AnyKey setting : std::initializer_list<AnyKey>{key::kOutRecipe, key::kOutScaleLayout,
                                                            key::kGateOrder, key::kRoundAt}) {
    if (!input.settings.Has(setting)) continue;
    Fail("{} belongs to a product that is gated or quantized, but this takes a plain one.",
         setting.name);
  }
  if (input.settings.Has(key::kGroupAlignment))
    Fail("group_alignment says where the groups of \"offsets\" start, but the case has none.");
  for (const char* name : {"out_scale", "out_global_scale", "residual", "residual_out", "eps",
                           "topk_ids", "topk_weights", "sfa_offsets"}) {
    if (input.tensors.contains(name))
      Fail("\"{}\" has no place in a plain product, and would go unchecked. Remove it.", name);
  }
}

// A dump may still hold a quantizer's codes under their first name, after they were given a role.
bool IsAnOperand(const Case& input, const Tensor& codes) {
  return std::ranges::any_of(std::array{"a", "b", "b1", "b2"}, [&](const char* name) {
    return input.tensors.contains(name) &&
           std::ranges::equal(Contiguous(input.tensors.at(name)).bytes(),
                              Contiguous(codes).bytes());
  });
}

void RefuseAnIdleAmax(const Case& input) {
  if (!input.settings.Has(key::kAAmax)) return;
  const Recipe* recipe = input.settings.Get(key::kARecipe);
  if (!recipe || (recipe->nv.form == GlobalForm::kNone && recipe->floats.rows != kWhole)) {
    Fail("a_amax sets the global scale of a two-level a_recipe, but {}. Remove a_amax.",
         recipe ? std::string(recipe->name) + " has no global scale" : "the case has no recipe");
  }
}

// GPU MODE's view is recognised by its shape, whatever layout is declared.
void RefuseOtherLayoutsOfAView(const Case& input) {
  for (const std::string name : {"sfa", "sfb", "sfb1", "sfb2"}) {
    const std::string_view layout = input.settings.LayoutOf(LayoutKey(name)).name;
    if (layout == "linear" || layout == "blocked_128x4" || !input.tensors.contains(name) ||
        !PlaceSixDimensionalView(input.tensors.at(name))) {
      continue;
    }
    Fail(
        "\"{}\" is the 6-D view of blocked_128x4, but {} is {}. Flatten it, or remove the setting.",
        name, LayoutKey(name).name, layout);
  }
}

}  // namespace

void RefuseWhatWouldBeIgnored(const Case& input) {
  input.settings.RequireSuitFor(Op::kGemm);
  RefusePartsOfLongerOperations(input);
  (BranchNames(input).size() == 1 ? RefusePartsOfADualGemm : RefusePartsOfASingleProduct)(input);
  RefuseAnIdleAmax(input);
  RefuseOtherLayoutsOfAView(input);
}

void RefuseAQuantizersCodes(const Case& input) {
  const auto codes = input.tensors.find("x_codes");
  if (codes == input.tensors.end() || IsAnOperand(input, codes->second)) return;
  Fail(
      "the case has both a product and a quantizer's \"x_codes\", and only one can be checked at "
      "a time. Name the tensors of each in a call of its own.");
}

}  // namespace fpemu::cases
