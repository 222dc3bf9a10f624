// Runs a kernel on all the program's memory, if a card would start it.
#pragma once

#include "modules.h"

namespace fpemu::stand_in {

inline constexpr int64_t kSharedWithoutOptIn = 48 << 10;
inline constexpr int64_t kReservedShared = 1024;  // by the driver, for each block
inline constexpr int64_t kMostBlocksOfMultiprocessor = 32;

struct Request {
  sim::Launch launch;  // its shape; Start adds the parameters and the memory
  bool is_cooperative = false;
};

int64_t MostDynamicShared(Function& function);
// Registers are allocated by ptxas, so they do not count here, and a card may fit fewer blocks.
int64_t BlocksOfMultiprocessor(Function& function, int64_t threads, int64_t dynamic_shared);

// `arguments` point to each parameter's value.
void Start(Function& function, Request request, void* const* arguments);

}  // namespace fpemu::stand_in
