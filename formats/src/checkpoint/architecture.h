// What the tensors of a model are. A file does not record which module a matrix belongs to, so this
// is known from the names that transformers, diffusers and llama.cpp give their layers.
#pragma once

#include <string>
#include <vector>

#include "fpemu/formats/checkpoint.h"

namespace fpemu::checkpoint {

enum class Role : uint8_t {
  kLinear,
  kExperts,  // a stack of linear layers
  kHead,
  kRouter,
  kEmbedding,
  kConv1D,  // GPT-2's linear layer, which is stored K x N
  kUnknown,
};

Role RoleOf(const ModelConfig& config, const Weight& weight);

// `q_proj`, and `layers.0.self_attn`, for `layers.0.self_attn.q_proj`.
std::string_view LastPart(std::string_view name);
std::string_view ParentOf(std::string_view name);

// Whether the layer belongs to one of the numbered experts of a mixture: `experts.3.up_proj`.
bool IsRoutedExpert(std::string_view layer);

// "layers.12.mlp" becomes "layers.*.mlp".
std::string WithoutNumbers(std::string_view name);

// Llama 4: transformers wants a stack of experts in floats, but separate layers once quantized.
bool StacksOnlyFloats(const ModelConfig& config);

// What transformers does to the names of a model's linear layers while it loads them.
enum class Renaming : uint8_t {
  kNone,
  kPrefixes,  // `vision_tower.` becomes `model.vision_tower.`
  kLayers,    // `attention.attention.query` becomes `attention.q_proj`
  kRebuilt,   // weights are split, joined or shared, which packed ones cannot be
};

Renaming RenamingOf(const ModelConfig& config);

// Whether transformers fails to keep this layer packed. It can still unpack the layer as it loads.
bool LoadsOnlyUnpacked(const ModelConfig& config, std::string_view layer);

// The layer's name in the file, and then the names that the loaded model may have for the layer.
std::vector<std::string> LoadedNames(const std::string& layer);

// Output layers that the model has but its files lack, because they share the embedding's weight.
std::vector<std::string> TiedHeads(const Checkpoint& model);

}  // namespace fpemu::checkpoint
