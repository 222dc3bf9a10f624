#include "machine/memory.h"

#include <algorithm>
#include <cstring>

namespace fpemu::sim {
namespace {

bool IsIn(uint64_t address, uint64_t window) {
  return address >> kWindowBits == window >> kWindowBits;
}

bool Fits(int64_t offset, int64_t size, int64_t all) { return offset >= 0 && size <= all - offset; }

}  // namespace

uint8_t* PlacesInBuffer(Warp& warp, const Address& address, Lanes lanes, int64_t size,
                        std::array<uint64_t, kWarpSize>& offsets) {
  if (address.window != 0 || (warp.TaintOf(address.base).lanes & lanes) != 0) return nullptr;
  const uint64_t* bases = warp[address.base];
  const auto [buffer, start] =
      warp.cluster().grid().BufferAt(bases[std::countr_zero(lanes)] + address.offset);
  if (buffer == nullptr) return nullptr;
  const std::span<uint8_t> bytes = buffer->bytes;
  const uint64_t last = bytes.size() - size;
  // An offset outside [0, last] sets the top bit of one of the first two terms.
  std::array<uint64_t, kWarpSize> wrong;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const uint64_t own = bases[lane] + address.offset;
    offsets[lane] = own - start;
    wrong[lane] = (offsets[lane] | (last - offsets[lane]) | -(own & (size - 1))) >> 63;
  }
  return (LanesWhere(wrong.data()) & lanes) == 0 ? bytes.data() : nullptr;
}

const Buffer* Memory::BufferOf(uint64_t address, int64_t& offset) const {
  const auto [buffer, start] = warp_.cluster().grid().BufferAt(address);
  offset = static_cast<int64_t>(address - start);
  return buffer;
}

uint8_t* Memory::InBuffer(uint64_t address, int64_t size, std::string_view verb) const {
  if (IsIn(address, kLocalWindow)) {
    const int64_t each = warp_.cluster().program().local_bytes;
    const auto offset = static_cast<int64_t>(address - kLocalWindow);
    if (Fits(offset, size, each)) return &warp_.local_memory[lane_ * each + offset];
    warp_.Fail("out-of-bounds",
               fmt::format("{} {} bytes at byte {} of the thread's local memory, which has {}",
                           verb, size, offset, each),
               lane_);
  }
  int64_t offset = 0;
  const Buffer* buffer = BufferOf(address, offset);
  if (buffer != nullptr && Fits(offset, size, std::ssize(buffer->bytes)))
    return &buffer->bytes[offset];
  warp_.Fail(
      "out-of-bounds",
      buffer == nullptr
          ? fmt::format("{} {} bytes at 0x{:X}, which lies in no tensor that the kernel may use so",
                        verb, size, address)
          : fmt::format("{} {} bytes at byte {} of \"{}\", which has {}", verb, size, offset,
                        buffer->name, buffer->bytes.size()),
      lane_);
}

void Memory::FailBeyondShared(uint64_t address, int64_t size) const {
  const int64_t all = warp_.block().shared.size() - kSharedStart;
  warp_.Fail(
      "out-of-bounds",
      fmt::format("touches {} bytes at byte {} of shared memory, which has {}", size,
                  Signed(address, 32) - kSharedStart - (warp_.block().rank << kRankShift), all),
      lane_);
}

void Memory::FailMisaligned(uint64_t address, int64_t alignment) const {
  int64_t offset = static_cast<int64_t>(Low(address, kRankShift)) - kSharedStart;
  const Buffer* buffer = IsShared(address) ? nullptr : BufferOf(address, offset);
  warp_.Fail("misaligned",
             fmt::format("the address of byte {} of {} is no multiple of {}", offset,
                         buffer != nullptr   ? '"' + buffer->name + '"'
                         : IsShared(address) ? "shared memory"
                                             : "memory",
                         alignment),
             lane_);
}

void Memory::FailRacing(const Conflict& conflict, std::string_view verb, bool in_tensor) const {
  const Cluster& cluster = warp_.cluster();
  const int64_t word = conflict.offset / 4;
  const std::string place =
      in_tensor ? fmt::format("lane {}, column {} of tensor memory", word / kTensorColumns,
                              word % kTensorColumns)
                : fmt::format("byte {} of shared memory", conflict.offset - kSharedStart);
  warp_.Fail("race",
             fmt::format("{} {}, which is {} by {} ({}), and no barrier or wait orders the two",
                         verb, place, conflict.wrote ? "written" : "read",
                         cluster.NameOf(conflict.stamp.agent()),
                         cluster.program().Describe(conflict.stamp.instruction())),
             lane_);
}

