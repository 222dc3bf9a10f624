#include "checkpoint/write/loader_limits.h"

#include <algorithm>

#include "checkpoint/architecture.h"
#include "checkpoint/conventions.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/error.h"

namespace fpemu::checkpoint {
namespace {

bool JoinsExperts(const Checkpoint& source) {
  return !source.config.model_type.empty() && !StacksOnlyFloats(source.config);
}

bool NeedsUnpacking(const Checkpoint& source, const ModelPlan& plan) {
  return std::ranges::any_of(plan.quantized, [&](const PlannedLayer& layer) {
    return LoadsOnlyUnpacked(source.config, layer.name);
  });
}

void CheckForTransformers(const Checkpoint& source, const ModelPlan& plan,
                          const std::vector<const Weight*>& floats) {
  const std::string& type = source.config.model_type;
  if (RenamingOf(source.config) == Renaming::kRebuilt)
    FailForLoader(fmt::format("transformers cannot load packed layers into a {} model", type));
  if (!plan.unpacks && NeedsUnpacking(source, plan)) {
    FailForLoader(
        fmt::format("transformers loads a {} model only by unpacking it, which needs one "
                    "scheme for all weights and none for activations or the KV cache",
                    type));
  }
  for (const Weight* weight : floats) {
    const Role role = RoleOf(source.config, *weight);
    const std::string layer = LayerName(weight->name);
    if (role == Role::kExperts && StacksOnlyFloats(source.config)) {
      FailForLoader(layer +
                    " would stay a stack of floats, which transformers does not load "
                    "beside quantized layers");
    }
    // DINOv2's gate and up projections, which transformers splits as it loads them.
    if (LastPart(layer) == "weights_in")
      FailForLoader("transformers cannot load " + layer + " beside packed layers");
    if (weight->shape.size() == 2 && IsRoutedExpert(layer) && JoinsExperts(source)) {
      FailForLoader(layer +
                    " would stay in floats, but transformers loads either all experts "
                    "quantized or none of the model");
    }
  }
  const PlannedLayer* first = nullptr;
  for (const PlannedLayer& layer : plan.quantized) {
    if (!IsRoutedExpert(layer.name) || !JoinsExperts(source)) continue;
    if (first == nullptr) first = &layer;
    if (layer.weights != first->weights) {
      FailForLoader(
          fmt::format("{} and {} differ in their schemes, but transformers takes one "
                      "for all experts",
                      first->name, layer.name));
    }
    if (layer.activations)
      FailForLoader("transformers does not quantize the activations of experts, as of " +
                    layer.name);
  }
}

// Quark's loader wants each tensor under the name that the loaded model has for it.
void CheckForQuark(const Checkpoint& source, const ModelPlan& plan,
                   const std::vector<const Weight*>& floats) {
  const ModelConfig& config = source.config;
  const auto is_renamed = [](const PlannedLayer& layer) {
    return IsRoutedExpert(layer.name) && !layer.name.ends_with("_proj");
  };
  const auto is_renamed_head = [](const Weight* weight) {
    return weight->name == "embed_out.weight";
  };
  if (RenamingOf(config) >= Renaming::kLayers || config.model_type != config.text_model_type ||
      std::ranges::any_of(plan.quantized, is_renamed) ||
      std::ranges::any_of(floats, is_renamed_head)) {
    FailForLoader(fmt::format(
        "Quark's loader wants other names for the layers of a {} model than its files have",
        config.model_type));
  }
  for (const std::string& head : TiedHeads(source)) {
    if (head != "lm_head")
      FailForLoader("Quark's loader ties no head but lm_head, and here it is " + head);
  }
  if (StacksOnlyFloats(config)) {
    if (std::ranges::none_of(plan.quantized, IsRoutedExpert, &PlannedLayer::name)) return;
    FailForLoader("Quark's loader takes the experts of Llama 4 only as stacks of floats");
  }
  for (const Weight* weight : floats) {
    if (RoleOf(config, *weight) != Role::kExperts) continue;
    FailForLoader(weight->name +
                  " would stay a stack of floats, but Quark's loader wants a layer "
                  "for each expert");
  }
}

}  // namespace

bool LoaderSkipsGlobalScale(const Checkpoint& source, const Convention& to,
                            const std::string& layer) {
  return to.name == "compressed-tensors" && JoinsExperts(source) && IsRoutedExpert(layer);
}

bool ShouldUnpack(const Checkpoint& source, const ModelPlan& plan) {
  return NeedsUnpacking(source, plan) && GroupsOf(plan).size() == 1 &&
         !plan.quantized[0].activations && !plan.kv_cache;
}

void CheckLoaderLimits(const Checkpoint& source, const ModelPlan& plan,
                       const std::vector<const Weight*>& floats) {
  // With no model type, neither loader could build the model at all.
  if (source.config.model_type.empty()) return;
  if (Is(plan.convention, "compressed-tensors")) CheckForTransformers(source, plan, floats);
  if (Is(plan.convention, "quark")) CheckForQuark(source, plan, floats);
}

void FailForLoader(const std::string& reason) {
  Fail("{}. If the model is for another loader, such as vLLM, add {}.", reason,
       advice::Switch("other_loader"));
}

}  // namespace fpemu::checkpoint
