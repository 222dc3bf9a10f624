#include "checkpoint/mismatches.h"

#include <algorithm>
#include <set>

#include "checkpoint/architecture.h"
#include "checkpoint/config/model_config.h"
#include "checkpoint/conventions.h"
#include "checkpoint/reconcile.h"
#include "wording.h"

namespace fpemu::checkpoint {
namespace {

class MismatchFinder {
 public:
  explicit MismatchFinder(const Checkpoint& checkpoint) : checkpoint_(checkpoint) {
    for (const Weight& weight : checkpoint.weights) {
      if (!weight.scheme) continue;
      quantized_.push_back(&weight);
      neighbourhoods_.insert(Neighbourhood(weight));
    }
  }

  std::vector<Defect> Run() {
    if (MainDeclaration(checkpoint_.config) == nullptr) {
      CheckUndeclared();
    } else {
      for (const Declaration& declared : checkpoint_.config.files->declarations) Check(declared);
    }
    CheckSiblingExperts();
    return std::move(defects_);
  }

 private:
  // The module around the layer, in any block of the model.
  static std::string Neighbourhood(const Weight& weight) {
    return WithoutNumbers(ParentOf(LayerName(weight.name)));
  }

  // Two configurations of one model often share a fault, which is told once.
  void Add(const char* id, const std::string& subject, const std::string& text,
           bool repairable = false) {
    if (told_.emplace(id, subject).second)
      defects_.push_back({id, subject + ": " + text, repairable});
  }

  void Mismatch(const std::string& subject, const std::string& text, bool repairable = false) {
    Add("config-mismatch", subject, text, repairable);
  }

  void CheckUndeclared() {
    if (!checkpoint_.is_model()) return;
    for (const Weight& weight : checkpoint_.weights) {
      if (weight.name.ends_with(".pre_quant_scale"))
        Mismatch(weight.name, "no loader applies this AWQ scale to a layer in floats.");
    }
    for (const Weight* weight : quantized_) {
      // These need no configuration. Nor do gpt-oss's original files, with their `P.blocks`.
      const Convention* convention = weight->convention;
      if (convention == nullptr || convention->quant_method.empty() || Is(convention, "deepseek") ||
          weight->data.name.ends_with(".blocks")) {
        continue;
      }
      return Mismatch(weight->name,
                      fmt::format("it is {}, but the folder has no config.json with a "
                                  "quantization_config, so a loader would expect floats.",
                                  weight->type),
                      /*repairable=*/true);
    }
  }

  void Check(const Declaration& declared) {
    defects_.insert(defects_.end(), declared.flaws.begin(), declared.flaws.end());
    if (declared.convention == nullptr && declared.file != "config.json") return;
    const std::string_view method =
        declared.convention != nullptr ? declared.convention->quant_method : "";
    for (const Weight* weight : quantized_) {
      if (weight->convention == nullptr || weight->convention->quant_method == method) continue;
      // A method that fpemu does not know may well use the names of plain FP8.
      if (method.empty() && Is(weight->convention, "fp8")) continue;
      return Mismatch(weight->name,
                      fmt::format("it is stored as {} does, but {} has the quant_method {}.",
                                  weight->convention->name, declared.file,
                                  method.empty() ? checkpoint_.config.quant_method : method));
    }
    const bool undecoded = std::ranges::count(checkpoint_.unknowns, "", &Unknown::name) > 0;
    const bool silent = declared.rules.empty() &&
                        (!declared.unknowns.empty() || Is(declared.convention, "torchao"));
    if (silent) return;
    if (quantized_.empty() && !undecoded && checkpoint_.problems.empty() &&
        !declared.rules.empty()) {
      return Mismatch(declared.file, "it describes quantized layers, but the model has none.",
                      /*repairable=*/true);
    }
    for (const Weight* weight : quantized_) CheckQuantized(*weight, declared);
    CheckFloats(declared);
    CheckCache(declared);
    CheckLeftovers(declared);
  }

