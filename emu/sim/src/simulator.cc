#include "fpemu/sim/simulator.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <thread>

#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/names.h"
#include "fpemu/formats/parallel.h"
#include "machine/memory.h"

namespace fpemu::sim {
namespace {

// By compute capability, in KiB.
constexpr std::pair<int, int64_t> kSharedLimits[] = {{80, 163},  {86, 99},   {89, 99},  {90, 227},
                                                     {100, 227}, {103, 227}, {120, 99}, {121, 99}};

void CheckLaunch(const Program& program, const Launch& launch, int64_t cluster) {
  constexpr int64_t kMostThreads = 1024;
  constexpr int64_t kMostInCluster = 16;
  constexpr Dim3 kLargestGrid = {INT32_MAX, 65535, 65535};
  for (size_t axis = 0; axis < 3; ++axis) {
    if (launch.grid[axis] < 0 || launch.grid[axis] > kLargestGrid[axis])
      Fail("a grid of {} is beyond a card's limits of {}", fmt::join(launch.grid, " x "),
           fmt::join(kLargestGrid, " x "));
  }
  if (std::ranges::min(launch.block) < 1 || std::ranges::max(launch.block) > kMostThreads ||
      Volume(launch.block) > kMostThreads)
    Fail("a block has 1 to {} threads, not {}", kMostThreads, fmt::join(launch.block, " x "));
  if (cluster < 1 || cluster > kMostInCluster || launch.grid[0] % cluster != 0)
    Fail("a cluster has 1 to {} blocks and divides the grid, which {} does not", kMostInCluster,
         cluster);
  const int64_t left = SharedLimit(program.capability) - (program.static_shared_end - kSharedStart);
  if (launch.shared_bytes < 0 || launch.shared_bytes > left)
    Fail("sm_{} has {} bytes of dynamic shared memory for {}, not {}", program.capability, left,
         program.name, launch.shared_bytes);
}

std::vector<uint8_t> ConstantsOf(const Program& program, const Launch& launch) {
  if (launch.parameters.size() != program.parameters.size())
    Fail("{} takes {} parameters, not {}", program.name, program.parameters.size(),
         launch.parameters.size());
  std::vector<uint8_t> constants = program.constants;
  for (size_t i = 0; i < launch.parameters.size(); ++i) {
    const Parameter& parameter = program.parameters[i];
    if (std::ssize(launch.parameters[i]) != parameter.size)
      Fail("parameter {} of {} has {} bytes, not {}", i, program.name, parameter.size,
           launch.parameters[i].size());
    std::ranges::copy(launch.parameters[i], constants.begin() + parameter.offset);
  }
  return constants;
}

// Hands the clusters to the threads in order, so that a block can wait for an earlier one.
class GridRun {
 public:
  GridRun(const Program& program, const Launch& launch, int64_t cluster, const Progress& progress)
      : program_(program),
        launch_(launch),
        constants_(ConstantsOf(program, launch)),
        cluster_(cluster),
        count_(Volume(launch.grid) / cluster),
        end_(count_),
        progress_(progress) {}

  Outcome Run() {
    // Atomics would make the result depend on the threads' timing.
    const int64_t threads =
        program_.has_global_atomics ? 1 : std::min<int64_t>(ThreadCount(), count_);
    ParallelFor(threads, [&](int64_t /*i*/, int /*thread*/) {
      try {
        Work();
      } catch (...) {
        end_ = 0;
        throw;
      }
    });
    return {instructions_, fault_};
  }

 private:
  // Thrown in a cluster that comes after one with a fault.
  struct Abandoned {};

  void Work() {
    Cluster cluster(program_, launch_, constants_, cluster_);
    for (int64_t number = next_++; number < end_; number = next_++) {
      try {
        instructions_ += cluster.Run(number, [&] {
          if (number >= end_) throw Abandoned();
          if (progress_ && std::this_thread::get_id() == caller_)
            progress_(program_.name, static_cast<double>(number) / static_cast<double>(count_));
        });
      } catch (const Fault& fault) {
        const std::scoped_lock lock(mutex_);
        if (number >= end_) return;
        end_ = number;
        fault_ = fault;
      } catch (const Abandoned&) {
        return;
      }
    }
  }

  const Program& program_;
  const Launch& launch_;
  std::vector<uint8_t> constants_;
  int64_t cluster_;
  int64_t count_;
  std::atomic<int64_t> next_ = 0;
  std::atomic<int64_t> end_;
  std::atomic<int64_t> instructions_ = 0;
  std::mutex mutex_;
  std::optional<Fault> fault_;
  const Progress& progress_;
  std::thread::id caller_ = std::this_thread::get_id();
};

}  // namespace

int CapabilityOf(std::string_view card) {
  const Unit& unit = FindUnit(card);
  std::optional<int> oldest;
  for (const auto& [capability, kib] : kSharedLimits) {
    if (CanonicalName(card) == fmt::format("sm{}", capability)) return capability;
    if (!oldest && UnitOfCapability(capability) == &unit) oldest = capability;
  }
  if (!oldest)
    Fail("{} cannot be simulated. Name an NVIDIA card of sm_80 or later, such as h100 or b200.",
         card);
  return *oldest;
}

int64_t SharedLimit(int capability) {
  for (const auto& [own, kib] : kSharedLimits) {
    if (own == capability) return kib * 1024;
  }
  Fail("sm_{} cannot be simulated", capability);
}

uint64_t Launch::AddBuffer(std::string name, std::span<uint8_t> bytes) {
  buffers.push_back({std::move(name), bytes});
  return AddressOfBuffer(buffers.size() - 1, bytes.data());
}

void Launch::AddParameter(std::span<const uint8_t> bytes) {
  parameters.emplace_back(bytes.begin(), bytes.end());
}

void Launch::AddParameter(const TensorMap& map) {
  static_assert(sizeof(map) <= TensorMap::kBytes);
  std::memcpy(parameters.emplace_back(TensorMap::kBytes).data(), &map, sizeof(map));
}

std::string ToText(const Fault& fault) {
  return fmt::format("{}:{}: {}: {} (block {}; thread {})", fault.file, fault.line, fault.id,
                     fault.text, fmt::join(fault.block, ", "), fmt::join(fault.thread, ", "));
}

Kernel::Kernel(std::string_view ptx, std::string_view name, int capability, bool fuses) {
  const FloatEnvironment environment;
  Function function = Parse(ptx, name);
  if (function.capability > capability)
    Fail("the PTX is for sm_{}, and does not run on sm_{}", function.capability, capability);
  Lower(function, fuses);
  program_ = std::make_shared<Program>(Decode(std::move(function), std::string(name), capability));
}

bool Kernel::uses_tensor_memory() const { return program_->uses_tensor_memory; }

Outcome Kernel::Run(const Launch& launch, const Progress& progress) const {
  const int64_t cluster = program_->source.cluster != 0 ? program_->source.cluster : launch.cluster;
  CheckLaunch(*program_, launch, cluster);
  return GridRun(*program_, launch, cluster, progress).Run();
}

}  // namespace fpemu::sim
