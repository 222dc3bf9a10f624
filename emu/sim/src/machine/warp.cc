#include "machine/warp.h"

#include <algorithm>

#include "machine/memory.h"

namespace fpemu::sim {

Warp::Warp(Cluster& cluster, Block& block, int64_t index)
    : cluster_(cluster), block_(block), index_(index) {}

Dim3 Warp::ThreadIndex(int lane) const {
  return Unflatten(index_ * kWarpSize + lane, cluster_.launch().block);
}

void Warp::Start() {
  const Program& program = cluster_.program();
  if (deferred) deferred->Settle();
  // Zeros, so that no result depends on the block that this thread ran before.
  registers_.resize(program.slots);
  std::memset(static_cast<void*>(registers_.data()), 0, program.slots * sizeof(Register));
  writes_.resize(program.slots);
  taints_.assign(program.slots, {kAllLanes});
  local_memory.assign(program.local_bytes * kWarpSize, 0);
  for (const Preset& preset : program.presets) {
    registers_[preset.slot].fill(preset.value(*this, 0));
    for (int lane = 1; preset.by_lane && lane < kWarpSize; ++lane)
      registers_[preset.slot][lane] = preset.value(*this, lane);
    taints_[preset.slot] = {};
  }
  const int64_t threads = Volume(cluster_.launch().block) - index_ * kWarpSize;
  alive_ = Low(kAllLanes, static_cast<int>(std::min<int64_t>(threads, kWarpSize)));
  paths_ = {{0, alive_}};
  past_ = {};
  own_ = {cluster_.NewAgent(*this, "warp"), 1};
  past_.Learn(own_.agent, own_.tick);
  open_groups_ = {};
  at_barrier = AtBarrier::kNo;
  cluster_arrivals = 0;
  time = 0;
  polled_.clear();
}

// The lanes that are furthest behind go first, so that lanes which have parted meet again.
int64_t Warp::Run(int64_t most) {
  for (Path& path : paths_) path.waits = false;
  int64_t count = 0;
  while (count < most) {
    const auto next = std::ranges::find(paths_, false, &Path::waits);
    if (next == paths_.end()) break;
    const Path path = *next;
    paths_.erase(next);
    count += Follow(path, paths_.empty() ? most - count : 1);
  }
  return count;
}

int64_t Warp::Follow(Path path, int64_t most) {
  const std::vector<Instruction>& instructions = cluster_.program().instructions;
  const size_t others = paths_.size();
  active_ = path.lanes;
  next_ = path.instruction;
  flow_ = Flow::kOn;
  int64_t count = 0;
  try {
    for (; count < most && flow_ == Flow::kOn && active_ != 0 && paths_.size() == others; ++count) {
      instruction_ = next_++;
      const Instruction& instruction = instructions[instruction_];
      if (instruction.settles && deferred) deferred->Settle();
      const Lanes lanes = instruction.guard ? Guarded(instruction) : active_;
      if (lanes != 0) instruction.run(*this, lanes);
    }
  } catch (const Error& error) {
    fpemu::Fail("cannot simulate {}: {}", cluster_.program().Describe(instruction_), error.what());
  }
  if (active_ != 0)
    AddPath({flow_ == Flow::kRetry ? instruction_ : next_, active_, flow_ != Flow::kOn});
  return count;
}

Lanes Warp::Guarded(const Instruction& instruction) {
  const Slot guard = instruction.guard.value();
  if (instruction.has_effects) RequireDefined(taints_[guard], active_, "a condition");
  const Lanes lanes = LanesWhere(registers_[guard].data());
  return active_ & (instruction.guard_negated ? ~lanes : lanes);
}

void Warp::AddPath(Path path) {
  const auto place = std::ranges::lower_bound(paths_, path.instruction, {}, &Path::instruction);
  if (place != paths_.end() && place->instruction == path.instruction) {
    *place = {path.instruction, place->lanes | path.lanes, place->waits && path.waits};
  } else {
    paths_.insert(place, path);
  }
}

void Warp::Jump(Lanes lanes, uint32_t target) {
  if (lanes == active_) {
    next_ = target;
    return;
  }
  active_ &= ~lanes;
  AddPath({target, lanes});
}

void Warp::Exit(Lanes lanes) {
  active_ &= ~lanes;
  alive_ &= ~lanes;
  cluster_.NoteProgress();
  if (alive_ == 0) cluster_.NoteExit(*this);
}

void Warp::Poll(uint64_t address) {
  constexpr size_t kMostRemembered = 4096;
  if (polled_.size() == kMostRemembered) polled_.clear();
  if (polled_.emplace(instruction_, address).second) return;
  if (!IsShared(address)) cluster_.NotePoll();
  Yield();
}

bool Warp::Gather(Lanes lanes) {
  if ((lanes & alive_ & ~active_) == 0) return true;
  Retry();
  return false;
}

void Warp::RequireDefined(Taint taint, Lanes lanes, std::string_view use) const {
  if ((taint.lanes & lanes) == 0) return;
  const std::string origin =
      taint.origin == Taint::kUnwrittenRegister
          ? "a register that was never written"
          : "memory that was never written, read by " + cluster_.program().Describe(taint.origin);
  Fail("uninitialized", fmt::format("{} is undefined. It comes from {}", use, origin),
       std::countr_zero(taint.lanes & lanes));
}

void Warp::Release(Clock& clock) {
  Publish(clock);
  cluster_.NoteProgress();
}

void Warp::Publish(Clock& clock) {
  clock.Learn(past_);
  past_.Learn(own_.agent, ++own_.tick);
}

Moment Warp::OpenGroup(Queue queue) {
  constexpr const char* kNames[] = {"the asynchronous copies of warp", "the bulk stores of warp",
                                    "the matrix instructions of warp", "the tcgen05.ld of warp",
                                    "the tcgen05.st of warp"};
  Moment& open = open_groups_[static_cast<size_t>(queue)];
  if (open.tick == 0) open = {cluster_.NewAgent(*this, kNames[static_cast<size_t>(queue)]), 1};
  return open;
}

Moment Warp::Commit(Queue queue) {
  const Moment closed = OpenGroup(queue);
  ++open_groups_[static_cast<size_t>(queue)].tick;
  return closed;
}

void Warp::Await(Queue queue, uint32_t pending) {
  const Moment open = OpenGroup(queue);
  if (open.tick - 1 > pending) past_.Learn(open.agent, open.tick - 1 - pending);
}

void Warp::Fail(std::string id, std::string text, int lane) const {
  const SourceLine at = cluster_.program().LineOf(instruction_);
  if (const std::string caller = cluster_.program().CallerOf(instruction_);
      !caller.empty() && id != "deadlock")
    text += ". This line is in a function" + caller.substr(1);
  throw Fault{std::move(id), std::move(text), std::string(at.file),
              at.line,       block_.index,    ThreadIndex(lane)};
}

}  // namespace fpemu::sim