  static bool Agrees(const Weight& weight, const LayerRule& rule, const Declaration& declared) {
    // ModelOpt gives a stack of FP8 one scale, whatever its algorithm says.
    if (weight.stored_transposed && weight.scheme == kFp8PerTensor &&
        rule.weights == kFp8PerChannel)
      return true;
    if (!Is(declared.convention, "fp8"))
      return rule.weights ? rule.weights == weight.scheme : !rule.activations_known;
    // The method fp8 gives only the size of a tile, and DeepSeek-V4's experts are FP4 under it.
    return !rule.weights || !weight.scheme || weight.format == kMxfp4 ||
           (rule.weights->rows == weight.scheme->rows &&
            rule.weights->columns == weight.scheme->columns);
  }

  void CheckQuantized(const Weight& weight, const Declaration& declared) {
    const LayerRule* rule =
        declared.RuleFor(LayerName(weight.name), ModuleClass(checkpoint_.config, weight));
    if (rule == nullptr) {
      return Mismatch(weight.name, fmt::format("it is {}, but {} ignores that layer or does not "
                                               "target it, so a loader would expect floats.",
                                               weight.type, declared.file));
    }
    if (!Agrees(weight, *rule, declared)) {
      return Mismatch(weight.name,
                      fmt::format("it is {}, but {} says {}.", weight.type, declared.file,
                                  rule->weights ? Describe(*rule->weights) : "otherwise"));
    }
    const bool only_matrices =
        Is(declared.convention, "compressed-tensors") || Is(declared.convention, "quark");
    const bool only_stacks = Is(declared.convention, "gpt-oss");
    if (weight.format && (weight.shape.size() == 2 ? only_stacks : only_matrices)) {
      return Mismatch(weight.name,
                      fmt::format("the loader of {} takes no weight of the shape {}.",
                                  declared.convention->name, ToString(weight.shape)),
                      /*repairable=*/true);
    }
    if (weight.transforms && !rule->transformed && rule->activations_known) {
      Mismatch(weight.name, fmt::format("it has tensors of AWQ or SVDQuant, but {} does not say "
                                        "so, and a loader would not apply them.",
                                        declared.file));
    }
    if (rule->activations_known) CheckActivations(weight, *rule, declared);
  }

  void CheckActivations(const Weight& weight, const LayerRule& rule, const Declaration& declared) {
    const bool stored = StoredActivations(weight).has_value();
    if (rule.activations && !rule.activations->dynamic && !stored) {
      Add("missing-scale", weight.name,
          fmt::format("{} quantizes its activations to {}, but it has no input scale. Calibration "
                      "may never have reached this layer.",
                      declared.file, Describe(*rule.activations)));
    } else if (stored && rule.activations && rule.activations->dynamic &&
               Is(declared.convention, "compressed-tensors")) {
      Mismatch(weight.name, fmt::format("it has an input scale, but {} makes its activations {}.",
                                        declared.file, Describe(*rule.activations)));
    } else if (!rule.activations && stored) {
      Mismatch(weight.name, fmt::format("it has an input scale, but {} leaves its activations in "
                                        "floats.",
                                        declared.file));
    }
  }

