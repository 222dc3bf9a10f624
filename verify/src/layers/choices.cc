#include "layers/choices.h"

#include <algorithm>
#include <bit>

#include "fpemu/emu/host_steps.h"
#include "fpemu/formats/error.h"
#include "fpemu/ops/coded.h"
#include "judge/candidates.h"

namespace fpemu::layers {
namespace {

Option Sets(const Settings& values) {
  return [values](Settings& settings) { settings.Update(values); };
}

// One option that changes nothing, if the case declares the setting.
template <typename Value>
Choice Among(const ops::Layer& layer, Key<Value> key, const std::vector<Value>& values) {
  if (layer.settings.Has(key)) return {Sets({})};
  Choice choice;
  for (const Value& value : values) choice.push_back(Sets(Settings().Set(key, value)));
  return choice;
}

Choice Jointly(const Choice& outer, const Choice& inner) {
  Choice both;
  for (const Option& x : outer) {
    for (const Option& y : inner) {
      both.emplace_back([x, y](Settings& settings) {
        x(settings);
        y(settings);
      });
    }
  }
  return both;
}

// Every subset of those points that the layer has, the smaller ones first.
Choice Subsets(const ops::Layer& layer, std::vector<Point> points) {
  // In a GEMM, a step in 16 bits is a loss, which the case has to declare.
  if (layer.settings.Has(key::kRoundAt) || !layer.half || layer.op == Op::kGemm) return {Sets({})};
  const bool is_last_cast = layer.stages.back().points.contains(Point::kResult) &&
                            !layer.output.quantized && layer.output.format == *layer.half;
  std::erase_if(points, [&](Point point) {
    const auto has = [&](const ops::Stage& stage) { return stage.points.contains(point); };
    if (point == Point::kResidual || point == Point::kReloaded) return !layer.norm.value().residual;
    return std::ranges::none_of(layer.stages, has) || (point == Point::kResult && is_last_cast);
  });
  Choice choice;
  for (int size = 0; size <= std::ssize(points); ++size) {
    for (unsigned subset = 0; subset < 1U << points.size(); ++subset) {
      if (std::popcount(subset) != size) continue;
      choice.emplace_back([points, subset](Settings& settings) {
        Points all = settings.Get(key::kRoundAt).value_or(Points());
        for (size_t i = 0; i < points.size(); ++i) {
          all.erase(points[i]);
          if ((subset >> i & 1) != 0) all.insert(points[i]);
        }
        settings.Set(key::kRoundAt, all);
      });
    }
  }
  return choice;
}

bool MayMake(const ops::Layer& layer, const Recipe& recipe) {
  if (const Recipe* declared = layer.settings.Get(key::kOutRecipe)) return declared->Admits(recipe);
  const bool has_global =
      std::ranges::any_of(layer.output.global_scales, [](float global) { return global != 1; });
  const bool by_tile = recipe.nv.tile_rows > 1 || (recipe.floats.rows > 1 && !recipe.floats.given);
  return !recipe.nv.hadamard && !recipe.floats.integers && !by_tile &&
         recipe.floats.given == layer.output.scale_is_given &&
         (!has_global || recipe.nv.form != GlobalForm::kNone);
}

// The recipes that fit a quantized result, and for each of their kinds of scales the layouts.
std::pair<Choice, Choice> RecipesAndLayouts(const ops::Layer& layer) {
  Choice recipes;
  Choice layouts;
  std::map<std::pair<std::string_view, int64_t>, bool> fits;  // by format and block
  for (const Recipe* recipe : AllRecipes()) {
    if (!MayMake(layer, *recipe)) continue;
    const auto [known, is_new] = fits.try_emplace({recipe->format.name, recipe->floats.columns});
    for (const Layout& layout : is_new ? Layouts() : std::span<const Layout>()) {
      const Layout* declared = layer.settings.Get(key::kOutScaleLayout);
      if (declared != nullptr ? declared != &layout : layout.use == LayoutUse::kData) continue;
      const Settings reading =
          Settings().Set(key::kOutRecipe, recipe).Set(key::kOutScaleLayout, &layout);
      if (!ops::Written::Read(layer, reading)) continue;
      layouts.push_back(Sets(reading));
      known->second = true;
    }
    if (known->second) recipes.push_back(Sets(Settings().Set(key::kOutRecipe, recipe)));
  }
  return {recipes, layouts};
}

std::vector<const Recipe*> FormsOf(const Recipe* declared) {
  std::vector<const Recipe*> forms;
  for (const Recipe* recipe : AllRecipes()) {
    if (declared != nullptr && declared->Admits(*recipe)) forms.push_back(recipe);
  }
  return forms;
}

// Where the forms differ much, changing one of the two quantizers alone brings no output nearer.
Choice OneFormForBoth(const ops::Layer& layer, const std::vector<const Recipe*>& forms) {
  Choice choice;
  if (layer.settings.Has(key::kXRecipe) || layer.settings.Has(key::kHRecipe)) return choice;
  for (const Recipe* form : forms)
    choice.push_back(Sets(Settings().Set(key::kXRecipe, form).Set(key::kHRecipe, form)));
  return choice;
}

void AddNormChoices(const ops::Layer& layer, std::vector<Choice>& choices) {
  using enum Point;
  using enum NormTree;
  const Choice roots =
      Among(layer, key::kNormRoot,
            {NormRoot::kExact, NormRoot::kRsqrt, NormRoot::kFusedRsqrt, NormRoot::kQuotient});
  choices.push_back(
      Jointly(Subsets(layer, {kResidual, kReloaded, kNormalized, kResult, kRoot, kMean, kSquares}),
              Among(layer, key::kNormOrder, {NormOrder::kRootFirst, NormOrder::kWeightFirst})));
  choices.push_back(roots);
  choices.push_back(Jointly(
      Jointly(Among<int64_t>(layer, key::kNormThreads, {128, 256, 1024, 512, 64, 32}),
              Among<int64_t>(layer, key::kNormVector, {8, 4, 1, 2, 16})),
      Jointly(
          Among(layer, key::kNormTree, {kPairsThenInOrder, kHalves, kHalvesThenInOrder, kPairs}),
          roots)));
}

}  // namespace

bool IsLarge(const ops::Layer& layer) { return layer.work >= int64_t{1} << 24; }

Settings FirstGuess(const ops::Layer& layer, const Unit* card) {
  Settings settings = ops::WithDefaults(layer);
  if (const Choice products = ProductChoice(layer, card); !products.empty()) {
    // After `exact` comes the card's unit, or one with an instruction for the operands. Only
    // Blackwell has one for NVFP4, and on a large layer a wrong guess costs a whole pass.
    const bool favours_second =
        card != nullptr ||
        (layer.experts && IsLarge(layer) && ops::SampleProduct(layer).value().a.format == kNvfp4);
    products[favours_second && !layer.settings.Has(key::kUnit) && products.size() > 1 ? 1 : 0](
        settings);
  }
  if (!layer.output.quantized) return settings;
  const Choice readings = RecipesAndLayouts(layer).second;
  if (readings.empty()) {
    Fail(
        "no recipe and layout{} store a result of the shape {} as \"out\", {}, and \"out_scale\", "
        "{}. For rows of N values, FP4 codes take N / 2 bytes. NVFP4 has N / 16 e4m3 scales, the "
        "MX "
        "formats N / 32 e8m0 scales, and FP8 one f32 scale for each 128, for each row or in all.",
        layer.settings.Has(key::kOutRecipe) || layer.settings.Has(key::kOutScaleLayout) ||
                !layer.output.global_scales.empty()
            ? " that suit the settings and the global scale"
            : "",
        ToString(layer.output.shape), Describe(layer.output.codes.value()),
        Describe(layer.output.scales.value()));
  }
  readings.front()(settings);
  return settings;
}

std::vector<Choice> ChoicesOf(const ops::Layer& layer) {
  using enum Point;
  const auto has_stage = [&](std::string_view name) {
    return std::ranges::count(layer.stages, name, &ops::Stage::name) > 0;
  };
  std::vector<Choice> choices;
  if (layer.output.quantized) {
    const auto [recipes, layouts] = RecipesAndLayouts(layer);
    choices = {layouts, recipes};
  }
  const std::vector<const Recipe*> forms = FormsOf(layer.settings.Get(key::kARecipe));
  // On a large layer the forms wait for the cheaper choices, as each repeats the first product.
  const bool has_two_forms = has_stage("dispatch") && has_stage("combine") && !layer.x_scales;
  if (has_two_forms && !IsLarge(layer)) choices.push_back(OneFormForBoth(layer, forms));
  if (layer.experts && has_stage("gate"))
    choices.push_back(Among(layer, key::kRouterIn, {RouterIn::kOutput, RouterIn::kIntermediate}));
  if (layer.experts && IsLarge(layer)) {
    choices.push_back(Subsets(layer, {kProduct, kActivation, kResult}));
  } else if (has_stage("gate")) {
    choices.push_back(Subsets(layer, {kProduct, kActivation, kResult, kSigmoid, kExponential}));
  }
  if (has_stage("combine")) {
    using enum SumOrder;
    choices.push_back(
        Jointly(Among(layer, key::kSumOrder, {kSlots, kSlotsFused, kExperts, kExpertsFused}),
                Subsets(layer, {kExpert, kWeighted, kRouter, kTotal})));
    choices.push_back(Among(layer, key::kHRecipe, forms));
  }
  if (layer.experts && IsLarge(layer))
    choices.push_back(Subsets(layer, {kActivation, kSigmoid, kExponential}));
  if (has_stage("gate") || (layer.product && (layer.product->dual() || layer.product->activates))) {
    choices.push_back(Among<ActivationForm>(layer, key::kActivationForm,
                                            {ActivationForms().begin(), ActivationForms().end()}));
  }
  if (has_two_forms && IsLarge(layer)) choices.push_back(OneFormForBoth(layer, forms));
  if (has_stage("dispatch") && !layer.x_scales)
    choices.push_back(Among(layer, key::kXRecipe, forms));
  // The place of the router's weights decides which values around it are rounded.
  if (has_stage("gate") && has_stage("combine")) {
    choices.push_back(
        Jointly(Among(layer, key::kRouterIn, {RouterIn::kOutput, RouterIn::kIntermediate}),
                Subsets(layer, {kResult, kExpert, kWeighted})));
  }
  if (has_stage("rmsnorm")) AddNormChoices(layer, choices);
  return choices;
}

Choice IntermediateChoice(const ops::Layer& layer, const Choice& products) {
  using enum Point;
  const Choice usual_points = Jointly({Subsets(layer, {kSigmoid, kExponential}).front()},
                                      Subsets(layer, {kProduct, kActivation, kResult}));
  return Jointly(Jointly(products, usual_points),
                 Among(layer, key::kRouterIn, {RouterIn::kOutput, RouterIn::kIntermediate}));
}

Choice ProductChoice(const ops::Layer& layer, const Unit* card) {
  std::optional<Problem> problem = ops::SampleProduct(layer);
  if (!problem) return {};
  if (layer.experts && !problem->bias) problem->bias = layer.experts->second.sample.bias;
  const Settings declared = ops::ProductArithmetic(layer.settings);
  Choice choice;
  const auto add = [&](const Problem& own, const Arithmetic& arithmetic) {
    if (!TryPlan(own, arithmetic)) return;
    choice.emplace_back([declared, values = SettingsOf(arithmetic)](Settings& settings) {
      for (const Settings before = ops::ProductArithmetic(settings);
           const auto& [name, value] : before.values())
        settings.Erase(AnyKey(name));
      settings.Update(declared).Update(values);
    });
  };
  for (const judge::Candidate& unit :
       judge::UnitCandidates(*problem, declared, ArithmeticOf(declared), card)) {
    Arithmetic arithmetic = unit.arithmetic();
    if (arithmetic.widen_to == kF16 && !declared.Has(key::kWidenTo)) continue;
    add(*problem, arithmetic);
    if (!judge::HasShortSums(unit.plan.datapath) || declared.Has(key::kKSlice)) continue;
    arithmetic.path.k_slice = unit.plan.promotion.block == 0 ? judge::kPromotion : 64;
    add(*problem, arithmetic);
  }

  const Recipe* recipe = layer.settings.Get(key::kARecipe);
  const bool powers = !layer.experts || (recipe != nullptr && recipe->name.ends_with("pow2"));
  Problem probe = *problem;
  if (layer.experts) probe.a.float_scales.reset();  // those of a row of zeros
  if (!powers || declared.Has(key::kScaleOrder) || !CanScaleInUnit(probe) ||
      (layer.experts && !CanScaleInUnit(layer.experts->second.sample))) {
    return choice;
  }
  const Preparation in_unit = {.scales_in_unit = true};
  for (const judge::Candidate& unit :
       judge::UnitCandidates(Prepared(probe, in_unit), declared, ArithmeticOf(declared), card)) {
    Arithmetic arithmetic = unit.arithmetic();
    arithmetic.preparation.scales_in_unit = true;
    if (!arithmetic.widen_to) add(*problem, arithmetic);
  }
  return choice;
}

}  // namespace fpemu::layers
