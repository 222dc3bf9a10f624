// How the CPU benchmarks take a time.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>

namespace fpemu {

// The least of three runs, or of as many as 0.3 s allow, up to a hundred.
inline double BestSeconds(const std::function<void()>& work) {
  using Clock = std::chrono::steady_clock;
  double best = 1e9;
  double total = 0;
  for (int run = 0; run < 3 || (total < 0.3 && run < 100); ++run) {
    const Clock::time_point start = Clock::now();
    work();
    const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
    best = std::min(best, seconds);
    total += seconds;
  }
  return best;
}

}  // namespace fpemu
