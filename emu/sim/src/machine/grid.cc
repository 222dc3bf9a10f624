#include "machine/grid.h"

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>
#include <thread>

#include "fpemu/formats/parallel.h"
#include "machine/cluster.h"

namespace fpemu::sim {
namespace {

uint64_t StartOf(const Buffer* buffer) { return reinterpret_cast<uintptr_t>(buffer->bytes.data()); }
uint64_t EndOf(const Buffer* buffer) { return StartOf(buffer) + buffer->bytes.size(); }

// Hands the clusters to the threads in order. A thread has one cluster alive, and starts more only
// while all that it has are waiting for global memory to change.
class GridRun {
 public:
  GridRun(const Grid& grid, const Progress& progress)
      : grid_(grid),
        count_(Volume(grid.launch.grid) / Volume(grid.cluster)),
        share_(grid.program.takes_over_clusters ? kTakenTogether : 1),
        end_(count_),
        progress_(progress) {}

  Outcome Run() {
    const int64_t threads =
        grid_.program.runs_in_order ? 1 : std::min<int64_t>(ThreadCount(), count_);
    ParallelFor(threads, [&](int64_t /*i*/, int /*thread*/) {
      try {
        Work();
      } catch (...) {
        end_ = 0;
        throw;
      }
    });
    return {instructions_, fault_, std::move(printed_)};
  }

 private:
  // A cluster can take over those that follow it in a run of so many. So a persistent kernel's loop
  // repeats, and which cluster does which work is the same on any number of threads.
  static constexpr int64_t kTakenTogether = 4;
  // A warp may poll a few times and then give up, which is no deadlock.
  static constexpr int kMostIdleRounds = 1000;

  bool StartNext(Cluster& cluster) {
    if (cluster.waiting.count == 0) {
      const int64_t first = next_.fetch_add(share_);
      cluster.waiting = {first, std::min(share_, count_ - first)};
    }
    const int64_t number = cluster.TakeWaiting().value_or(count_);
    if (number >= end_) return false;
    cluster.Start(number);
    return true;
  }

  // Twice as many clusters, if the card has room for them.
  void Admit(std::list<Cluster>& alive) {
    const int64_t room = grid_.launch.resident_blocks / Volume(grid_.cluster);
    const int64_t wanted = std::max<int64_t>(std::min(2 * std::ssize(alive), room), 1);
    while (std::ssize(alive) < wanted && next_ < end_) {
      if (!StartNext(alive.emplace_back(grid_, printed_))) alive.pop_back();
    }
  }

  void Work() {
    std::list<Cluster> alive;
    Admit(alive);
    int64_t number = 0;  // of the cluster that is running
    try {
      for (int idle = 0; !alive.empty() && alive.front().number() < end_;) {
        if (progress_ && std::this_thread::get_id() == caller_)
          progress_(grid_.program.name,
                    static_cast<double>(alive.front().number()) / static_cast<double>(count_));
        bool progressed = false;
        bool polled = false;
        for (auto cluster = alive.begin(); cluster != alive.end();) {
          number = cluster->number();
          const Cluster::Round round = cluster->RunRound();
          progressed |= round.progressed;
          polled |= round.polled;
          if (round.finished) instructions_ += cluster->instructions();
          cluster =
              !round.finished || StartNext(*cluster) ? std::next(cluster) : alive.erase(cluster);
        }
        if (!progressed && polled) Admit(alive);
        idle = progressed ? 0 : idle + 1;
        if (idle > kMostIdleRounds) alive.front().FailDeadlocked("no warp can go on");
      }
    } catch (const Fault& fault) {
      const std::scoped_lock lock(mutex_);
      if (number >= end_) return;
      end_ = number;
      fault_ = fault;
    }
  }

  const Grid& grid_;
  int64_t count_;
  int64_t share_;
  std::atomic<int64_t> next_ = 0;
  std::atomic<int64_t> end_;  // no cluster after one with a fault goes on
  std::atomic<int64_t> instructions_ = 0;
  std::mutex mutex_;
  std::optional<Fault> fault_;
  std::string printed_;
  const Progress& progress_;
  std::thread::id caller_ = std::this_thread::get_id();
};

}  // namespace

// In the middle of its window, so that an underrun stays there too, and aligned as its data is.
uint64_t AddressOfBuffer(size_t index, const uint8_t* data) {
  constexpr int kAlignedBits = 10;
  return kFirstBufferWindow + (index << kWindowBits) + (uint64_t{1} << (kWindowBits - 1)) +
         Low(reinterpret_cast<uintptr_t>(data), kAlignedBits);
}

Grid::Grid(const Program& program, const Launch& launch, std::vector<uint8_t> constants,
           Dim3 cluster)
    : program(program), launch(launch), constants(std::move(constants)), cluster(cluster) {
  for (const Buffer& buffer : launch.buffers) by_address_.push_back(&buffer);
  std::ranges::stable_sort(by_address_, {}, StartOf);
  // A view that lies within an earlier buffer would hide the rest of that buffer.
  uint64_t end = 0;
  std::erase_if(by_address_, [&](const Buffer* buffer) {
    return EndOf(buffer) <= std::exchange(end, std::max(end, EndOf(buffer)));
  });
}

std::pair<const Buffer*, uint64_t> Grid::BufferAt(uint64_t address) const {
  const uint64_t guard = launch.guard_bytes;
  if (const uint64_t index = (address - kFirstBufferWindow) >> kWindowBits;
      index < launch.buffers.size())
    return {&launch.buffers[index], AddressOfBuffer(index, launch.buffers[index].bytes.data())};
  const auto above = std::ranges::upper_bound(by_address_, address, {}, StartOf);
  const uint64_t before = above != by_address_.end() ? StartOf(*above) - address : guard;
  const uint64_t past =
      above != by_address_.begin() ? address - std::min(address, EndOf(above[-1]) - 1) : guard;
  if (std::min(before, past) >= guard) return {nullptr, 0};
  const Buffer* nearest = past <= before ? above[-1] : *above;
  return {nearest, StartOf(nearest)};
}

Dim3 Grid::CornerOf(int64_t number) const {
  const Dim3& grid = launch.grid;
  const Dim3 index =
      Unflatten(number, {grid[0] / cluster[0], grid[1] / cluster[1], grid[2] / cluster[2]});
  return {index[0] * cluster[0], index[1] * cluster[1], index[2] * cluster[2]};
}

Outcome RunGrid(const Grid& grid, const Progress& progress) {
  return GridRun(grid, progress).Run();
}

}  // namespace fpemu::sim
