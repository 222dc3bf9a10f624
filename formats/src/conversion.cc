// Quantize and convert: decides for each weight whether it is copied, repacked or quantized.
#include "fpemu/formats/conversion.h"

#include <fnmatch.h>

#include <algorithm>

#include "fpemu/formats/block_quantizer.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/names.h"
#include "recorded.h"
#include "rescale.h"
#include "tally.h"
#include "weight_writer.h"

namespace fpemu {
namespace {

namespace fs = std::filesystem;

// Matrices that are not linear layers, or that quantizers leave alone: embeddings, the output head
// and the routers of experts.
constexpr const char* kNeverQuantized[] = {
    "*embed*", "*token_embd*", "*wte.*",   "*wpe.*",          "*lm_head*",     "output.weight",
    "*norm*",  "*router*",     "*.gate.*", "*_expert_gate.*", "*ffn_gate_inp*"};

bool Holds(const Convention& convention, const BlockFormat& format) {
  return (format == kNvfp4 && !convention.nvfp4_recipe.empty()) ||
         (format == kMxfp4 && !convention.mxfp4_recipe.empty());
}

int64_t ValuesIn(const std::optional<GlobalScale>& scale) {
  return scale ? std::max<int64_t>(std::ssize(scale->per_matrix), 1) : 0;
}

OutputKind KindFor(const Convention* convention, const fs::path& output) {
  if (convention == nullptr) return OutputKind::kFile;
  if (convention->name != "gguf")
    return NamesTensorFile(output) ? OutputKind::kFile : OutputKind::kFolder;
  if (NamesTensorFile(output) && ExtensionOf(output) != ".gguf") {
    Fail("GGUF is one file. Give the output the extension .gguf, not {}.",
         output.extension().string());
  }
  return OutputKind::kGguf;
}

class Converter {
 public:
  Converter(const Checkpoint& source, const fs::path& output, const ConversionOptions& options,
            bool quantizes_floats, const Progress& progress)
      : source_(source),
        options_(options),
        to_(options.convention),
        quantizes_floats_(quantizes_floats),
        progress_(progress),
        writer_(source, output, KindFor(to_, output)) {
    for (const Weight& weight : source.weights) {
      has_matrices_ |= weight.shape.size() >= 2 && HasValues(weight);
      if (weight.format || IsWanted(weight)) fused_[FusedName(weight.name)].push_back(&weight);
    }
    layers_.convention = to_;
  }

  Outcome Run(bool reports_losses) {
    for (const Weight& weight : source_.weights) {
      if (progress_) {
        progress_("planning", static_cast<double>(&weight - source_.weights.data()) /
                                  static_cast<double>(source_.weights.size()));
      }
      About(weight.name, [&] { Plan(weight); });
    }
    if (quantizes_floats_ && tally_.quantized.empty()) FailNothingToQuantize();
    if (std::ranges::none_of(source_.weights, [](auto& w) { return w.name == "lm_head.weight"; })) {
      layers_.plain.emplace_back("lm_head");  // tied to the embedding
    }
    writer_.Write(layers_, progress_);
    return tally_.Report(source_, to_, writer_.kind(), reports_losses);
  }

 private:
  // Whether a weight in floats is one to quantize.
  bool IsWanted(const Weight& weight) const {
    const auto matches = [&](const std::string& pattern) {
      return fnmatch(pattern.c_str(), weight.name.c_str(), 0) == 0 ||
             fnmatch(pattern.c_str(), LayerName(weight.name).c_str(), 0) == 0;
    };
    if (!quantizes_floats_ || !HasValues(weight) || weight.convention != nullptr ||
        std::ranges::any_of(options_.exclude, matches)) {
      return false;
    }
    const size_t rank = weight.shape.size();
    if (to_ == nullptr) return rank >= 2 || (rank == 1 && !has_matrices_);
    if (source_.config.model_type == "gpt_oss") return IsTransposedInFloats(source_, weight);
    if (std::ranges::any_of(kNeverQuantized, matches)) return false;
    if (rank == 3) return matches("*exp*.weight");
    return rank == 2 && (weight.name.ends_with(".weight") || source_.weights.size() == 1);
  }

