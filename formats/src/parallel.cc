#include "fpemu/formats/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <utility>

#include "fpemu/formats/float_environment.h"

namespace fpemu {

namespace {

thread_local Poll this_threads_poll = nullptr;

// A forked child has none of its parent's threads, but GNU's OpenMP would wait for them forever. So
// the forking thread dismisses its team first; its next loop starts a new one. This is set up at
// load time, because another library that shares the runtime may be the first to start a team.
[[maybe_unused]] const int kDismissesTeamBeforeFork =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);

}  // namespace

Poll SetPoll(Poll poll) { return std::exchange(this_threads_poll, poll); }

int ThreadCount() { return omp_get_max_threads(); }

void ParallelFor(int64_t count, const std::function<void(int64_t i, int thread)>& body) {
  std::exception_ptr error;
  std::atomic<bool> failed = false;
#pragma omp parallel if (count > 1)
  {
    const FloatEnvironment environment;
    const Poll poll = this_threads_poll;
#pragma omp for schedule(dynamic) nowait
    for (int64_t i = 0; i < count; ++i) {
      try {
        if (!failed && poll != nullptr) poll();
        if (!failed) body(i, omp_get_thread_num());
      } catch (...) {
        if (!failed.exchange(true)) error = std::current_exception();
      }
    }
  }
  if (error) std::rethrow_exception(error);
}

void ParallelRuns(int64_t count, int64_t grain,
                  const std::function<void(int64_t first, int64_t end, int thread)>& body) {
  // Long runs suit the processor's prefetcher, but a poll has to wait for the end of one.
  constexpr int64_t kMostGrains = 32;
  if (count <= 0) return;
  const int64_t threads = ThreadCount();
  const int64_t grains = (count + grain - 1) / grain;
  const int64_t rounds = (grains + threads * kMostGrains - 1) / (threads * kMostGrains);
  const int64_t runs = std::min(grains, rounds * threads);
  ParallelFor(runs, [&](int64_t i, int thread) {
    body(grains * i / runs * grain, std::min(grains * (i + 1) / runs * grain, count), thread);
  });
}

}  // namespace fpemu
