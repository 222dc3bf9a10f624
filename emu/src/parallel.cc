#include "fpemu/emu/parallel.h"

#include <omp.h>

#include <atomic>
#include <exception>
#include <utility>

#include "fpemu/formats/float_environment.h"

namespace fpemu {

namespace {

thread_local Poll this_threads_poll = nullptr;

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

}  // namespace fpemu
