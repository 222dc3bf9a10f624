// Joins what the tensors show with what the configuration says.
#pragma once

#include "fpemu/formats/checkpoint.h"

namespace fpemu::checkpoint {

// Completes a checkpoint whose weights are recognised: the activations of each layer, the KV cache,
// what is not understood, and where the configuration and the tensors disagree.
void Reconcile(Checkpoint& checkpoint);

// Adds to an earlier entry of the same name, if there is one.
void AddUnknown(Checkpoint& checkpoint, Unknown unknown);

// The activations that a layer's tensors show without any configuration.
std::optional<Scheme> StoredActivations(const Weight& weight);

// The class of the weight's module, as a configuration's targets name it.
std::string_view ModuleClass(const ModelConfig& config, const Weight& weight);

}  // namespace fpemu::checkpoint
