// Some models are sound by their convention, yet that convention's own loader fails on them or
// misreads them. `./dev corpus` is the evidence. ConversionOptions::other_loader lifts these
// limits.
#pragma once

#include "checkpoint/config/dialects.h"

namespace fpemu::checkpoint {

// transformers joins numbered experts into one stack as it loads compressed-tensors, and leaves out
// their global scales when it does. Such a layer loads rightly only with a global scale of 1.
bool LoaderSkipsGlobalScale(const Checkpoint& source, const Convention& to,
                            const std::string& layer);

// Whether the configuration should ask transformers to unpack the layers as it loads them. That is
// how it loads T5, for one. It runs packed layers only by unpacking them too, so nothing is lost.
bool ShouldUnpack(const Checkpoint& source, const ModelPlan& plan);

// `floats` are the weights that the output keeps unquantized.
void CheckLoaderLimits(const Checkpoint& source, const ModelPlan& plan,
                       const std::vector<const Weight*>& floats);

// Fails with `reason`, and says how to write the model all the same.
[[noreturn]] void FailForLoader(const std::string& reason);

}  // namespace fpemu::checkpoint
