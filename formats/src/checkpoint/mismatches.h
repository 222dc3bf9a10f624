// Where a model's configuration and its tensors disagree, so that its loader fails or misreads it.
#pragma once

#include "fpemu/formats/checkpoint.h"

namespace fpemu::checkpoint {

// The rest of the checkpoint must be complete.
std::vector<Defect> FindMismatches(const Checkpoint& checkpoint);

}  // namespace fpemu::checkpoint
