// The cards that can be simulated, as far as programs can tell them apart.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace fpemu::sim {

struct Card {
  std::string name;    // as a program is told: "NVIDIA B200 (simulated)"
  int capability = 0;  // 100 for a B200; 0 for AMD's card, whose kernels are not simulated
  int64_t multiprocessors = 0;
  int64_t threads_per_multiprocessor = 0;
  int64_t shared_limit = 0;  // the most shared memory that a block may have, in bytes
};

// An NVIDIA card of sm_80 or later, or "mi355x". Fails for any other name.
Card FindCard(std::string_view name);
// The same, but it fails for AMD's card too.
int CapabilityOf(std::string_view card);
int64_t SharedLimit(int capability);

}  // namespace fpemu::sim
