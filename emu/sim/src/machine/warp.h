// 32 threads, their registers, and where each of them is in the program.
#pragma once

#include <array>
#include <bit>
#include <set>
#include <string>

#include "decoder.h"
#include "fpemu/sim/simulator.h"
#include "machine/deferred.h"
#include "machine/watched_memory.h"

namespace fpemu::sim {

class Cluster;
struct Block;

// The lanes in which a value is undefined. That is a fault only once it reaches global memory, an
// address or a branch: libraries compute freely on padding that they never store.
struct Taint {
  static constexpr uint32_t kUnwrittenRegister = ~0U;

  Lanes lanes = 0;
  uint32_t origin = kUnwrittenRegister;  // or the instruction that read undefined memory

  Taint operator|(const Taint& other) const {
    return {lanes | other.lanes, lanes != 0 ? origin : other.origin};
  }
};

// A warp's queues of asynchronous work. Each tick of one is a group, which a commit closes.
enum class Queue : uint8_t { kCopies, kBulkStores, kProducts, kTensorLoads, kTensorStores };

template <typename Visit>
void ForEachLane(Lanes lanes, const Visit& visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

// Of a predicate. The masks come from a table, since not every processor shifts by a vector.
inline Lanes LanesWhere(const uint64_t* predicate) {
  static constexpr auto kBits = [] {
    std::array<Lanes, kWarpSize> bits = {};
    for (int lane = 0; lane < kWarpSize; ++lane) bits[lane] = 1U << lane;
    return bits;
  }();
  Lanes lanes = 0;
  for (int lane = 0; lane < kWarpSize; ++lane)
    lanes |= -(static_cast<Lanes>(predicate[lane]) & 1) & kBits[lane];
  return lanes;
}

class Warp {
 public:
  Warp(Cluster& cluster, Block& block, int64_t index);

  Cluster& cluster() const { return cluster_; }
  Block& block() const { return block_; }
  int64_t index() const { return index_; }  // within the block
  Dim3 ThreadIndex(int lane) const;

  void Start();
  bool finished() const { return paths_.empty(); }
  // Runs until every lane has to wait, or for about `most` instructions. Returns how many it ran.
  int64_t Run(int64_t most);
  uint32_t instruction() const { return instruction_; }

  uint64_t* operator[](Slot slot) { return registers_[slot].data(); }
  void Store(Slot slot, Lanes lanes, const std::array<uint64_t, kWarpSize>& values) {
    if (lanes == kAllLanes) registers_[slot] = {values};
    if (lanes != kAllLanes)
      ForEachLane(lanes, [&](int lane) { registers_[slot][lane] = values[lane]; });
  }
  Taint TaintOf(Slot slot) const { return taints_[slot]; }
  // Notes that those lanes of the slot have been written.
  void Define(Slot slot, Lanes lanes, Taint taint = {}) {
    ++writes_[slot];
    Taint& own = taints_[slot];
    own.lanes = (own.lanes & ~lanes) | (taint.lanes & lanes);
    if ((taint.lanes & lanes) != 0) own.origin = taint.origin;
  }
  uint64_t WritesTo(Slot slot) const { return writes_[slot]; }
  // `use` is as in "an address".
  void RequireDefined(Taint taint, Lanes lanes, std::string_view use) const;
  // The low 32 bits of an operand that steers the instruction, in one lane.
  uint32_t Steering(Slot slot, int lane) {
    if ((taints_[slot].lanes >> lane & 1) != 0)
      RequireDefined(taints_[slot], 1U << lane, "an operand");
    return static_cast<uint32_t>(registers_[slot][lane]);
  }
  // A generic address.
  uint64_t AddressIn(const Address& address, int lane) {
    if ((taints_[address.base].lanes >> lane & 1) != 0)
      RequireDefined(taints_[address.base], 1U << lane, "an address");
    const uint64_t sum = registers_[address.base][lane] + address.offset;
    return address.window != 0 ? address.window + Low(sum, 32) : sum;
  }

  // What an instruction does to the order of execution.
  void Jump(Lanes lanes, uint32_t target);
  void Exit(Lanes lanes);
  void Retry() { flow_ = Flow::kRetry; }  // the same instruction, once others have run
  void Yield() { flow_ = Flow::kYield; }
  // Lets the others run if the warp has looked at that flag before.
  void Poll(uint64_t address);
  // Whether those of `lanes` that have not exited are all here. If not, the warp will retry.
  bool Gather(Lanes lanes = kAllLanes);

  Clock& past() { return past_; }
  Access Own() const { return {past_, own_, instruction_}; }
  Access As(Moment moment) const { return {past_, moment, instruction_}; }
  // Hands all that the warp has done or learnt so far to whoever later learns from `clock`.
  void Release(Clock& clock);
  // The same, where the warp may only be waiting.
  void Publish(Clock& clock);
  Moment OpenGroup(Queue queue);
  Moment Commit(Queue queue);
  // Waits for all committed groups but the latest `pending`.
  void Await(Queue queue, uint32_t pending);

  [[noreturn]] void Fail(std::string id, std::string text, int lane) const;

  // Whether it has arrived at the named barrier of its present instruction, and has been let go.
  enum class AtBarrier : uint8_t { kNo, kWaiting, kReleased };
  AtBarrier at_barrier = AtBarrier::kNo;
  // Of the threads that met at that barrier, for bar.red.
  struct Votes {
    int64_t all = 0;
    int64_t ayes = 0;
  };
  Votes votes;
  int64_t cluster_arrivals = 0;
  uint64_t time = 0;  // nothing is timed, but a loop that waits for the clock must end
  std::vector<uint8_t> local_memory;   // lane after lane
  std::unique_ptr<Deferred> deferred;  // products of mma.sync

 private:
  enum class Flow : uint8_t { kOn, kRetry, kYield };

  // Lanes that are at the same instruction.
  struct Path {
    uint32_t instruction;
    Lanes lanes;
    bool waits = false;
  };

  struct alignas(64) Register : std::array<uint64_t, kWarpSize> {};

  Lanes Guarded(const Instruction& instruction);
  void AddPath(Path path);
  int64_t Follow(Path path, int64_t most);

  Cluster& cluster_;
  Block& block_;
  int64_t index_;
  std::vector<Register> registers_;
  std::vector<Taint> taints_;
  std::vector<uint64_t> writes_;
  std::vector<Path> paths_;  // but for the one that is running; by instruction
  Lanes alive_ = 0;
  Lanes active_ = 0;
  uint32_t instruction_ = 0;
  uint32_t next_ = 0;
  Flow flow_ = Flow::kOn;
  std::set<std::pair<uint32_t, uint64_t>> polled_;  // instructions and their addresses
  Clock past_;  // with the warp's own present, which the asynchronous work that it issues follows
  Moment own_;
  std::array<Moment, 5> open_groups_ = {};  // by Queue; a tick of 0 until a queue is first used
};

}  // namespace fpemu::sim