  void Plan(const Weight& weight) {
    if (weight.name.ends_with(".pre_quant_scale") && to_ != nullptr && to_->name != "modelopt") {
      Fail(
          "this AWQ scale belongs on the layer's input, and {} has no place for it. The model "
          "would compute something else.",
          to_->name);
    }
    if (weight.format && to_ != nullptr) return PlanQuantized(weight);
    if (!weight.format && IsWanted(weight) && PlanQuantize(weight, *options_.recipe)) return;
    writer_.PassThrough(weight, tally_.undecoded);
    ++tally_.copied;
    if (weight.shape.size() == 2 && HasValues(weight) && weight.name.ends_with(".weight")) {
      layers_.plain.push_back(LayerName(weight.name));
    }
  }

  void PlanQuantized(const Weight& weight) {
    const BlockFormat& native = to_->mxfp4_recipe.empty() ? kNvfp4 : kMxfp4;
    const BlockFormat& format = options_.recipe != nullptr && !quantizes_floats_
                                    ? options_.recipe->format
                                : Holds(*to_, *weight.format) ? *weight.format
                                                              : native;
    if (format == *weight.format) return PlanRepack(weight);
    if (PlanRescale(weight, format)) return;
    if (!options_.requantize && options_.recipe == nullptr) {
      Fail(
          "it is {}, and {} holds {}, which cannot give the same values. Add --requantize to "
          "quantize it again, with a second rounding error.",
          weight.type, to_->name, format.name);
    }
    const bool fits = options_.recipe != nullptr && options_.recipe->format == format;
    const Recipe& recipe =
        fits ? *options_.recipe
             : FindRecipe(format == kNvfp4 ? to_->nvfp4_recipe : to_->mxfp4_recipe);
    if (!PlanQuantize(weight, recipe)) {
      Fail("its rows of {} elements are no whole number of {} blocks", weight.shape.back(),
           format.name);
    }
  }

  // Notes the layer for the configuration, and returns its activations' scale in the output.
  std::optional<GlobalScale> Admit(const Weight& weight, const BlockFormat& format) {
    Forget(writer_.metadata(), weight);
    if (to_ == nullptr) return std::nullopt;
    (format == kNvfp4 ? layers_.nvfp4 : layers_.mxfp4).push_back(LayerName(weight.name));
    const bool wanted = weight.input_global || (weight.format && *weight.format != kNvfp4 &&
                                                source_.config.quantizes_activations);
    if (format == kNvfp4 && weight.input_global) {
      layers_.nvfp4_activations = true;
      return InForm(*weight.input_global, to_->form, tally_.input_change);
    }
    const bool recorded =
        format == kMxfp4 && writer_.kind() == OutputKind::kFolder && to_->name != "gpt-oss";
    layers_.mxfp4_activations |= wanted && recorded;
    if (weight.input_global) tally_.input_scale_dropped.push_back(weight.name);
    if (wanted && !recorded && !weight.input_global) tally_.weights_only.push_back(weight.name);
    return std::nullopt;
  }

  WeightWriter::Globals GlobalsFor(const BlockFormat& format,
                                   const std::optional<GlobalScale>& global,
                                   const std::optional<GlobalScale>& input) const {
    if (to_ == nullptr) return {global ? global->form : GlobalForm::kNone, ValuesIn(global)};
    const bool required = format == kNvfp4 && writer_.kind() != OutputKind::kGguf;
    return {to_->form, std::max<int64_t>(ValuesIn(global), required ? 1 : 0), ValuesIn(input)};
  }

  std::optional<GlobalScale> Converted(const std::optional<GlobalScale>& global,
                                       const std::string& name) {
    if (!global || to_ == nullptr) return global;
    double change = 0;
    const GlobalScale converted = InForm(*global, to_->form, change);
    if (change > 0) tally_.rounded_globals.push_back(name);
    tally_.global_change = std::max(tally_.global_change, change);
    return converted;
  }

  void PlanRepack(const Weight& weight) {
    const BlockFormat& format = *weight.format;
    const auto input = Admit(weight, format);
    ++tally_.repacked;
    if (weight.convention == to_ && weight.data.layout == nullptr &&
        (!weight.scales || weight.scales->layout == nullptr)) {
      return writer_.PassThrough(weight, tally_.undecoded);
    }
    const auto global = Converted(weight.global, weight.name);
    const WeightWriter parts(options_, weight.name, weight.shape, format,
                             GlobalsFor(format, global, input));
    const bool nan_changes =
        (weight.decoder == Decoder::kGgml) != (writer_.kind() == OutputKind::kGguf);
    writer_.Add(weight.data.name, parts.headings(), [=, this, &weight](TensorWriter& file) {
      ForEachPart(weight, [&](const Weight& part) {
        const Quantized quantized = LoadQuantized(part);
        if (nan_changes) tally_.CountNanScales(quantized);
        parts.Append(file, quantized);
      });
      parts.WriteGlobals(file, global, input);
    });
  }

