#include "fpemu/sim/simulator.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>

#include "fpemu/formats/float_environment.h"
#include "machine/grid.h"
#include "machine/memory.h"
#include "ptx/outline.h"

namespace fpemu::sim {
namespace {

Dim3 ClusterOf(const Program& program, const Launch& launch) {
  return program.source.cluster[0] != 0 ? program.source.cluster : launch.cluster;
}

std::vector<uint8_t> ConstantsOf(const Program& program, const Launch& launch) {
  if (launch.parameters.size() != program.parameters.size())
    Fail("{} takes {} parameters, not {}", program.name, program.parameters.size(),
         launch.parameters.size());
  std::vector<uint8_t> constants = program.constants;
  const auto put = [&](std::span<const uint8_t> bytes, const Parameter& place, const auto& name) {
    if (std::ssize(bytes) != place.size)
      Fail("parameter {} of {} has {} bytes, not {}", name, program.name, place.size, bytes.size());
    std::ranges::copy(bytes, constants.begin() + place.offset);
  };
  for (size_t i = 0; i < launch.parameters.size(); ++i)
    put(launch.parameters[i], program.parameters[i], i);
  for (const auto& [name, place] : program.constant_variables) {
    if (launch.constants.contains(name)) put(launch.constants.at(name), place, name);
  }
  return constants;
}

}  // namespace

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

Progress WithProgressLines(Progress check, std::string name) {
  using Timer = std::chrono::steady_clock;
  static constexpr auto kBetweenLines = std::chrono::seconds(10);
  return [check = std::move(check), name = std::move(name), last = Timer::now()](
             std::string_view own, double done) mutable {
    check(own, done);
    if (Timer::now() - last < kBetweenLines) return;
    last = Timer::now();
    fmt::print(stderr, "fpemu: simulating {}: {:.0f}%\n", name.empty() ? own : name, 100 * done);
  };
}

Module::Module(std::string ptx)
    : ptx_(std::make_shared<std::string>(std::move(ptx))),
      outline_(std::make_shared<Outline>(*ptx_)) {}

std::vector<std::string> Module::KernelNames() const {
  std::vector<std::string> names;
  names.reserve(outline_->kernels.size());
  for (const auto& [name, kernel] : outline_->kernels) names.push_back(name);
  return names;
}

const std::vector<Variable>& Module::variables() const { return outline_->variables; }

Kernel::Kernel(const Module& module, std::string_view name, int capability, bool fuses) {
  const FloatEnvironment environment;
  Function function = Parse(*module.outline_, name);
  if (function.capability > capability)
    Fail("the PTX is for sm_{}, and does not run on sm_{}", function.capability, capability);
  Lower(function, fuses);
  program_ = std::make_shared<Program>(
      Decode(std::move(function), std::string(name), capability, module.addresses));
}

bool Kernel::uses_tensor_memory() const { return program_->uses_tensor_memory; }

Needs Kernel::needs() const {
  return {program_->parameters,     program_->static_shared_end - kSharedStart,
          program_->local_bytes,    std::min(program_->source.most_threads, kMostThreads),
          program_->source.cluster, program_->source.capability};
}

std::string Kernel::ObjectionTo(const Launch& launch) const {
  constexpr Dim3 kLargestGrid = {INT32_MAX, 65535, 65535};
  const int64_t most_in_cluster = program_->capability >= 90 ? 16 : 1;
  const Needs own = needs();
  const Dim3 cluster = ClusterOf(*program_, launch);
  const auto sides = [](const Dim3& size) { return fmt::format("{}", fmt::join(size, " x ")); };
  const auto fits = [](const Dim3& size, int64_t most) {
    return std::ranges::min(size) >= 1 && std::ranges::max(size) <= most && Volume(size) <= most;
  };
  for (size_t axis = 0; axis < 3; ++axis) {
    if (launch.grid[axis] < 0 || launch.grid[axis] > kLargestGrid[axis])
      return fmt::format("a grid of {} is beyond a card's limits of {}", sides(launch.grid),
                         sides(kLargestGrid));
    if (!fits(cluster, most_in_cluster) || launch.grid[axis] % cluster[axis] != 0)
      return fmt::format("a cluster has 1 to {} blocks and divides the grid, which {} does not",
                         most_in_cluster, sides(cluster));
  }
  if (!fits(launch.block, own.most_threads))
    return fmt::format("a block has 1 to {} threads, not {}", own.most_threads,
                       sides(launch.block));
  const int64_t left = SharedLimit(program_->capability) - own.static_shared_bytes;
  if (launch.shared_bytes < 0 || launch.shared_bytes > left)
    return fmt::format("sm_{} has {} bytes of dynamic shared memory for {}, not {}",
                       program_->capability, left, program_->name, launch.shared_bytes);
  return "";
}

Outcome Kernel::Run(const Launch& launch, const Progress& progress) const {
  if (const std::string objection = ObjectionTo(launch); !objection.empty()) Fail("{}", objection);
  return RunGrid(
      Grid(*program_, launch, ConstantsOf(*program_, launch), ClusterOf(*program_, launch)),
      progress);
}

}  // namespace fpemu::sim
