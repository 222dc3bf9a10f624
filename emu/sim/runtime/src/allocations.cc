#include "allocations.h"

#include <sys/mman.h>
#include <unistd.h>

#include <utility>

#include "session.h"

namespace fpemu::stand_in {
namespace {

// Allocations lie far apart, and an address is not used again for a long time. So neither an
// overrun nor a stale pointer reaches another allocation.
class Addresses {
 public:
  void* Next(size_t size) {
    if (next_ >= 2 * kFirst) next_ = kFirst;
    const uintptr_t start = std::exchange(next_, (next_ + size + 2 * kGapBytes - 1) & -kGapBytes);
    return reinterpret_cast<void*>(start);  // NOLINT(performance-no-int-to-ptr)
  }

  int64_t count = 0;

 private:
  static constexpr uintptr_t kFirst = uintptr_t{1} << 45;
  uintptr_t next_ = kFirst;
};

}  // namespace

const Allocations& AllAllocations() { return Immortal<Allocations>(); }

const Allocation* AllocationAt(const void* address) {
  const auto above = AllAllocations().upper_bound(address);
  if (above == AllAllocations().begin()) return nullptr;
  const Allocation& own = std::prev(above)->second;
  return address < own.bytes.data() + own.bytes.size() ? &own : nullptr;
}

int64_t MemoryOfCard() { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

std::span<uint8_t> Allocate(size_t size, MemoryKind kind, std::string name) {
  if (size == 0) return {};
  auto& addresses = Immortal<Addresses>();
  void* start = size > static_cast<size_t>(MemoryOfCard())
                    ? MAP_FAILED
                    : mmap(addresses.Next(size), size, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) Reject(kOutOfMemory, "the host cannot give {} bytes", size);
  madvise(start, size, MADV_HUGEPAGE);
  if (name.empty()) name = fmt::format("allocation {}", ++addresses.count);
  const std::span bytes(static_cast<uint8_t*>(start), size);
  Immortal<Allocations>()[start] = {bytes, kind, std::move(name)};
  return bytes;
}

void Register(void* start, size_t size) {
  if (start == nullptr || AllocationAt(start) != nullptr)
    Reject(kInvalidValue, "the memory at {} cannot be registered", start);
  Immortal<Allocations>()[start] = {
      {static_cast<uint8_t*>(start), size}, MemoryKind::kPinned, "registered memory", false};
}

void Release(const void* start) {
  if (start == nullptr) return;
  const auto own = Immortal<Allocations>().extract(start);
  if (own.empty()) Reject(kInvalidValue, "no allocation starts at {}", start);
  if (own.mapped().is_mapped_here) munmap(own.mapped().bytes.data(), own.mapped().bytes.size());
}

}  // namespace fpemu::stand_in
