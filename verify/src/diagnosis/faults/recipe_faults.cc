// recipe: the kernel quantizes A in another way than the case says.
#include <fmt/core.h>

#include <algorithm>

#include "diagnosis/fault.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/recipe.h"

namespace fpemu::diagnosis {
namespace {

// A under a recipe, and the problem that has A's per-tensor scale.
struct Requantized {
  std::shared_ptr<const Case> source;
  Problem problem;
  std::shared_ptr<const OperandModel> a;

  Requantized(const Model& model, const Recipe& recipe) : source(model.input) {
    Case changed = *source;
    changed.settings.Set(key::kARecipe, &recipe);
    problem = Resolve(changed);
    problem.scale_a = problem.scale_b = std::nullopt;
    a = std::make_shared<const OperandModel>(OperandOf(changed, problem, 0));
  }
};

void AddRecipe(const Model& model, const Recipe& recipe, const Cause& cause, Faults& faults) {
  std::shared_ptr<const Requantized> kept;
  try {
    kept = std::make_shared<const Requantized>(model, recipe);
  } catch (const Error&) {
    return;  // the recipe cannot take this shape
  }
  const auto apply = [kept, &recipe](Model& faulty) {
    const Requantized own = faulty.input == kept->source ? *kept : Requantized(faulty, recipe);
    faulty.operands[0] = own.a;
    faulty.problem = own.problem;
  };
  faults.push_back({{cause},
                    kCodesOfA | kScalesOfA,
                    apply,
                    recipe.name.ends_with("floor") || recipe.name.ends_with("aiter_away"),
                    true,
                    {{"a_recipe", std::string(recipe.name)}}});
}

}  // namespace

void AddOtherRecipes(const Model& model, Faults& faults) {
  const Recipe* declared = model.settings.Get(key::kARecipe);
  for (const Recipe* recipe : AllRecipes()) {
    if (!declared || declared->Admits(*recipe) || !recipe->of.empty() ||
        recipe->format != declared->format) {
      continue;
    }
    AddRecipe(model, *recipe,
              {.id = "recipe",
               .operand = "a",
               .text = fmt::format("The kernel quantizes A as {} does ({}), not as {}.",
                                   recipe->name, recipe->summary, declared->name),
               .fix = fmt::format("Follow {}'s scale and tie rules; docs/recipes.md compares them.",
                                  declared->name)},
              faults);
  }
}

void AddUndeclaredRecipes(const Drift& drift, const Model& model, Faults& faults) {
  constexpr int64_t kMostElements = int64_t{1} << 26;  // that all recipes together quantize
  const BlockFormat& own = model.operands[0]->format;
  if (model.settings.Has(key::kARecipe) || own.item_bytes() == 1) return;
  int64_t elements = 0;
  for (const Recipe* recipe : AllRecipes()) {
    // On ordinary data, the errors' RMS is within a factor of 3 of these shares.
    const double usual = recipe->floats.integers                    ? 0.005
                         : recipe->format.element.mantissa_bits > 2 ? 0.03
                                                                    : 0.1;
    const double ratio = drift.rms_error / drift.rms_exact / usual;
    if (!(ratio > 1.0 / 3 && ratio < 3) || (!recipe->of.empty() && !recipe->floats.integers))
      continue;
    elements += model.problem.batch * model.problem.m * model.problem.k;
    if (elements > kMostElements) return;
    AddRecipe(model, *recipe,
              {.id = "recipe",
               .operand = "a",
               .text = fmt::format("The kernel quantizes A itself, as {} does ({}).", recipe->name,
                                   recipe->summary),
               .fix = "Use a kernel that keeps A in floats, if the loss is not wanted."},
              faults);
  }
}

}  // namespace fpemu::diagnosis
