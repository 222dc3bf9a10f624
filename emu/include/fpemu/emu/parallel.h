#pragma once

#include <cstdint>
#include <functional>

namespace fpemu {

int ThreadCount();

// Calls body(i, thread) for each i in [0, count), in no fixed order, with `thread` below
// ThreadCount() and the default floating-point environment. Rethrows what a call throws.
void ParallelFor(int64_t count, const std::function<void(int64_t i, int thread)>& body);

// Has ParallelFor, when this thread calls it, run `poll` on this thread between items. It may
// throw to stop the work. Returns the one that it replaces.
using Poll = void (*)();
Poll SetPoll(Poll poll);

}  // namespace fpemu
