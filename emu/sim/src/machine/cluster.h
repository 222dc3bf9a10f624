// The blocks that are alive together, which is one unless the launch has clusters. One thread of
// the host runs all their warps in turn.
#pragma once

#include <deque>
#include <map>

#include "fpemu/emu/engine.h"
#include "fpemu/emu/mma.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/placement.h"
#include "machine/grid.h"
#include "machine/warp.h"

namespace fpemu::sim {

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
  Warp::Votes votes;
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
  std::map<int64_t, Clock> flags;  // by offset, what atomic accesses to a word have published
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
  Cluster(const Grid& grid, std::string& printed);
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  ~Cluster() = default;

  const Grid& grid() const { return grid_; }
  const Program& program() const { return grid_.program; }
  const Launch& launch() const { return grid_.launch; }
  const Dim3& shape() const { return grid_.cluster; }
  int64_t number() const { return number_; }
  int64_t size() const { return std::ssize(blocks_); }
  Block& block(int64_t rank) { return blocks_[rank]; }
  ClusterBarrier& barrier() { return barrier_; }

  struct Round {
    bool progressed = false;
    bool polled = false;  // a warp read the same flag in global memory again
    bool finished = false;
  };

  void Start(int64_t number);
  // Gives each warp a turn. Throws a Fault.
  Round RunRound();
  int64_t instructions() const { return instructions_; }
  [[noreturn]] void FailDeadlocked(const std::string& reason) const;
  std::optional<int64_t> TakeWaiting();
  void Print(std::string_view text) { printed_ += text; }

  Range waiting;  // the numbers of clusters that have not started, and that this one may take over

  // `kind` comes before the warp's number in messages.
  Agent NewAgent(const Warp& warp, const char* kind);
  std::string NameOf(Agent agent) const;
  void NoteProgress() { round_.progressed = true; }
  void NotePoll() { round_.polled = true; }
  void NoteExit(Warp& warp);
  void EndClusterPhaseIfComplete();

  // The same object for the same form.
  const Mma& MmaOf(const MmaForm& form);
  Mma::Workspace& workspace() { return workspace_; }
  std::vector<uint32_t>& sums() { return sums_; }

 private:
  int64_t GiveTurn(Warp& warp, int64_t most);

  const Grid& grid_;
  std::string& printed_;
  int64_t number_ = 0;
  int64_t instructions_ = 0;
  std::vector<Block> blocks_;
  std::deque<Warp> warps_;
  ClusterBarrier barrier_;
  std::vector<std::pair<const Warp*, const char*>> agents_;
  Round round_;
  std::optional<Fault> undefined_;
  std::set<const Warp*> stopped_;  // since that fault
  int rounds_since_undefined_ = 0;
  std::deque<Mma> products_;
  Mma::Workspace workspace_;
  std::vector<uint32_t> sums_;
};

}  // namespace fpemu::sim
