#include "checkpoint/write/converter.h"

#include <algorithm>
#include <deque>

#include "checkpoint/architecture.h"
#include "checkpoint/conventions.h"
#include "checkpoint/marks.h"
#include "checkpoint/recorded.h"
#include "checkpoint/write/loader_limits.h"
#include "checkpoint/write/refusals.h"
#include "checkpoint/write/rescale.h"
#include "checkpoint/write/selection.h"
#include "checkpoint/write/weight_coder.h"
#include "fpemu/formats/advice.h"

namespace fpemu::checkpoint {
namespace {

class Converter {
 public:
  Converter(const Checkpoint& source, const std::filesystem::path& output, OutputKind kind,
            const ConversionOptions& options, bool quantizes_floats)
      : source_(source),
        options_(options),
        to_(options.convention),
        dialect_(to_ != nullptr ? DialectOf(*to_) : nullptr),
        kind_(kind),
        writer_(source, output, kind, options.dry_run),
        coder_(options, writer_, tally_) {
    if (quantizes_floats) selection_.emplace(source, options);
    if (to_ != nullptr || source.is_model()) {
      RefuseProblems(source);
      dropped_ = Drop(source, options.drop, kind);
      RefuseMismatches(source, dropped_.activations);
      ForgetMarks(writer_.metadata());
    }
    if (to_ != nullptr && writer_.metadata().contains("format") && !kind.gguf)
      writer_.metadata()["format"] = "pt";
    plan_ = {.convention = to_, .renamed = RenamingOf(source.config) != Renaming::kNone};
  }

  Outcome Run(const Progress& progress) {
    PlanCache();
    for (const Weight& weight : source_.weights) {
      if (!dropped_.tensors.contains(weight.name)) files::About(weight.name, [&] { Sort(weight); });
    }
    size_t planned = 0;
    for (const Step& step : steps_) {
      if (progress) progress("planning", static_cast<double>(planned++) / steps_.size());
      if (step.layer != nullptr) {
        files::About(step.layer->weight.name, [&] { Plan(*step.layer); });
      } else {
        writer_.PassThrough(*step.copied);
      }
    }
    if (selection_ && tally_.quantized.empty() && tally_.requantized.empty())
      FailNothingToQuantize();
    if (to_ != nullptr) FinishPlan();

    Outcome outcome{.lossless = !selection_};
    if (!selection_) outcome.losses.emplace();
    std::vector<std::string>& losses = outcome.losses ? *outcome.losses : outcome.warnings;
    losses = dropped_.losses;
    if (source_.kv_cache && dropped_.kv_cache)
      losses.emplace_back("the KV cache is no longer quantized");
    writer_.Write(kind_.folder ? WriteModelConfig(source_.config, plan_) : TextFiles(), progress,
                  outcome);
    tally_.Report(source_, options_, outcome);
    outcome.lossless &= losses.empty() && !options_.dry_run;
    return outcome;
  }

 private:
  // A weight that will be quantized in the output, in the shape [..., N, K].
  struct Layer {
    Weight weight;
    bool from_values = false;  // chosen by `quantize`
    bool transposed = false;   // see WeightWriter
  };

  // One of the two is set. Tensors are written in the order of these.
  struct Step {
    const Layer* layer = nullptr;
    const Weight* copied = nullptr;
  };

  bool ChecksLoader() const { return kind_.folder && !options_.other_loader; }

  int BlockFor(const BlockFormat& format) const {
    return kind_.gguf ? files::GgmlTypeOf(format).elements : format.block;
  }

  bool Divides(const Weight& weight, const Recipe& recipe) const {
    const bool by_columns = recipe.nv.hadamard && weight.shape.size() >= 2;
    return weight.shape.end()[by_columns ? -2 : -1] % BlockFor(recipe.format) == 0;
  }

