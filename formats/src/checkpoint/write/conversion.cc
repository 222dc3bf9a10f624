// The entries of quantize and convert: settles the options, and chooses the way.
#include "fpemu/formats/checkpoint/conversion.h"

#include <algorithm>

#include "checkpoint/conventions.h"
#include "checkpoint/write/converter.h"
#include "checkpoint/write/refusals.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/float_environment.h"

namespace fpemu {
namespace {

namespace fs = std::filesystem;

// The convention of the library that the recipe comes from, or else the most general one.
const Convention& ConventionFor(const Checkpoint& model, const ConversionOptions& options) {
  const Recipe* recipe = options.recipe;
  // Only this one quantizes the experts, which are nearly all of the model, for transformers.
  if (model.config.model_type == "gpt_oss" &&
      (recipe != nullptr ? recipe->format : options.format) == kMxfp4) {
    return FindConvention("gpt-oss");
  }
  for (const Convention& convention : Conventions()) {
    const bool own =
        recipe != nullptr && recipe->name == checkpoint::RecipeNameFor(convention, recipe->format);
    if (own && convention.name != "gpt-oss" && convention.name != "gguf") return convention;
  }
  return FindConvention("compressed-tensors");
}

[[noreturn]] void FailCannotHold(const Convention& to, std::string_view what) {
  Fail("{} cannot hold {}. Its own recipe is {}.", to.name, what,
       to.mxfp4_recipe.empty() ? to.nvfp4_recipe : to.mxfp4_recipe);
}

void SettleRecipe(ConversionOptions& options) {
  const Convention* to = options.convention;
  if (options.recipe == nullptr && options.format) {
    const Convention& owner = to != nullptr ? *to : FindConvention("compressed-tensors");
    const std::string_view name = checkpoint::RecipeNameFor(owner, *options.format);
    if (name.empty()) FailCannotHold(owner, options.format->name);
    options.recipe = &FindRecipe(name);
  }
  const Recipe* recipe = options.recipe;
  if (recipe != nullptr && recipe->nv.form == GlobalForm::kNone &&
      (options.scale.amax || options.scale.global)) {
    Fail(
        "{} has no global scale, so an amax or a global scale would do nothing. Leave it out, or "
        "choose a two-level recipe such as nv_modelopt.",
        recipe->name);
  }
  if (options.scale.amax && options.scale.global)
    Fail("give {} or {}, not both", advice::Option("amax"), advice::Option("global_scale"));
  if (to == nullptr) return;
  if (options.scale_layout != nullptr || options.data_layout != nullptr) {
    Fail("{} keeps codes and scales in one fixed order, so no layout can be chosen", to->name);
  }
  if (recipe != nullptr &&
      (checkpoint::RecipeNameFor(*to, recipe->format).empty() || recipe->nv.hadamard))
    FailCannotHold(*to, fmt::format("what {} makes", recipe->name));
}

checkpoint::OutputKind KindFor(const Checkpoint& source, const fs::path& output,
                               const Convention* to) {
  return checkpoint::KindOfOutput(
      source, output, to,
      to != nullptr && !checkpoint::Is(to, "gguf") && !files::NamesTensorFile(output));
}

// Whether the source is the output already. Nothing then changes, so whatever fpemu does not
// understand still means the same.
bool IsInPlace(const Checkpoint& source, checkpoint::OutputKind kind,
               const ConversionOptions& options) {
  const auto stays = [&](const Weight& weight) {
    const bool fp4 = weight.format && weight.format->element == kE2M1;
    if (fp4 && options.recipe != nullptr && options.recipe->format != weight.format) return false;
    return !weight.scheme ||
           (weight.convention == options.convention && weight.data.layout == nullptr &&
            (!weight.scales || weight.scales->layout == nullptr));
  };
  if (!options.drop.empty() || !source.mismatches.empty() || !source.unreadable.empty() ||
      !std::ranges::all_of(source.weights, stays)) {
    return false;
  }
  if (!source.is_model()) return !kind.folder;
  // Not every loader looks inside for a configuration, so it is moved out where that is safe.
  const bool nested = source.config.files && source.config.files->nested;
  return kind.folder && (!nested || !source.unknowns.empty());
}

Outcome CopyCheckpoint(const Checkpoint& source, const fs::path& output,
                       checkpoint::OutputKind kind, const ConversionOptions& options,
                       const Progress& progress) {
  checkpoint::CheckpointWriter writer(source, output, kind, options.dry_run);
  for (const Weight& weight : source.weights) writer.PassThrough(weight);
  checkpoint::TextFiles configuration;
  if (kind.folder) {
    for (const auto& entry : fs::directory_iterator(source.config.folder)) {
      const fs::path name = entry.path().filename();
      if (checkpoint::DescribesQuantization(name))
        configuration[name] = files::MapAnyFile(entry.path()).text();
    }
  }
  Outcome outcome{fmt::format("{}{}: copied {}, which follow that convention already",
                              options.dry_run ? "dry run, nothing written: " : "",
                              options.convention->name, Counted(source.weights.size(), "weight")),
                  std::vector<std::string>()};
  outcome.lossless = !options.dry_run;
  writer.Write(configuration, progress, outcome);
  return outcome;
}

}  // namespace

void ConversionOptions::ChooseRecipe(std::string_view name) {
  for (const BlockFormat& plain : {kNvfp4, kMxfp4}) {
    if (CanonicalName(name) == plain.name) format = plain;
  }
  if (!format) recipe = &FindRecipe(name);
}

const Layout* FindLayoutFor(std::string_view name, LayoutUse use) {
  const Layout& layout = FindLayout(name);
  if (layout.use != use && layout.use != LayoutUse::kAny) {
    Fail("{} is a layout for {}, so it does not fit {}", layout.name,
         use == LayoutUse::kData ? "scales" : "data",
         advice::Option(use == LayoutUse::kData ? "data_layout" : "scale_layout"));
  }
  return layout.name == "linear" ? nullptr : &layout;
}

Outcome QuantizeCheckpoint(const Checkpoint& source, const fs::path& output,
                           ConversionOptions options, const Progress& progress) {
  const FloatEnvironment environment;
  if (options.recipe == nullptr && !options.format) Fail("quantizing needs a recipe");
  if (options.convention == nullptr) {
    const checkpoint::OutputKind kind = KindFor(source, output, nullptr);
    // fpemu's own names cannot describe layers that another library has quantized.
    const bool keeps_layers =
        source.is_model() &&
        std::ranges::any_of(source.weights, [](const Weight& w) { return w.scheme.has_value(); });
    if (kind.folder || keeps_layers) options.convention = &ConventionFor(source, options);
    if (kind.gguf) options.convention = &FindConvention("gguf");
  }
  SettleRecipe(options);
  return checkpoint::RewriteCheckpoint(source, output, KindFor(source, output, options.convention),
                                       options, true, progress);
}

Outcome ConvertCheckpoint(const Checkpoint& source, const fs::path& output,
                          ConversionOptions options, const Progress& progress) {
  const FloatEnvironment environment;
  if (options.convention == nullptr) Fail("converting needs a convention");
  SettleRecipe(options);
  checkpoint::RefuseProblems(source);
  const checkpoint::OutputKind kind = KindFor(source, output, options.convention);
  const auto counts = [&](const Weight& weight) {
    return options.recipe != nullptr ? weight.format.has_value() : weight.scheme.has_value();
  };
  if (std::ranges::any_of(source.weights, counts)) {
    if (IsInPlace(source, kind, options))
      return CopyCheckpoint(source, output, kind, options, progress);
    return checkpoint::RewriteCheckpoint(source, output, kind, options, false, progress);
  }
  if (options.recipe != nullptr) return QuantizeCheckpoint(source, output, options, progress);
  checkpoint::Drop(source, options.drop, kind);
  Fail("{} has no FP4 weight to convert. To quantize it, give a recipe: {}.", source.path.string(),
       advice::Option("recipe", options.convention->mxfp4_recipe.empty() ? "nvfp4" : "mxfp4"));
}

}  // namespace fpemu
