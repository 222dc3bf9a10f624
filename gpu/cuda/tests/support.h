#pragma once

#include <string>

#include "cases.h"
#include "fpemu/gpu/cuda.h"
#include "runtime.h"
#include "testing.h"

namespace fpemu::cuda {

// If not, the test is skipped.
bool HasGpu(int capability = 80);

// Memory for the output, filled so that an unwritten one shows.
std::shared_ptr<uint8_t> PoisonedOutput(const Problem& problem);

}  // namespace fpemu::cuda
