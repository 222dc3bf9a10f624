#include "quantizer/diagnosis/diagnose.h"

#include <fmt/core.h>

#include <algorithm>

#include "quantizer/diagnosis/verdicts.h"

namespace fpemu::quantizer {

Diagnosis Diagnose(const Subject& subject) {
  const std::optional<Dump> dump = Dump::Of(subject);
  if (!dump) return {};
  Diagnosis diagnosis = {&dump->recipe(), dump->plain_data_layout, dump->plain_scale_layout};
  if (const std::vector<const Recipe*>& others = dump->with_these_bytes();
      !others.empty() && subject.recipe != nullptr &&
      std::ranges::none_of(others,
                           [&](const Recipe* other) { return subject.recipe->Admits(*other); })) {
    diagnosis.causes = {
        {"recipe", subject.codes_name, true,
         fmt::format("The bytes are exactly those of {} ({}), not of {}.", others[0]->name,
                     others[0]->summary, subject.recipe->name),
         fmt::format("Follow {}'s scale and tie rules; docs/recipes.md compares them.",
                     subject.recipe->name),
         Settings().Set(std::string(subject.recipe_setting), others[0]->name)}};
    return diagnosis;
  }
  Verdicts scales = JudgeScales(*dump);
  // A kernel may use the right scale, and store another.
  const bool under_right_scales = !scales.right && CodesAreRight(*dump, {});
  Verdicts codes = under_right_scales ? Verdicts{.right = true} : JudgeCodes(*dump, scales);
  // Where the scales follow no rule, the codes may still be right for them.
  if (!scales.factor && !codes.right && CodesAreRight(*dump, {.factor = 1})) {
    codes = {.right = true};
    scales.factor = 1;
  }
  const auto has = [](const Verdicts& verdicts, std::string_view id) {
    return !verdicts.causes.empty() && verdicts.causes[0].id == id;
  };
  // One cause beats two that add up to it.
  if (!scales.factor && !codes.right && !has(codes, "unwritten") && !has(codes, "recipe") &&
      !has(codes, "global-scale")) {
    if (const std::optional<Verdicts> source = MisreadSource(*dump))
      std::tie(scales, codes) = std::pair(Verdicts(), *source);
  }
  if (has(codes, "unwritten") && has(scales, "global-scale")) codes = {};
  if (has(codes, "unwritten") && !scales.right &&
      (scales.causes.empty() || has(scales, "unwritten"))) {
    const std::optional<Verdicts> source =
        codes.causes[0].confirmed ? std::nullopt : MisreadSource(*dump);
    if (source) codes = *source;
    if (!source) codes.causes[0].text += " So are the scales there.";
    scales = {};
  }
  diagnosis.is_a_gain = scales.is_a_gain || codes.is_a_gain;
  diagnosis.both_wrong = !scales.right && !codes.right && !has(codes, "unwritten") &&
                         !(has(codes, "data-layout") && scales.causes.empty()) &&
                         !(has(scales, "scale-layout") && has(codes, "data-layout"));
  for (const Verdicts* part : {&scales, &codes}) {
    diagnosis.causes.insert(diagnosis.causes.end(), part->causes.begin(), part->causes.end());
    diagnosis.findings.insert(diagnosis.findings.end(), part->findings.begin(),
                              part->findings.end());
  }
  if (scales.right && !codes.right && !dump->recipe().floats.given) {
    diagnosis.findings.push_back(
        {"scales",
         fmt::format("The scales are right: they are {}, and exactly those of {}.",
                     dump->scale_site().layout().name,
                     RecipeNames(dump->with_these_scales().empty() ? std::vector{&dump->recipe()}
                                                                   : dump->with_these_scales()))});
  }
  if (codes.right && !scales.right)
    diagnosis.findings.push_back({"codes", scales.factor && !under_right_scales
                                               ? "Every code is right for its stored scale."
                                               : "Every code is right."});
  if (has(scales, "recipe") && scales.causes[0].confirmed)
    diagnosis.scale_layout = &dump->scale_site().layout();
  if (has(scales, "scale-layout") && subject.scale_layout == nullptr)
    diagnosis.scale_layout = nullptr;
  return diagnosis;
}

}  // namespace fpemu::quantizer
