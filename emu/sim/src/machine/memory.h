// One thread's accesses to memory, at generic addresses, with every check. No other code touches
// the memory of a launch.
#pragma once

#include "machine/cluster.h"

namespace fpemu::sim {

constexpr bool IsShared(uint64_t address) {
  return address >> kWindowBits == kSharedWindow >> kWindowBits;
}
// The same place in the shared memory of another block of the cluster.
constexpr uint64_t InBlock(uint64_t address, uint64_t rank) {
  return kSharedWindow + (rank << kRankShift) + Low(address, kRankShift);
}

class Memory {
 public:
  // For the warp's own accesses, or for its asynchronous work under another agent.
  Memory(Warp& warp, int lane) : Memory(warp, lane, warp.Own().moment) {}
  Memory(Warp& warp, int lane, Moment moment)
      : warp_(warp), lane_(lane), access_(warp.As(moment)) {}

  void RequireAligned(uint64_t address, int64_t alignment) const {
    if ((address & (alignment - 1)) != 0) FailMisaligned(address, alignment);
  }
  Definedness Read(uint64_t address, int64_t size, void* to) const {
    if (!IsShared(address)) return ReadUnshared(address, size, to);
    const auto [block, offset] = InShared(address, size);
    try {
      return block->shared.Read(access_, offset, size, to);
    } catch (const Conflict& conflict) {
      FailRacing(conflict, "reads", false);
    }
  }
  // A faster way to 16 bytes of one block's shared memory, whose offsets count from InBlock(0,
  // rank). What it will not read must go through Read.
  PieceReader ReaderOf(Block& block) const { return {block.shared, access_, kSharedStart}; }
  Cluster& cluster() const { return warp_.cluster(); }
  // `taint` is that of the value, if its lanes have this thread's.
  void Write(uint64_t address, int64_t size, const void* from, Taint taint = {}) const;
  // How many bytes a range reaches past its tensor, if it ends within that tensor's last 16. Else
  // 0.
  int64_t Overhang(uint64_t address, int64_t size) const;
  // What atomic accesses to that word of shared memory have published.
  Clock& FlagAt(uint64_t address) const;
  Mbarrier& MbarrierAt(uint64_t address, bool initializes = false) const;
  // Runs `copy` as asynchronous work that the mbarrier at `address` stands for. `copy` returns the
  // bytes that count toward that mbarrier.
  void Signal(uint64_t address, const std::function<int64_t(const Memory&)>& copy) const;

  // `count` columns of one lane of a block's tensor memory.
  Definedness ReadTensor(Block& block, int64_t lane, int64_t column, int64_t count, void* to) const;
  void WriteTensor(Block& block, int64_t lane, int64_t column, int64_t count, const void* from,
                   bool defined) const;
  uint8_t* UnwatchedTensor(Block& block, int64_t lane, int64_t column, int64_t count) const;

 private:
  std::pair<Block*, int64_t> InShared(uint64_t address, int64_t size) const {
    const uint64_t rank = (address - kSharedWindow) >> kRankShift;
    const auto offset = static_cast<int64_t>(Low(address, kRankShift));
    Block& own = warp_.block();
    const bool is_own = rank == static_cast<uint64_t>(own.rank);
    if (offset < kSharedStart || size > own.shared.size() - offset ||
        (!is_own && rank >= static_cast<uint64_t>(warp_.cluster().size())))
      FailBeyondShared(address, size);
    return {is_own ? &own : &warp_.cluster().block(static_cast<int64_t>(rank)), offset};
  }
  Definedness ReadUnshared(uint64_t address, int64_t size, void* to) const;
  uint8_t* InBuffer(uint64_t address, int64_t size, std::string_view verb) const;
  const Buffer* BufferOf(uint64_t address, int64_t& offset) const;
  [[noreturn]] void FailBeyondShared(uint64_t address, int64_t size) const;
  [[noreturn]] void FailMisaligned(uint64_t address, int64_t alignment) const;
  [[noreturn]] void FailRacing(const Conflict& conflict, std::string_view verb,
                               bool in_tensor) const;

  Warp& warp_;
  int lane_;
  Access access_;
};

// If the accesses of all these lanes are aligned and lie within one buffer, gives its data and
// their offsets. If not, gives null, and each lane must go through Memory, which names any fault.
uint8_t* PlacesInBuffer(Warp& warp, const Address& address, Lanes lanes, int64_t size,
                        std::array<uint64_t, kWarpSize>& offsets);

}  // namespace fpemu::sim