  // Adds the steps for a weight: a copy, or its layers.
  void Sort(const Weight& stored) {
    std::string reason = selection_ ? selection_->WhyLeft(stored) : "not asked for";
    const Weight weight = to_ != nullptr ? WithKLast(source_, stored) : stored;
    if (reason.empty() && !Divides(weight, *options_.recipe)) {
      tally_.indivisible.push_back(fmt::format("{} {}", stored.name, ToString(stored.shape)));
      reason = "blocks do not divide its rows";
    }
    if (!reason.empty() && (!stored.scheme || to_ == nullptr)) return Leave(stored, reason);
    if (stored.transforms) {
      Fail(
          "it has the tensors of AWQ or SVDQuant, such as pre_quant_scale, which fpemu keeps only "
          "in an unchanged ModelOpt folder. `fpemu dequantize` folds them into the weights.");
    }
    Forget(writer_.metadata(), stored);
    if (weight.shape.size() <= 2 || to_ == nullptr) return AddLayer({weight, reason.empty()});
    const StackForm form = StackFormFor(source_, stored, to_);
    if (form == StackForm::kNone) {
      Fail("it is a stack of experts, {}, and {} has no form for those of this model that loads",
           ToString(weight.shape), to_->name);
    }
    if (form != StackForm::kSplit)
      return AddLayer({weight, reason.empty(), form == StackForm::kTransposed});
    for (Weight& expert : SplitExperts(source_, stored))
      AddLayer({std::move(expert), reason.empty()});
  }

  void AddLayer(Layer layer) {
    const Weight& weight = layers_.emplace_back(std::move(layer)).weight;
    steps_.push_back({.layer = &layers_.back()});
    if (!selection_ || selection_->by_role()) coder_.Fuse(weight);
  }

  void Leave(const Weight& weight, const std::string& reason) {
    if (weight.convention != nullptr && to_ != nullptr && !kind_.gguf && !HasValues(weight))
      Fail("it is {}, which fpemu does not decode and only GGUF holds", weight.type);
    steps_.push_back({.copied = &weight});
    ++tally_.copied;
    if (weight.shape.size() < 2 || !HasValues(weight) || weight.scheme) return;
    floats_.push_back(&weight);
    if (selection_ && selection_->by_role() && weight.convention == nullptr)
      tally_.left.push_back({&weight, reason});
  }

  void Plan(const Layer& layer) {
    const Weight& weight = layer.weight;
    if (to_ == nullptr) return PlanQuantize(weight, *options_.recipe, {});
    CheckPlace(weight);
    if (layer.from_values)
      return PlanQuantize(weight, *options_.recipe, Admit(layer, options_.recipe->format));
    const bool fp4 = weight.format && weight.format->element == kE2M1;
    const bool chosen = fp4 && options_.recipe != nullptr && !selection_;
    if (chosen ? options_.recipe->format == weight.format : HoldsWeights(weight))
      return PlanKeep(layer);

    const BlockFormat& format = options_.recipe != nullptr && !selection_ ? options_.recipe->format
                                : to_->mxfp4_recipe.empty()               ? kNvfp4
                                                                          : kMxfp4;
    const bool may_requantize = !selection_ && (options_.requantize || options_.recipe != nullptr);
    if (fp4 && weight.shape.back() % BlockFor(format) == 0) {
      // Whether the activations can follow matters only once the weights can.
      const WeightCoder::Target target = TargetFor(layer, format);
      if (coder_.PlanRescale(weight, format, target)) {
        Admit(layer, format);
        return;
      }
    }
    if (!may_requantize) {
      Fail("it is {}, which fpemu cannot write for {} with the same values. {}", weight.type,
           to_->name,
           selection_
               ? fmt::format("To quantize it again, name it with {}.", advice::Option("include"))
               : fmt::format("Add {} to quantize it again, with a second rounding error.",
                             advice::Switch("requantize")));
    }
    const Recipe& recipe =
        options_.recipe != nullptr ? *options_.recipe : FindRecipe(RecipeNameFor(*to_, format));
    if (!Divides(weight, recipe)) {
      Fail("its rows of {} elements are no whole number of {} blocks", weight.shape.back(),
           format.name);
    }
    PlanQuantize(weight, recipe, Admit(layer, format));
  }

  // Fails on a layer that the convention's loader would not take quantized.
  void CheckPlace(const Weight& weight) const {
    if (weight.shape.size() == 2 && Is(to_, "gpt-oss"))
      Fail("it is a dense layer, and gpt-oss holds only stacks of experts");
    const Role role = RoleOf(source_.config, weight);
    if (kind_.folder && !kind_.gguf && (role == Role::kEmbedding || role == Role::kConv1D)) {
      Fail(
          "it is quantized but is no linear layer, and {} takes no other. `fpemu dequantize` "
          "gives a model that can be quantized again.",
          to_->name);
    }
  }

  bool HoldsWeights(const Weight& weight) const {
    if (weight.format && !RecipeNameFor(*to_, *weight.format).empty()) return true;
    if (dialect_ == nullptr || !weight.scheme || weight.shape.size() != 2) return false;
    return dialect_->holds(*weight.scheme, weight.activations) ||
           dialect_->holds(*weight.scheme, std::nullopt);
  }

