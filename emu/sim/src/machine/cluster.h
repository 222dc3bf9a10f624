// The blocks that are alive together, which is one unless the launch has clusters. One thread of
// the host runs all their warps in turn.
#pragma once

#include <deque>
#include <map>

#include "fpemu/emu/engine.h"
#include "fpemu/emu/mma.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/placement.h"
#include "machine/warp.h"

namespace fpemu::sim {

constexpr int64_t Volume(const Dim3& size) { return size[0] * size[1] * size[2]; }
constexpr Dim3 Unflatten(int64_t index, const Dim3& size) {
  return {index % size[0], index / size[0] % size[1], index / size[0] / size[1]};
}

// A phase ends when no arrival and no byte is pending. The bytes may go negative meanwhile.
struct Mbarrier {
  // `bytes` are added to those that are pending, before the arrivals count.
  void Update(int64_t arrivals, int64_t bytes);

  int64_t expected = 0;
  int64_t pending = 0;
  int64_t pending_bytes = 0;
  uint32_t phase = 0;
  Clock arriving;
  Clock completed;
  Moment copies;  // a tick of 0 until a bulk copy first signals the barrier
};

struct NamedBarrier {
  int64_t arrived = 0;   // warps
  int64_t expected = 0;  // 0 for all that have not exited
  Clock clock;
  std::vector<Warp*> waiting;
};

// Tensor memory: 128 lanes of 512 columns of 32 bits.
inline constexpr int kTensorLanes = 128;
inline constexpr int kTensorColumns = 512;

struct Block {
  int64_t rank = 0;  // within the cluster
  Dim3 index = {};
  int64_t warps_alive = 0;
  WatchedMemory shared;
  std::map<int64_t, Mbarrier> mbarriers;  // by offset
  std::array<NamedBarrier, 16> barriers;
  WatchedMemory tensor;
  std::array<bool, kTensorColumns> allocated = {};
  std::unique_ptr<Deferred> deferred;  // products of tcgen05.mma
  Range deferred_columns;

  void ReleaseIfComplete(NamedBarrier& barrier) const;
};

struct ClusterBarrier {
  int64_t arrived = 0;  // warps
  int64_t phase = 0;
  Clock arriving;
  Clock completed;
};

class Cluster {
 public:
  Cluster(const Program& program, const Launch& launch, std::span<const uint8_t> constants,
          int64_t size);
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  ~Cluster() = default;

  const Program& program() const { return program_; }
  const Launch& launch() const { return launch_; }
  std::span<const uint8_t> constants() const { return constants_; }
  int64_t size() const { return std::ssize(blocks_); }
  Block& block(int64_t rank) { return blocks_[rank]; }
  ClusterBarrier& barrier() { return barrier_; }

  // Throws a Fault. `poll` is called now and then, and may throw too. Returns the instructions run.
  int64_t Run(int64_t number, const std::function<void()>& poll);

  // `kind` comes before the warp's number in messages.
  Agent NewAgent(const Warp& warp, const char* kind);
  std::string NameOf(Agent agent) const;
  void NoteProgress() { progressed_ = true; }
  void NoteExit(Warp& warp);
  void EndClusterPhaseIfComplete();

  // The same object for the same form.
  const Mma& MmaOf(const MmaForm& form);
  Mma::Workspace& workspace() { return workspace_; }
  std::vector<uint32_t>& sums() { return sums_; }

 private:
  void Start(int64_t number);
  [[noreturn]] void FailDeadlocked(const std::string& reason) const;

  const Program& program_;
  const Launch& launch_;
  std::span<const uint8_t> constants_;
  std::vector<Block> blocks_;
  std::deque<Warp> warps_;
  ClusterBarrier barrier_;
  std::vector<std::pair<const Warp*, const char*>> agents_;
  bool progressed_ = false;
  std::deque<Mma> instructions_;
  Mma::Workspace workspace_;
  std::vector<uint32_t> sums_;
};

}  // namespace fpemu::sim
