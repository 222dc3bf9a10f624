#pragma once

#include <cstdint>
#include <functional>

namespace fpemu {

int ThreadCount();

// Calls body(i, thread) for each i in [0, count), in no fixed order, with `thread` below
// ThreadCount() and the default floating-point environment. Rethrows what a call throws.
void ParallelFor(int64_t count, const std::function<void(int64_t i, int thread)>& body);

}  // namespace fpemu
