#include "checkpoint/reconcile.h"

#include <algorithm>
#include <set>

#include "checkpoint/architecture.h"
#include "checkpoint/config/model_config.h"
#include "checkpoint/mismatches.h"
#include "files/containers.h"

namespace fpemu::checkpoint {
namespace {

// The endings of codes in schemes that fpemu does not decode.
constexpr std::string_view kOtherCodes[] = {".qweight", ".weight_packed", "_qdata"};
// Beside one of these, `P.weight` in integers is such codes too.
constexpr std::string_view kOtherScales[] = {
    ".weight_scale", ".weight_scale_inv", ".scales",     ".scale",
    ".SCB",          ".weight.absmax",    ".comfy_quant"};

// What follows the attention layer's name in the name of a KV cache's scale.
constexpr std::pair<std::string_view, char> kCacheScales[] = {
    {".k_proj.k_scale", 'k'},      {".v_proj.v_scale", 'v'}, {".k_proj.output_scale", 'k'},
    {".v_proj.output_scale", 'v'}, {".k_scale", 'k'},        {".v_scale", 'v'}};

// Tensors that only a quantizer leaves, by the last part of their names, and what they are about.
// Empty: the weights.
constexpr std::pair<std::string_view, std::string_view> kLeftovers[] = {
    {"input_scale", "activations"},
    {"input_scale_2", "activations"},
    {"input_global_scale", "activations"},
    {"input_zero_point", "activations"},
    {"output_scale", "activations"},
    {"output_zero_point", "activations"},
    {"prob_output_scale", "activations"},
    {"q_scale", "activations"},
    {"kv_scale", "kv-cache"},
    {"k_zero_point", "kv-cache"},
    {"v_zero_point", "kv-cache"},
    {"weight_scale", ""},
    {"weight_scale_2", ""},
    {"weight_scale_inv", ""},
    {"weight_global_scale", ""},
    {"pre_quant_scale", ""},
    {"input_rotation", ""}};

using LayerSet = std::set<std::string, std::less<>>;

// The one of `layers` that the tensor belongs to, at any depth; empty if there is none.
std::string_view OwnerAmong(const LayerSet& layers, std::string_view tensor) {
  std::string_view owner = ParentOf(tensor);
  while (!owner.empty() && !layers.contains(owner)) owner = ParentOf(owner);
  return owner;
}

void ResolveActivations(Checkpoint& checkpoint, const Declaration* declared) {
  for (Weight& weight : checkpoint.weights) {
    if (!weight.scheme) continue;
    weight.activations = StoredActivations(weight);
    const LayerRule* rule =
        declared == nullptr
            ? nullptr
            : declared->RuleFor(LayerName(weight.name), ModuleClass(checkpoint.config, weight));
    if (rule == nullptr) continue;
    if (rule->activations_known) {
      weight.activations = rule->activations;
    } else {
      AddUnknown(checkpoint, {kActivations, fmt::format("the scheme of {}'s activations in {}",
                                                        LayerName(weight.name), declared->file)});
    }
  }
}

// Reports the layers in integer schemes, and codes that have lost their scales.
LayerSet FindUndecodedLayers(Checkpoint& checkpoint, const Declaration* declared) {
  std::set<std::string_view> broken;
  for (const std::string_view problem : checkpoint.problems)
    broken.insert(problem.substr(0, problem.find(": ")));
  LayerSet layers;
  std::vector<std::string> scaleless;
  for (const Weight& weight : checkpoint.weights) {
    if (weight.scheme || weight.convention != nullptr) continue;
    const std::string layer(ParentOf(weight.name));
    if (broken.contains(weight.name)) {
      layers.insert(layer);
      continue;
    }
    const Tensor& tensor = weight.data.tensor;
    const bool narrow = weight.name.ends_with(".weight") && tensor.rank() >= 2 &&
                        (Info(tensor.dtype).is_integer || tensor.item_bytes() == 1);
    const auto is_ending = [&](std::string_view ending) { return weight.name.ends_with(ending); };
    const auto is_beside = [&](std::string_view ending) {
      return checkpoint.container->tensors.contains(layer + std::string(ending));
    };
    if (std::ranges::any_of(kOtherCodes, is_ending) ||
        (narrow && std::ranges::any_of(kOtherScales, is_beside))) {
      layers.insert(layer);
      AddUnknown(checkpoint,
                 {"",
                  fmt::format("the scheme of {}, which is {}", weight.name, Describe(tensor)),
                  {weight.name}});
    } else if (narrow && declared != nullptr &&
               RoleOf(checkpoint.config, weight) == Role::kLinear &&
               declared->RuleFor(layer, "Linear") != nullptr) {
      scaleless.push_back(fmt::format("{}: it is {}, but has no scales", weight.name, weight.type));
    }
  }
  checkpoint.problems.insert(checkpoint.problems.end(), scaleless.begin(), scaleless.end());
  return layers;
}

bool TakeCacheScale(Checkpoint& checkpoint, const Weight& weight) {
  const Tensor& tensor = weight.data.tensor;
  for (const auto& [ending, of] : kCacheScales) {
    if (!weight.name.ends_with(ending)) continue;
    if (checkpoint.kv_cache && tensor.items() == 1 && HasValues(weight)) {
      checkpoint.cache_scales.push_back(
          {weight.name, weight.name.substr(0, weight.name.size() - ending.size()), of});
    } else {
      AddUnknown(checkpoint, {kKvCache, "the tensor " + weight.name, {weight.name}});
    }
    return true;
  }
  return false;
}

// Sorts the tensors that belong to a quantized layer but to no weight, or that a quantizer left.
void FindLeftovers(Checkpoint& checkpoint, const LayerSet& undecoded) {
  LayerSet quantized;
  for (const Weight& weight : checkpoint.weights) {
    if (weight.scheme && weight.convention != nullptr) quantized.insert(LayerName(weight.name));
  }
  if (quantized.empty() && MainDeclaration(checkpoint.config) == nullptr) return;
  for (const Weight& weight : checkpoint.weights) {
    if (weight.scheme || weight.convention != nullptr) continue;
    if (!OwnerAmong(undecoded, weight.name).empty() || TakeCacheScale(checkpoint, weight)) continue;
    const std::string_view owner = OwnerAmong(quantized, weight.name);
    const std::string own(owner.empty() ? LastPart(weight.name)
                                        : std::string_view(weight.name).substr(owner.size() + 1));
    const auto* row = std::ranges::find(kLeftovers, own, [](const auto& r) { return r.first; });
    const bool listed = row != std::end(kLeftovers);
    if (!listed && (owner.empty() || own == "bias")) continue;
    const bool of_cache = own == "k_bias" || own == "v_bias";
    const std::string name = of_cache                         ? kKvCache
                             : listed && !row->second.empty() ? std::string(row->second)
                                                              : own;
    AddUnknown(checkpoint, {name, "the tensor " + weight.name, {weight.name}});
  }
}

}  // namespace

void AddUnknown(Checkpoint& checkpoint, Unknown unknown) {
  // Past this many kinds, the rest are gathered with those that cannot be dropped.
  constexpr size_t kMostKinds = 200;
  if (checkpoint.unknowns.size() > kMostKinds) unknown.name.clear();
  const auto same = std::ranges::find(checkpoint.unknowns, unknown.name, &Unknown::name);
  if (same == checkpoint.unknowns.end()) return checkpoint.unknowns.push_back(std::move(unknown));
  same->tensors.insert(same->tensors.end(), unknown.tensors.begin(), unknown.tensors.end());
}

std::optional<Scheme> StoredActivations(const Weight& weight) {
  if (weight.input_global) return SchemeOf(kNvfp4);
  return weight.input_scale ? std::optional(kFp8PerTensor) : std::nullopt;
}

std::string_view ModuleClass(const ModelConfig& config, const Weight& weight) {
  const Role role = RoleOf(config, weight);
  return role == Role::kEmbedding ? "Embedding" : role == Role::kConv1D ? "Conv1D" : "Linear";
}

void Reconcile(Checkpoint& checkpoint) {
  const Declaration* declared = MainDeclaration(checkpoint.config);
  if (declared != nullptr) {
    for (const Declaration& each : checkpoint.config.files->declarations) {
      for (const Unknown& unknown : each.unknowns) AddUnknown(checkpoint, unknown);
      if (!checkpoint.kv_cache) checkpoint.kv_cache = each.kv_cache;
    }
  }
  ResolveActivations(checkpoint, declared);
  FindLeftovers(checkpoint, FindUndecodedLayers(checkpoint, declared));
  checkpoint.mismatches = FindMismatches(checkpoint);
}

}  // namespace fpemu::checkpoint