  // The largest of `measure` over the parts of the weights that share this one's global scale.
  double OverGroup(const Weight& weight, std::map<std::string, double>& known,
                   const std::function<double(const Weight&)>& measure) const {
    const std::string key = to_ != nullptr ? FusedName(weight.name) : weight.name;
    if (known.contains(key)) return known[key];
    double largest = 0;
    for (const Weight* member : to_ != nullptr ? fused_.at(key) : std::vector{&weight}) {
      ForEachPart(*member, [&](const Weight& part) { largest = std::max(largest, measure(part)); });
    }
    return known[key] = largest;
  }

  bool PlanRescale(const Weight& weight, const BlockFormat& format) {
    if (weight.format->element != kE2M1 || weight.shape.back() % format.block != 0) return false;
    std::optional<GlobalScale> global;
    if (format == kNvfp4) {
      global = {MultiplierFor(OverGroup(weight, largest_scales_, [](const Weight& part) {
        return part.format && part.format->element == kE2M1 ? LargestScaleInUse(LoadQuantized(part))
                                                            : 0;
      }))};
    }
    const float multiplier = global ? global->stored : 1;
    bool exact = true;
    ForEachPart(weight, [&](const Weight& part) {
      exact = exact && ExactScales(LoadQuantized(part), format, multiplier);
    });
    if (!exact) return false;
    ++tally_.rescaled;
    const auto input = Admit(weight, format);
    global = Converted(global, weight.name);
    const WeightWriter parts(options_, weight.name, weight.shape, format,
                             GlobalsFor(format, global, input));
    writer_.Add(weight.data.name, parts.headings(), [=, &weight](TensorWriter& file) {
      ForEachPart(weight, [&](const Weight& part) {
        const Quantized old = LoadQuantized(part);
        parts.Append(file, {format, old.codes, ExactScales(old, format, multiplier).value()});
      });
      parts.WriteGlobals(file, global, input);
    });
    return true;
  }

  // False if the blocks do not divide the weight.
  bool PlanQuantize(const Weight& weight, const Recipe& recipe) {
    const BlockFormat& format = recipe.format;
    const bool transposed =
        !weight.format && to_ != nullptr && IsTransposedInFloats(source_, weight);
    Shape shape = weight.shape;
    if (transposed || (recipe.nv.hadamard && shape.size() >= 2))
      std::swap(shape.end()[-2], shape.back());
    const bool in_gguf = writer_.kind() == OutputKind::kGguf;
    if (shape.back() % (in_gguf ? GgmlTypeOf(format).elements : format.block) != 0) {
      tally_.indivisible.push_back(fmt::format("{} {}", weight.name, ToString(weight.shape)));
      return false;
    }
    (weight.format ? tally_.requantized : tally_.quantized).push_back(weight.name);
    tally_.recipes.emplace(recipe.name);
    const auto input = Admit(weight, format);
    const auto any_global = BlockQuantizer(recipe, kF32, 1).global();
    const WeightWriter parts(options_, weight.name, shape, format,
                             GlobalsFor(format, any_global, input));
    if (to_ == nullptr) parts.Record(writer_.metadata(), recipe);
    writer_.Add(weight.data.name, parts.headings(),
                [=, this, &weight, &recipe](TensorWriter& file) {
                  const auto global = WriteQuantized(weight, recipe, transposed, parts, file);
                  parts.WriteGlobals(file, Converted(global, weight.name), input);
                });
    return true;
  }

  std::optional<GlobalScale> WriteQuantized(const Weight& weight, const Recipe& recipe,
                                            bool transposed, const WeightWriter& parts,
                                            TensorWriter& file) {
    QuantizeOptions scale = options_.scale;
    if (recipe.nv.form != GlobalForm::kNone && !recipe.nv.hadamard && !scale.amax &&
        !scale.global) {
      scale.amax = OverGroup(weight, amaxes_,
                             [](const Weight& part) { return FiniteAmax(LoadValues(part)); });
    }
    std::optional<GlobalScale> global;
    int64_t nonfinite = 0;
    const auto write = [&](const Weight& part) {
      const Tensor values = LoadValues(part);
      const Quantized quantized =
          Quantize(transposed ? Permute(values, {1, 0}) : values, recipe, scale);
      parts.Append(file, quantized);
      global = quantized.global;
      nonfinite += quantized.nonfinite_blocks;
      if (weight.format) tally_.AddError(values, Dequantize(quantized));
    };
    if (transposed || (parts.takes_parts() && !recipe.nv.hadamard && recipe.nv.tile_rows == 1)) {
      ForEachPart(weight, write, transposed ? weight.shape[1] : 0);
    } else {
      write(weight);
    }
    if (nonfinite > 0)
      tally_.nonfinite.push_back(fmt::format("{} ({})", weight.name, Counted(nonfinite, "block")));
    return global;
  }

