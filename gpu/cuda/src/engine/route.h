// Which kernels give a product's sums.
#pragma once

#include "engine/jobs.h"

namespace fpemu::cuda {

// The kernels, quickest first. Each takes over the outputs that those before it could not prove.
enum class Rung : uint8_t {
  kNative,    // the card's own instruction is the unit's
  kStepwise,  // algorithm G on Hopper, where f32 holds every step's sum
  kGroups,    // true sums of FP4
  kDoubles,   // true sums of anything that 16 bits hold
  kAligned,   // algorithm G in full
  kScalar,
};

// The first rung to try, for the current device.
Rung FirstRung(const SumsJob& job);

// Fills job.sums, and returns the last rung that it needed. Between two rungs it waits for the
// stream. After kStepwise, the results are in `direct` instead, if that is given.
Rung ComputeSums(const SumsJob& job, const RawOperand& a, const RawOperand& b, const Output* direct,
                 cudaStream_t stream);

}  // namespace fpemu::cuda