Definedness Memory::ReadUnshared(uint64_t address, int64_t size, void* to) const {
  const std::span<const uint8_t> constants = warp_.cluster().grid().constants;
  const auto offset = static_cast<int64_t>(address - kConstantWindow);
  const bool constant = IsIn(address, kConstantWindow) && Fits(offset, size, std::ssize(constants));
  std::memcpy(to, constant ? &constants[offset] : InBuffer(address, size, "reads"), size);
  return {false, true};
}

void Memory::Write(uint64_t address, int64_t size, const void* from, Taint taint) const {
  const bool defined = (taint.lanes >> lane_ & 1) == 0;
  if (!IsIn(address, kLocalWindow)) warp_.cluster().NoteProgress();
  if (IsShared(address)) {
    const auto [block, offset] = InShared(address, size);
    try {
      return block->shared.Write(access_, offset, size, from, defined);
    } catch (const Conflict& conflict) {
      FailRacing(conflict, "writes", false);
    }
  }
  uint8_t* to = InBuffer(address, size, "writes");
  int64_t offset = 0;
  if (const Buffer* buffer = defined ? nullptr : BufferOf(address, offset))
    warp_.RequireDefined(taint, 1U << lane_,
                         fmt::format("the value for byte {} of \"{}\"", offset, buffer->name));
  std::memcpy(to, from, size);
}

int64_t Memory::Overhang(uint64_t address, int64_t size) const {
  int64_t offset = 0;
  const Buffer* buffer = BufferOf(address, offset);
  const int64_t all = buffer != nullptr ? std::ssize(buffer->bytes) : 0;
  return offset < all && offset + size <= CeilDiv(all, 16) * 16
             ? std::max<int64_t>(offset + size - all, 0)
             : 0;
}

Clock& Memory::FlagAt(uint64_t address) const {
  const auto [block, offset] = InShared(address, 1);
  return block->flags[offset & -4];
}

Mbarrier& Memory::MbarrierAt(uint64_t address, bool initializes) const {
  RequireAligned(address, 8);
  const auto [block, offset] = InShared(address, 8);
  if (!initializes && !block->mbarriers.contains(offset))
    warp_.Fail("uninitialized",
               fmt::format("the mbarrier at byte {} of shared memory has had no mbarrier.init",
                           offset - kSharedStart),
               lane_);
  return block->mbarriers[offset];
}

void Memory::Signal(uint64_t address, const std::function<int64_t(const Memory&)>& copy) const {
  Mbarrier& barrier = MbarrierAt(address);
  if (barrier.copies.tick == 0)
    barrier.copies = {warp_.cluster().NewAgent(warp_, "a bulk copy of warp"), 1};
  const int64_t bytes = copy(Memory(warp_, lane_, barrier.copies));
  barrier.arriving.Learn(barrier.copies.agent, barrier.copies.tick);
  warp_.Release(barrier.arriving);
  barrier.Update(0, -bytes);
}

uint8_t* Memory::UnwatchedTensor(Block& block, int64_t lane, int64_t column, int64_t count) const {
  if (lane >= kTensorLanes || !Fits(column, count, kTensorColumns) ||
      std::memchr(&block.allocated[column], 0, count) != nullptr) {
    warp_.Fail(
        "out-of-bounds",
        fmt::format(
            "touches lane {}, columns {} to {} of tensor memory, which are not all allocated", lane,
            column, column + count - 1),
        lane_);
  }
  if (column < block.deferred_columns.end() && column + count > block.deferred_columns.first)
    block.deferred->Settle();
  return block.tensor.data() + 4 * (lane * kTensorColumns + column);
}

Definedness Memory::ReadTensor(Block& block, int64_t lane, int64_t column, int64_t count,
                               void* to) const {
  try {
    return block.tensor.Read(
        access_, UnwatchedTensor(block, lane, column, count) - block.tensor.data(), 4 * count, to);
  } catch (const Conflict& conflict) {
    FailRacing(conflict, "reads", true);
  }
}

void Memory::WriteTensor(Block& block, int64_t lane, int64_t column, int64_t count,
                         const void* from, bool defined) const {
  try {
    block.tensor.Write(access_, UnwatchedTensor(block, lane, column, count) - block.tensor.data(),
                       4 * count, from, defined);
  } catch (const Conflict& conflict) {
    FailRacing(conflict, "writes", true);
  }
}

}  // namespace fpemu::sim