  [[noreturn]] void FailNothingToQuantize() const {
    if (!tally_.indivisible.empty()) {
      Fail(
          "{} needs rows of a whole number of blocks of {}, which does not fit {}. Pad with zeros.",
          options_.recipe->name,
          writer_.kind() == OutputKind::kGguf ? GgmlTypeOf(options_.recipe->format).elements
                                              : options_.recipe->format.block,
          FirstNames(tally_.indivisible));
    }
    Fail("{} has no {} in F32, BF16 or F16 to quantize. `fpemu inspect` shows what it holds.",
         source_.path.string(),
         to_ != nullptr ? "linear layer (a matrix called P.weight)" : "tensor");
  }

  const Checkpoint& source_;
  const ConversionOptions& options_;
  const Convention* to_;
  bool quantizes_floats_;
  const Progress& progress_;
  CheckpointWriter writer_;
  QuantizedLayers layers_;
  bool has_matrices_ = false;
  std::map<std::string, std::vector<const Weight*>> fused_;
  std::map<std::string, double> amaxes_;
  std::map<std::string, double> largest_scales_;
  Tally tally_;
};

// The convention of the library that the recipe comes from, or else the most general one.
const Convention& ConventionFor(const Recipe& recipe) {
  for (const Convention& convention : Conventions()) {
    const bool own =
        recipe.name == convention.nvfp4_recipe || recipe.name == convention.mxfp4_recipe;
    if (own && convention.name != "gpt-oss" && convention.name != "gguf") return convention;
  }
  return FindConvention("compressed-tensors");
}

void CheckOptions(const ConversionOptions& options) {
  const Recipe* recipe = options.recipe;
  const Convention* to = options.convention;
  if (recipe != nullptr && recipe->nv.form == GlobalForm::kNone &&
      (options.scale.amax || options.scale.global)) {
    Fail(
        "{} has no global scale, so an amax or a global scale would do nothing. Leave it out, or "
        "choose a two-level recipe such as nv_modelopt.",
        recipe->name);
  }
  if (to == nullptr) return;
  if (options.scale_layout != nullptr || options.data_layout != nullptr) {
    Fail("{} keeps codes and scales in one fixed order, so no layout can be chosen", to->name);
  }
  if (recipe != nullptr && (!Holds(*to, recipe->format) || recipe->nv.hadamard)) {
    Fail("{} cannot hold what {} makes. Its own recipe is {}.", to->name, recipe->name,
         to->mxfp4_recipe.empty() ? to->nvfp4_recipe : to->mxfp4_recipe);
  }
}

}  // namespace

Outcome QuantizeCheckpoint(const Checkpoint& source, const fs::path& output,
                           ConversionOptions options, const Progress& progress) {
  const FloatEnvironment environment;
  if (options.recipe == nullptr) Fail("quantizing needs a recipe");
  if (options.convention == nullptr) {
    if (ExtensionOf(output) == ".gguf") {
      options.convention = &FindConvention("gguf");
    } else if (!source.config.folder.empty() && !NamesTensorFile(output)) {
      options.convention = &ConventionFor(*options.recipe);
    }
  }
  CheckOptions(options);
  if (options.convention != nullptr) RefuseProblems(source);
  return Converter(source, output, options, true, progress).Run(false);
}

Outcome ConvertCheckpoint(const Checkpoint& source, const fs::path& output,
                          const ConversionOptions& options, const Progress& progress) {
  const FloatEnvironment environment;
  if (options.convention == nullptr) Fail("converting needs a convention");
  CheckOptions(options);
  RefuseProblems(source);
  if (std::ranges::any_of(source.weights, [](const Weight& w) { return w.format.has_value(); })) {
    return Converter(source, output, options, false, progress).Run(true);
  }
  if (options.recipe != nullptr) return QuantizeCheckpoint(source, output, options, progress);
  Fail("{} has no FP4 weight to convert. To quantize it, give a recipe: --recipe {}.",
       source.path.string(),
       options.convention->nvfp4_recipe.empty() ? options.convention->mxfp4_recipe
                                                : options.convention->nvfp4_recipe);
}

}  // namespace fpemu