  // A configuration has the names of the loaded model, which fpemu knows only in part. So a layer
  // in floats counts only if it is the head, or lies beside quantized ones.
  void CheckFloats(const Declaration& declared) {
    if (Is(declared.convention, "mlx") || Is(declared.convention, "gpt-oss")) return;
    const bool strict = Is(declared.convention, "compressed-tensors");
    const bool has_head_rule = strict || Is(declared.convention, "quark");
    const bool same_names = RenamingOf(checkpoint_.config) < Renaming::kLayers;
    const auto check = [&](const std::string& layer, std::string_view state) {
      const LayerRule* rule = declared.RuleFor(layer, "Linear");
      if (rule == nullptr || (!rule->weights && !rule->activations_known)) return;
      Mismatch(layer,
               fmt::format("it is {}, but {} targets that layer and does not ignore it.", state,
                           declared.file),
               /*repairable=*/true);
    };
    for (const Weight& weight : checkpoint_.weights) {
      if (weight.scheme || !HasValues(weight)) continue;
      const Role role = RoleOf(checkpoint_.config, weight);
      if ((role == Role::kLinear && same_names &&
           neighbourhoods_.contains(Neighbourhood(weight))) ||
          (weight.name == "lm_head.weight" && has_head_rule)) {
        check(LayerName(weight.name), "in floats");
      } else if (role == Role::kExperts && strict && StacksOnlyFloats(checkpoint_.config)) {
        Mismatch(weight.name,
                 "it is a stack of experts, but under compressed-tensors the loader wants a layer "
                 "for each expert.",
                 /*repairable=*/true);
      }
    }
    if (!strict) return;
    for (const std::string& head : TiedHeads(checkpoint_)) check(head, "tied to the embedding");
  }

  void CheckCache(const Declaration& declared) {
    if (!declared.kv_cache || !Is(declared.convention, "compressed-tensors")) return;
    const bool has_others = std::ranges::count(checkpoint_.unknowns, kKvCache, &Unknown::name) > 0;
    if (checkpoint_.cache_scales.empty() && !has_others && !declared.kv_cache->dynamic)
      Add("missing-scale", declared.file, "it quantizes the KV cache, which has no scales.");
    for (const CacheScale& scale : checkpoint_.cache_scales) {
      const std::string wanted = fmt::format("{}.{}_scale", scale.attention, scale.of);
      if (scale.tensor != wanted)
        Mismatch(scale.tensor, "compressed-tensors calls it " + wanted, /*repairable=*/true);
    }
  }

  // Scales and rotations that outlived the part of the configuration which told of them.
  void CheckLeftovers(const Declaration& declared) {
    const bool all_known = std::ranges::all_of(declared.rules, &LayerRule::activations_known);
    if (!declared.unknowns.empty() || !all_known || declared.convention == nullptr ||
        DialectOf(*declared.convention)->write == nullptr) {
      return;
    }
    for (const Unknown& unknown : checkpoint_.unknowns) {
      std::vector<std::string> names = unknown.tensors;
      std::erase_if(names, [&](const std::string& name) {
        if (name.ends_with(".k_scale") || name.ends_with(".v_scale"))
          return checkpoint_.kv_cache.has_value();
        return !name.ends_with(".input_scale_2") && !name.ends_with("_input.weight") &&
               !name.ends_with("_output.weight");
      });
      if (!names.empty())
        Mismatch(FirstNames(names), "the configuration has no use for that.", /*repairable=*/true);
    }
  }

  void CheckSiblingExperts() {
    const auto siblings = [](const Weight& weight) {
      const std::string layer = LayerName(weight.name);
      return fmt::format("{} {}", ParentOf(ParentOf(layer)), LastPart(layer));
    };
    std::set<std::string> scaled;
    for (const Weight* weight : quantized_) {
      if (StoredActivations(*weight) && IsRoutedExpert(LayerName(weight->name)))
        scaled.insert(siblings(*weight));
    }
    const bool declared = MainDeclaration(checkpoint_.config) != nullptr;
    for (const Weight* weight : quantized_) {
      if (StoredActivations(*weight) || !IsRoutedExpert(LayerName(weight->name))) continue;
      if (!declared && scaled.contains(siblings(*weight)))
        Add("missing-scale", weight->name, "it has no input scale, though other experts have one.");
    }
  }

  const Checkpoint& checkpoint_;
  std::vector<const Weight*> quantized_;
  std::set<std::string> neighbourhoods_;
  std::set<std::pair<std::string, std::string>> told_;
  std::vector<Defect> defects_;
};

}  // namespace

std::vector<Defect> FindMismatches(const Checkpoint& checkpoint) {
  return MismatchFinder(checkpoint).Run();
}

}  // namespace fpemu::checkpoint
