// What a job refuses before it plans anything, and what the user may drop to let it go on.
#pragma once

#include <set>

#include "checkpoint/write/checkpoint_writer.h"

namespace fpemu::checkpoint {

// Fails if the source has quantized weights that cannot be read.
void RefuseProblems(const Checkpoint& source);

struct Dropped {
  bool activations = false;
  bool kv_cache = false;
  std::set<std::string> tensors;    // that the output leaves out
  std::vector<std::string> losses;  // of what was not understood
};

// Fails on a name that the source has nothing of, and on anything that is not understood and that
// `names` does not drop.
Dropped Drop(const Checkpoint& source, const std::vector<std::string>& names, OutputKind kind);

// Fails where the configuration and the tensors disagree so that the model is in doubt.
void RefuseMismatches(const Checkpoint& source, bool drops_activations);

}  // namespace fpemu::checkpoint
