#include "machine/cluster.h"

#include <fmt/format.h>

#include <algorithm>

namespace fpemu::sim {

void Mbarrier::Update(int64_t arrivals, int64_t bytes) {
  pending_bytes += bytes;
  pending -= arrivals;
  if (pending != 0 || pending_bytes != 0) return;
  ++phase;
  pending = expected;
  completed = arriving;
  if (copies.tick != 0) ++copies.tick;
}

void Block::ReleaseIfComplete(NamedBarrier& barrier) const {
  if (barrier.arrived == 0 ||
      barrier.arrived < (barrier.expected != 0 ? barrier.expected : warps_alive))
    return;
  for (Warp* warp : barrier.waiting) {
    warp->past().Learn(barrier.clock);
    warp->at_barrier = Warp::AtBarrier::kReleased;
    warp->votes = barrier.votes;
  }
  barrier = {};
}

Cluster::Cluster(const Grid& grid, std::string& printed)
    : grid_(grid), printed_(printed), blocks_(Volume(grid.cluster)) {
  for (int64_t rank = 0; rank < size(); ++rank) {
    Block& block = blocks_[rank];
    block.rank = rank;
    for (int64_t i = 0; i < CeilDiv(Volume(launch().block), kWarpSize); ++i)
      warps_.emplace_back(*this, block, i);
  }
}

void Cluster::Start(int64_t number) {
  number_ = number;
  instructions_ = 0;
  for (Block& block : blocks_) {
    if (block.deferred) block.deferred->Settle();
    block.index = grid_.CornerOf(number);
    for (size_t axis = 0; axis < 3; ++axis)
      block.index[axis] += Unflatten(block.rank, shape())[axis];
    block.warps_alive = std::ssize(warps_) / size();
    block.shared.Reset(program().static_shared_end + launch().shared_bytes);
    block.tensor.Reset(program().uses_tensor_memory ? 4 * kTensorLanes * kTensorColumns : 0);
    block.mbarriers.clear();
    block.flags.clear();
    block.barriers = {};
    block.allocated = {};
  }
  barrier_ = {};
  agents_.clear();
  for (Warp& warp : warps_) warp.Start();
}

// A missing barrier looks like an undefined value if the reader happens to run before the writer.
// So such a fault stops only its own warp, and stands unless the others then run into a race.
int64_t Cluster::GiveTurn(Warp& warp, int64_t most) {
  try {
    return warp.Run(most);
  } catch (const Fault& fault) {
    if (fault.id == "race" || (!undefined_ && fault.id != "uninitialized")) throw;
    if (!undefined_) undefined_ = fault;
    stopped_.insert(&warp);
    NoteProgress();
    return 0;
  }
}

Cluster::Round Cluster::RunRound() {
  constexpr int64_t kTurn = 2048;
  round_ = {};
  for (Warp& warp : warps_) {
    const int64_t own = stopped_.contains(&warp) ? 0 : GiveTurn(warp, kTurn);
    instructions_ += own;
    round_.progressed |= own >= kTurn;
  }
  constexpr int kMostRoundsToFindRace = 1000;
  if (undefined_ && (!round_.progressed || ++rounds_since_undefined_ > kMostRoundsToFindRace))
    throw Fault(*undefined_);
  round_.finished = !undefined_ && std::ranges::all_of(warps_, &Warp::finished);
  if (!round_.finished && !undefined_ && instructions_ > launch().most_instructions)
    FailDeadlocked(
        fmt::format("the block has run {} warp instructions, which is the limit, and may be in an "
                    "endless loop",
                    launch().most_instructions));
  return round_;
}

std::optional<int64_t> Cluster::TakeWaiting() {
  if (waiting.count <= 0) return std::nullopt;
  --waiting.count;
  return waiting.first++;
}

void Cluster::FailDeadlocked(const std::string& reason) const {
  std::map<uint32_t, std::vector<int64_t>> by_instruction;
  // A warp at a named barrier only waits for the others, so one of those leads the report.
  const Warp* lead = nullptr;
  for (const Warp& warp : warps_) {
    if (warp.finished()) continue;
    by_instruction[warp.instruction()].push_back(warp.block().rank * std::ssize(warps_) / size() +
                                                 warp.index());
    if (lead == nullptr ||
        (lead->at_barrier != Warp::AtBarrier::kNo && warp.at_barrier == Warp::AtBarrier::kNo))
      lead = &warp;
  }
  if (lead == nullptr) Fail("{}", reason);
  std::string text = reason;
  for (const auto& [instruction, warps] : by_instruction) {
    text +=
        fmt::format(". {} {} {} at {}", warps.size() > 1 ? "Warps" : "Warp", fmt::join(warps, ", "),
                    warps.size() > 1 ? "are" : "is", program().Describe(instruction));
  }
  lead->Fail("deadlock", text, 0);
}

Agent Cluster::NewAgent(const Warp& warp, const char* kind) {
  if (agents_.size() == kMostAgents)
    Fail("the simulator follows at most {} warps, queues and mbarriers", kMostAgents);
  agents_.emplace_back(&warp, kind);
  return agents_.size() - 1;
}

std::string Cluster::NameOf(Agent agent) const {
  const auto& [warp, kind] = agents_[agent];
  return fmt::format(
      "{} {}{}", kind, warp->index(),
      size() > 1 ? fmt::format(" in block {} of the cluster", warp->block().rank) : "");
}

void Cluster::NoteExit(Warp& warp) {
  Block& block = warp.block();
  --block.warps_alive;
  // A warp that has exited counts as arrived wherever all warps are awaited.
  for (NamedBarrier& barrier : block.barriers) block.ReleaseIfComplete(barrier);
  if (warp.cluster_arrivals > barrier_.phase) --barrier_.arrived;
  EndClusterPhaseIfComplete();
}

void Cluster::EndClusterPhaseIfComplete() {
  int64_t alive = 0;
  for (const Block& block : blocks_) alive += block.warps_alive;
  if (barrier_.arrived == 0 || barrier_.arrived < alive) return;
  barrier_ = {0, barrier_.phase + 1, barrier_.arriving, barrier_.arriving};
}

const Mma& Cluster::MmaOf(const MmaForm& form) {
  const auto key = [](const MmaForm& x) {
    return std::tie(x.m, x.n, x.k, x.opcode, x.a, x.b, x.accumulator);
  };
  for (const Mma& mma : products_) {
    if (key(mma.form()) == key(form)) return mma;
  }
  return products_.emplace_back(form);
}

}  // namespace fpemu::sim
