// Races are found with vector clocks. An agent is whatever acts in order: a warp, one of its queues
// of asynchronous work, or the copies that signal one mbarrier. Asynchronous work is done at once,
// but under its own agent, so an access that has not waited for that work still shows as a race.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace fpemu::sim {

using Agent = uint32_t;
inline constexpr Agent kMostAgents = 1 << 12;

// For each agent, the latest of its ticks that is known to lie in the past.
class Clock {
 public:
  uint32_t operator[](Agent agent) const { return agent < ticks_.size() ? ticks_[agent] : 0; }
  std::span<const uint32_t> ticks() const { return ticks_; }

  void Learn(Agent agent, uint32_t tick) {
    if (ticks_.size() <= agent) ticks_.resize(agent + 1);
    ticks_[agent] = std::max(ticks_[agent], tick);
  }
  void Learn(const Clock& other) {
    if (ticks_.size() < other.ticks_.size()) ticks_.resize(other.ticks_.size());
    for (size_t i = 0; i < other.ticks_.size(); ++i)
      ticks_[i] = std::max(ticks_[i], other.ticks_[i]);
  }

 private:
  std::vector<uint32_t> ticks_;
};

// An agent at one of its ticks, which count from 1.
struct Moment {
  Agent agent = 0;
  uint32_t tick = 0;

  bool operator==(const Moment&) const = default;
};

}  // namespace fpemu::sim