  void PlanKeep(const Layer& layer) {
    const Weight& weight = layer.weight;
    const WeightCoder::Target target = Admit(layer, weight.format);
    if (weight.format) return coder_.PlanRepack(weight, target);
    AddTiles(writer_, *to_, weight);
    ++tally_.repacked;
  }

  void PlanQuantize(const Weight& weight, const Recipe& recipe, const WeightCoder::Target& target) {
    if (weight.scheme) {
      tally_.requantized.push_back(weight.name);
    } else {
      tally_.quantized.push_back(&weight);
    }
    coder_.PlanQuantize(weight, recipe, target);
  }

  // The activations of a layer whose weights will be in `format`; nothing there keeps FP8 tiles.
  std::optional<Scheme> ActivationsFor(const Weight& weight,
                                       const std::optional<BlockFormat>& format) const {
    if (dropped_.activations) return std::nullopt;
    // Whoever asks for other values in MXFP4 expects activations in MXFP4 too.
    const bool follows = weight.activations == SchemeOf(kNvfp4) && format == kMxfp4 &&
                         (options_.requantize || options_.recipe != nullptr);
    return follows ? SchemeOf(kMxfp4, true) : weight.activations;
  }

  WeightCoder::Target TargetFor(const Layer& layer, const std::optional<BlockFormat>& format) {
    const Weight& weight = layer.weight;
    WeightCoder::Target target{.transposed = layer.transposed};
    target.single_level = format == kNvfp4 && ChecksLoader() &&
                          LoaderSkipsGlobalScale(source_, *to_, LayerName(weight.name));
    if (weight.input_global && ActivationsFor(weight, format) == SchemeOf(kNvfp4))
      target.input_global = InForm(*weight.input_global, to_->form, tally_.input_change);
    return target;
  }

  // Adds the layer to the new configuration. Fails if the output cannot describe the layer.
  WeightCoder::Target Admit(const Layer& layer, const std::optional<BlockFormat>& format) {
    const Weight& weight = layer.weight;
    const Scheme weights = format ? SchemeOf(*format) : weight.scheme.value();
    const std::optional<Scheme> activations = ActivationsFor(weight, format);
    const bool held = dialect_ != nullptr
                          ? dialect_->holds(weights, activations)
                          : !activations || (weights == SchemeOf(kNvfp4) && activations == weights);
    if (!held && !activations) Fail("{} has no {} weights alone", to_->name, Describe(weights));
    // Only a configuration tells of activations that have no stored scale.
    if (activations && (!held || (activations->dynamic && !kind_.folder))) {
      Fail(
          "its activations are {}, which {} cannot record for {} weights. To quantize the weights "
          "alone, add {}.",
          Describe(*activations), held ? "a lone file" : to_->name, Describe(weights),
          advice::List("drop", {"activations"}));
    }
    if (activations != weight.activations)
      (activations ? tally_.activations_changed : tally_.activations_dropped)
          .push_back(weight.name);
    const std::string name = LayerName(weight.name);
    plan_.quantized.push_back({name, weights, activations});
    if (activations == kFp8PerTensor && weight.input_scale) {
      if (weight.input_scale->items() != 1) Fail("it has an input scale for each expert");
      AddFloatScales(writer_, *to_, weight.data.name,
                     name + (layer.transposed ? "_input_scale" : ".input_scale"),
                     *weight.input_scale, kFp8PerTensor);
    }
    return TargetFor(layer, format);
  }

  void PlanCache() {
    if (!source_.kv_cache || dropped_.kv_cache) return;
    const bool held =
        kind_.folder && dialect_ != nullptr && dialect_->holds_cache(*source_.kv_cache);
    // ModelOpt alone takes a cache with no scales, as scales of 1.
    if (!held || (source_.cache_scales.empty() && !Is(to_, "modelopt"))) {
      Fail(
          "the KV cache is {}{}, which fpemu cannot record in {}. To leave the cache in floats, "
          "add {}.",
          Describe(*source_.kv_cache), held ? " with no scales" : "",
          kind_.folder && to_ != nullptr ? to_->name : "a lone file",
          advice::List("drop", {"kv-cache"}));
    }
    plan_.kv_cache = source_.kv_cache;
    AddCacheScales(writer_, *to_, source_);
    for (const CacheScale& scale : source_.cache_scales) dropped_.tensors.insert(scale.tensor);
  }

