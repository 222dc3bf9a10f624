// The memory that kernels can reach. A device pointer is an ordinary address of the host.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>

namespace fpemu::stand_in {

// Numbered as cudaMemoryType.
enum class MemoryKind : uint8_t { kPinned = 1, kDevice, kManaged };

struct Allocation {
  std::span<uint8_t> bytes;
  MemoryKind kind = MemoryKind::kDevice;
  std::string name;
  bool is_mapped_here = true;  // or else it is the program's own memory, which it has registered
};

inline constexpr uintptr_t kGapBytes = uintptr_t{1} << 28;  // between allocations, at least

// By their starts.
using Allocations = std::map<const void*, Allocation>;
const Allocations& AllAllocations();
// Null if the address lies in none.
const Allocation* AllocationAt(const void* address);

// The host's.
int64_t MemoryOfCard();
// The memory is zero. Without a name, an allocation is known by its number.
std::span<uint8_t> Allocate(size_t size, MemoryKind kind, std::string name = "");
void Register(void* start, size_t size);
void Release(const void* start);

}  // namespace fpemu::stand_in
