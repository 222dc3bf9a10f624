#include "launch.h"

#include <fmt/format.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <nlohmann/json.hpp>

#include "allocations.h"
#include "fpemu/formats/placement.h"
#include "session.h"

namespace fpemu::stand_in {
namespace {

// Python only notes a Ctrl-C, and would act on it after the kernel. So a launch stops for it, and
// then passes the signal on.
class Interruption {
 public:
  Interruption() {
    struct sigaction own = {};
    own.sa_handler = [](int) { has_come_ = true; };
    sigaction(SIGINT, nullptr, &programs_);
    if (programs_.sa_handler != SIG_IGN) sigaction(SIGINT, &own, nullptr);
  }
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption() {
    sigaction(SIGINT, &programs_, nullptr);
    if (has_come_.exchange(false)) std::raise(SIGINT);
  }

  static void Check() {
    if (has_come_) Reject(kLaunchFailure, "the kernel was interrupted");
  }

 private:
  static inline std::atomic<bool> has_come_ = false;
  struct sigaction programs_ = {};
};

Failure ObjectionOfCard(Function& function, const Request& request) {
  constexpr int64_t kLargestPortableCluster = 8;
  constexpr int64_t kDeepestBlock = 64;
  const sim::Launch& launch = request.launch;
  if (sim::Volume(launch.grid) == 0 || launch.block[2] > kDeepestBlock)
    return {kInvalidValue,
            fmt::format("it has a grid of {} and blocks of {}", fmt::join(launch.grid, " x "),
                        fmt::join(launch.block, " x "))};
  if (launch.shared_bytes > MostDynamicShared(function))
    return {kInvalidValue, fmt::format("it asks for {} bytes of dynamic shared memory, and "
                                       "cudaFuncAttributeMaxDynamicSharedMemorySize allows {}",
                                       launch.shared_bytes, MostDynamicShared(function))};
  if (std::string objection = function.kernel().ObjectionTo(launch); !objection.empty())
    return {objection.starts_with("a cluster") ? kInvalidClusterSize : kInvalidValue,
            std::move(objection)};
  if (sim::Volume(launch.cluster) > kLargestPortableCluster && !function.allows_large_clusters)
    return {kInvalidClusterSize,
            "a cluster of over 8 blocks needs cudaFuncAttributeNonPortableClusterSizeAllowed"};
  if (request.is_cooperative && sim::Volume(launch.grid) > launch.resident_blocks)
    return {kCooperativeLaunchTooLarge,
            fmt::format("only {} of its blocks can be alive together", launch.resident_blocks)};
  return {};
}

// A report calls an allocation by the first argument that points into it, as a tensor map does too.
void AddMemory(sim::Launch& launch, Function& function) {
  std::map<const Allocation*, size_t> arguments;
  for (size_t i = 0; i < launch.parameters.size(); ++i) {
    const void* pointer = nullptr;
    const size_t size = launch.parameters[i].size();
    if (size != sizeof(pointer) && size != sim::TensorMap::kBytes) continue;
    std::memcpy(static_cast<void*>(&pointer), launch.parameters[i].data(), sizeof(pointer));
    arguments.try_emplace(AllocationAt(pointer), i + 1);
  }
  for (const auto& [start, own] : AllAllocations()) {
    launch.AddBuffer(
        arguments.contains(&own) ? fmt::format("argument {}", arguments[&own]) : own.name,
        own.bytes);
  }
  launch.guard_bytes = kGapBytes / 2;
  for (const auto& [name, bytes] : function.module->variables()) launch.constants[name] = bytes;
}

sim::Outcome RunWithProgress(Function& function, const sim::Launch& launch) {
  const Interruption interruption;
  return function.kernel().Run(
      launch, sim::WithProgressLines(
                  [](std::string_view /*name*/, double /*done*/) { Interruption::Check(); },
                  function.ShortName()));
}

}  // namespace

int64_t MostDynamicShared(Function& function) {
  return function.most_dynamic_shared.value_or(
      std::max<int64_t>(kSharedWithoutOptIn - function.kernel().needs().static_shared_bytes, 0));
}

int64_t BlocksOfMultiprocessor(Function& function, int64_t threads, int64_t dynamic_shared) {
  const sim::Card& card = TheCard();
  const int64_t shared = function.kernel().needs().static_shared_bytes + dynamic_shared;
  return std::min(
      {kMostBlocksOfMultiprocessor,
       card.threads_per_multiprocessor / 32 / std::max<int64_t>(CeilDiv(threads, 32), 1),
       (card.shared_limit + kReservedShared) / (std::max<int64_t>(shared, 0) + kReservedShared)});
}

void Start(Function& function, Request request, void* const* arguments) {
  sim::Launch& launch = request.launch;
  const sim::Needs needs = function.kernel().needs();
  if (needs.cluster[0] != 0) launch.cluster = needs.cluster;
  launch.multiprocessors = TheCard().multiprocessors;
  launch.resident_blocks =
      launch.multiprocessors *
      BlocksOfMultiprocessor(function, sim::Volume(launch.block), launch.shared_bytes);
  if (const Failure objection = ObjectionOfCard(function, request); objection.status != kSuccess) {
    RejectAndLog(objection.status,
                 fmt::format("{} is not launched: {}", function.ShortName(), objection.text));
  }
  if (arguments == nullptr && !needs.parameters.empty())
    Reject(kInvalidValue, "{} has no arguments", function.ShortName());
  for (size_t i = 0; i < needs.parameters.size(); ++i)
    launch.AddParameter(
        std::span(static_cast<const uint8_t*>(arguments[i]), needs.parameters[i].size));
  AddMemory(launch, function);
  alignas(8) std::array<uint8_t, 8> grid_barrier = {};
  if (request.is_cooperative)
    launch.grid_barrier = launch.AddBuffer("the grid's barrier", grid_barrier);

  const sim::Outcome outcome = RunWithProgress(function, launch);
  std::fwrite(outcome.printed.data(), 1, outcome.printed.size(), stdout);
  if (!outcome.printed.empty()) std::fflush(stdout);
  nlohmann::json event = {{"simulated", function.ShortName()},
                          {"instructions", outcome.instructions},
                          {"tcgen05", function.kernel().uses_tensor_memory()}};
  if (!outcome.fault) return Log(event);
  const sim::Fault& fault = *outcome.fault;
  event["fault"] = {{"id", fault.id},     {"text", fault.text},   {"file", fault.file},
                    {"line", fault.line}, {"block", fault.block}, {"thread", fault.thread}};
  Log(event);
  const Failure failure = {kLaunchFailure, ToText(fault)};
  LeaveForNextWait(failure);
  throw Failure(failure);
}

}  // namespace fpemu::stand_in
