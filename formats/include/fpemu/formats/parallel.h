// The libraries' only use of threads. Whatever runs through these loops can be interrupted, and
// works in a forked child.
#pragma once

#include <cstdint>
#include <functional>

namespace fpemu {

int ThreadCount();

// Calls body(i, thread) for each i in [0, count), in no fixed order, with `thread` below
// ThreadCount() and the default floating-point environment. Rethrows what a call throws.
void ParallelFor(int64_t count, const std::function<void(int64_t i, int thread)>& body);

// The same for items that are too small to hand out singly: body(first, end, thread) gets a run of
// them. `grain` items must be worth waking a thread for. Each run starts at a multiple of `grain`.
void ParallelRuns(int64_t count, int64_t grain,
                  const std::function<void(int64_t first, int64_t end, int thread)>& body);

// Has the loops, when this thread calls them, run `poll` on this thread between calls of the body.
// It may throw to stop the work. Returns the one that it replaces.
using Poll = void (*)();
Poll SetPoll(Poll poll);

}  // namespace fpemu
