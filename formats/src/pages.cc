#include "fpemu/formats/pages.h"

#include <sys/mman.h>

#include <memory>

#include "fpemu/formats/parallel.h"

namespace fpemu {

void Prefault([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_POPULATE_WRITE
  constexpr int64_t kPiece = 1 << 19;
  auto space = static_cast<size_t>(bytes);
  if (bytes < 4 * kPiece || std::align(1 << 16, kPiece, data, space) == nullptr) return;
  ParallelRuns(static_cast<int64_t>(space), kPiece,
               [&](int64_t first, int64_t end, int /*thread*/) {
                 madvise(static_cast<char*>(data) + first, end - first, MADV_POPULATE_WRITE);
               });
#endif
}

}  // namespace fpemu