  // Names the layers that stay in floats, and checks the model as a whole.
  void FinishPlan() {
    std::set<std::string> quantized;
    for (const PlannedLayer& layer : plan_.quantized) quantized.insert(FusedName(layer.name));
    std::set<std::string> plain;
    for (const Weight* weight : floats_) {
      const std::string layer = LayerName(weight->name);
      if (weight->shape.size() == 2 && layer != weight->name) plain.insert(layer);
      if (selection_ && quantized.contains(FusedName(layer))) tally_.half_fused.push_back(layer);
      if (RoleOf(source_.config, *weight) == Role::kExperts) plain.emplace(ParentOf(layer));
    }
    for (const PlannedLayer& layer : plan_.quantized) {
      const std::string module(ParentOf(layer.name));
      if (module.ends_with("experts") && plain.contains(module))
        Fail("the stacks of {} would be quantized only in part, which no loader takes", module);
    }
    for (const std::string& head : TiedHeads(source_)) plain.insert(head);
    // transformers gives most heads this name, whatever their files call them.
    const auto is_head = [](const PlannedLayer& layer) {
      return LastPart(layer.name) == "lm_head" || layer.name == "embed_out";
    };
    if (std::ranges::none_of(plan_.quantized, is_head)) plain.emplace("lm_head");
    plan_.plain = {plain.begin(), plain.end()};
    plan_.unpacks = ShouldUnpack(source_, plan_);
    if (!ChecksLoader()) return;
    CheckLoaderLimits(source_, plan_, floats_);
    CheckFusedScales();
  }

  // Servers join such layers under one global scale. Layers from a library that keeps them apart,
  // such as torchao, may each have their own.
  void CheckFusedScales() const {
    const auto fuses = [](const Convention* convention) {
      return Is(convention, "modelopt") || Is(convention, "compressed-tensors");
    };
    std::map<std::string, const Weight*> first;
    for (const Layer& layer : layers_) {
      const Weight& weight = layer.weight;
      if (!fuses(to_) || fuses(weight.convention) || !weight.global || layer.from_values ||
          (options_.recipe != nullptr && options_.recipe->format != kNvfp4)) {
        continue;
      }
      const Weight& other = *first.emplace(FusedName(weight.name), &weight).first->second;
      if (other.global && other.global->AllStored() == weight.global->AllStored()) continue;
      Fail(
          "{} and {} have different global scales, but servers of {} join those layers under one. "
          "For a loader that keeps them apart, such as transformers, add {}.",
          other.name, weight.name, to_->name, advice::Switch("other_loader"));
    }
  }

  [[noreturn]] void FailNothingToQuantize() const {
    if (!tally_.indivisible.empty()) {
      Fail(
          "{} needs rows of a whole number of blocks of {}, which does not fit {}. Pad with zeros.",
          options_.recipe->name, BlockFor(options_.recipe->format), FirstNames(tally_.indivisible));
    }
    const auto largest = std::ranges::max_element(tally_.left, {}, [](const Tally::Left& left) {
      return std::pair(left.weight->name != WithoutNumbers(left.weight->name),
                       ItemCount(left.weight->shape));
    });
    Fail("{} has no {} in F32, BF16 or F16 to quantize{}. `fpemu inspect` shows what it holds{}.",
         source_.path.string(), selection_->by_role() ? "linear layer" : "tensor",
         largest == tally_.left.end()
             ? ""
             : fmt::format(" ({}: {})", largest->weight->name, largest->reason),
         selection_->by_role() ? fmt::format(", and {} adds layers", advice::Option("include"))
                               : "");
  }

  const Checkpoint& source_;
  const ConversionOptions& options_;
  const Convention* to_;
  const Dialect* dialect_;
  OutputKind kind_;
  CheckpointWriter writer_;
  Tally tally_;
  WeightCoder coder_;
  std::optional<Selection> selection_;  // only for `quantize`
  Dropped dropped_;
  std::deque<Layer> layers_;
  std::vector<Step> steps_;
  std::vector<const Weight*> floats_;  // the matrices and stacks that are copied
  ModelPlan plan_;
};

}  // namespace

Outcome RewriteCheckpoint(const Checkpoint& source, const std::filesystem::path& output,
                          OutputKind kind, const ConversionOptions& options, bool quantizes_floats,
                          const Progress& progress) {
  return Converter(source, output, kind, options, quantizes_floats).Run(progress);
}

std::string_view RecipeNameFor(const Convention& convention, const BlockFormat& format) {
  return format == kNvfp4   ? convention.nvfp4_recipe
         : format == kMxfp4 ? convention.mxfp4_recipe
                            : "";
}

}  // namespace fpemu::checkpoint
