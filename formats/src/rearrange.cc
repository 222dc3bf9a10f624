#include "rearrange.h"

#include <algorithm>
#include <span>

namespace fpemu {
namespace {

void Copy(std::span<const Loop> loops, const uint8_t* from, uint8_t* to) {
  if (loops.empty()) {
    *to = *from;
    return;
  }
  for (int64_t i = 0; i < loops[0].size; ++i) {
    Copy(loops.subspan(1), from + i * loops[0].from, to + i * loops[0].to);
  }
}

}  // namespace

void Rearrange(std::vector<Loop> loops, const uint8_t* from, uint8_t* to) {
  std::erase_if(loops, [](const Loop& loop) { return loop.size == 1; });
  Copy(loops, from, to);
}

}  // namespace fpemu
