// A window of a problem on the device, from its operands to its outputs.
#pragma once

#include "engine/route.h"
#include "operands.h"

namespace fpemu::cuda {

// Without its `sums`.
SumsJob JobOf(const Problem& problem, const Plan& plan, const Window& window, size_t branch);

// Returns the slowest rung that some sum needed.
Rung EmulateWindow(const Problem& problem, const Plan& plan, const Window& window,
                   const Destination& to, cudaStream_t stream);

// Where codes of 4 bytes go if they are numbered as the window's outputs are.
Destination InOrder(const Window& window, void* codes);

}  // namespace fpemu::cuda
