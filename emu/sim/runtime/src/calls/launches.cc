// The forms of a launch, and what a program may ask or say about a kernel.
#include <array>
#include <cstring>

#include "calls.h"
#include "fpemu/formats/error.h"
#include "launch.h"

namespace fpemu::stand_in {
namespace {

// The structs here have the layouts of CUDA's.
struct Sides {
  unsigned x, y, z;

  sim::Dim3 Wide() const { return {x, y, z}; }
};

struct LaunchAttribute {
  int id;
  alignas(8) std::array<unsigned, 16> value;
};

// cudaLaunchConfig_t has a size_t for `SharedBytes`, and CUlaunchConfig an unsigned.
template <typename SharedBytes>
struct Configuration {
  Sides grid;
  Sides block;
  SharedBytes shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;

  // The other attributes tune speed, or allow what running in order has no use for.
  Request ToRequest() const {
    constexpr int kCooperative = 2;
    constexpr int kClusterSides = 4;
    Request request = {{.grid = grid.Wide(),
                        .block = block.Wide(),
                        .shared_bytes = static_cast<int64_t>(shared_bytes)}};
    for (const auto& [id, value] : std::span(attributes, attribute_count)) {
      if (id == kCooperative) request.is_cooperative = value[0] != 0;
      if (id == kClusterSides && value[0] != 0)
        request.launch.cluster = {value[0], value[1], value[2]};
    }
    return request;
  }
};

// <<<...>>> pushes its configuration, then evaluates the arguments, which may launch too.
std::vector<Configuration<size_t>>& PushedConfigurations() {
  thread_local std::vector<Configuration<size_t>> pushed;
  return pushed;
}

void PushConfiguration(Sides grid, Sides block, size_t shared_bytes, void* stream) {
  PushedConfigurations().push_back({grid, block, shared_bytes, stream});
}

void PopConfiguration(Sides* grid, Sides* block, size_t* shared_bytes, void** stream) {
  if (PushedConfigurations().empty()) Reject(kInvalidValue, "the launch has none");
  const Configuration<size_t> own = PushedConfigurations().back();
  PushedConfigurations().pop_back();
  std::tie(*grid, *block, *shared_bytes, *stream) =
      std::tie(own.grid, own.block, own.shared_bytes, own.stream);
}

template <bool IsCooperative>
void LaunchKernel(const void* handle, Sides grid, Sides block, void** arguments,
                  size_t shared_bytes) {
  Start(FunctionOf(handle),
        {Configuration<size_t>{grid, block, shared_bytes}.ToRequest().launch, IsCooperative},
        arguments);
}

void LaunchConfigured(const Configuration<size_t>* configuration, const void* handle,
                      void** arguments) {
  Start(FunctionOf(handle), configuration->ToRequest(), arguments);
}

// The driver also takes all arguments in one buffer. `extra` then has keys, each before its value.
void LaunchConfiguredByDriver(const Configuration<unsigned>* configuration, const void* handle,
                              void** arguments, char* const* extra) {
  constexpr uintptr_t kBufferKey = 1;
  Function& function = FunctionOf(handle);
  std::vector<void*> in_buffer;
  for (; arguments == nullptr && extra != nullptr && extra[0] != nullptr; extra += 2) {
    if (reinterpret_cast<uintptr_t>(extra[0]) != kBufferKey) continue;
    for (const sim::Parameter& own : function.kernel().needs().parameters)
      in_buffer.push_back(extra[1] + own.offset);
  }
  Start(function, configuration->ToRequest(), in_buffer.empty() ? arguments : in_buffer.data());
}

template <bool IsCooperative>
void LaunchByDriver(const void* handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                    unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                    void* stream, void** arguments, char* const* extra) {
  const LaunchAttribute cooperative = {2, {IsCooperative}};
  const Configuration<unsigned> configuration = {
      {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream, &cooperative, 1};
  LaunchConfiguredByDriver(&configuration, handle, arguments, IsCooperative ? nullptr : extra);
}

// Numbered as CUfunction_attribute, whose last ones cudaFuncAttribute shares.
enum Attribute : int {
  kMostDynamicShared = 8,
  kCarveout = 9,
  kAllowsLargeClusters = 14,
  kSchedulingPolicy = 15,
  kAttributes
};

std::array<int64_t, kAttributes> AttributesOf(const void* handle) {
  constexpr int64_t kNominalRegisters = 32;
  Function& function = FunctionOf(handle);
  const sim::Needs needs = function.kernel().needs();
  return {needs.most_threads,
          needs.static_shared_bytes,
          0,
          needs.local_bytes,
          kNominalRegisters,
          needs.capability,
          TheCard().capability,
          0,
          MostDynamicShared(function),
          -1,
          needs.cluster[0] != 0,
          needs.cluster[0],
          needs.cluster[1],
          needs.cluster[2],
          function.allows_large_clusters,
          0};
}

void GetFunctionAttribute(int* value, int attribute, const void* handle) {
  if (attribute < 0 || attribute >= kAttributes)
    Fail("a kernel's attribute {} is not covered", attribute);
  *value = static_cast<int>(AttributesOf(handle)[attribute]);
}

// The start of cudaFuncAttributes.
struct FunctionAttributes {
  std::array<int64_t, 3> bytes;  // shared, constant and local
  std::array<int, 13> others;
};

void GetFunctionAttributes(FunctionAttributes* result, const void* handle) {
  constexpr int kOthers[] = {0, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 15, 14};
  const std::array<int64_t, kAttributes> all = AttributesOf(handle);
  result->bytes = {all[1], all[2], all[3]};
  for (size_t i = 0; i < std::size(kOthers); ++i)
    result->others[i] = static_cast<int>(all[kOthers[i]]);
}

void SetAttribute(const void* handle, int attribute, int value) {
  Function& function = FunctionOf(handle);
  if (attribute == kMostDynamicShared) {
    const int64_t left = TheCard().shared_limit - function.kernel().needs().static_shared_bytes;
    if (value < 0 || value > left)
      Reject(kInvalidValue, "sm_{} has {} bytes of dynamic shared memory for {}, not {}",
             TheCard().capability, left, function.ShortName(), value);
    function.most_dynamic_shared = value;
  } else if (attribute == kAllowsLargeClusters) {
    function.allows_large_clusters = value != 0;
  } else if (attribute != kCarveout && attribute != kSchedulingPolicy) {
    Fail("setting a kernel's attribute {} is not covered", attribute);
  }
}

void SetKernelAttribute(int attribute, int value, const void* handle) {
  SetAttribute(handle, attribute, value);
}

void GetParameterInfo(const void* handle, size_t index, int64_t* offset, int64_t* size) {
  const std::vector<sim::Parameter> all = FunctionOf(handle).kernel().needs().parameters;
  if (index >= all.size()) Reject(kInvalidValue, "the kernel has {} parameters", all.size());
  *offset = all[index].offset;
  if (size != nullptr) *size = all[index].size;
}

void GetActiveBlocks(int* count, const void* handle, int threads, int64_t shared_bytes) {
  *count = static_cast<int>(BlocksOfMultiprocessor(FunctionOf(handle), threads, shared_bytes));
}

template <typename SharedBytes>
void GetActiveClusters(int* count, const void* handle,
                       const Configuration<SharedBytes>* configuration) {
  Function& function = FunctionOf(handle);
  const sim::Launch launch = configuration->ToRequest().launch;
  const int64_t blocks =
      TheCard().multiprocessors *
      BlocksOfMultiprocessor(function, sim::Volume(launch.block), launch.shared_bytes);
  *count = static_cast<int>(blocks / std::max({sim::Volume(function.kernel().needs().cluster),
                                               sim::Volume(launch.cluster), int64_t{1}}));
}

void GetLargestCluster(int* size, const void* handle) {
  *size = FunctionOf(handle).allows_large_clusters ? 16 : 8;
}

}  // namespace

std::vector<Row> LaunchRows() {
  return {Covers<PushConfiguration>("__cudaPushCallConfiguration"),
          Covers<PopConfiguration>("__cudaPopCallConfiguration"),
          Covers<LaunchKernel<false>>("cudaLaunchKernel __cudaLaunchKernel"),
          Covers<LaunchKernel<true>>("cudaLaunchCooperativeKernel"),
          Covers<LaunchConfigured>("cudaLaunchKernelExC"),
          Covers<LaunchByDriver<false>>("cuLaunchKernel"),
          Covers<LaunchByDriver<true>>("cuLaunchCooperativeKernel"),
          Covers<LaunchConfiguredByDriver>("cuLaunchKernelEx"),
          Covers<GetFunctionAttribute>("cuFuncGetAttribute cuKernelGetAttribute"),
          Covers<GetFunctionAttributes>("cudaFuncGetAttributes"),
          Covers<SetAttribute>(
              "cudaFuncSetAttribute cuFuncSetAttribute cudaKernelSetAttributeForDevice"),
          Covers<SetKernelAttribute>("cuKernelSetAttribute"),
          Covers<GetParameterInfo>("cudaFuncGetParamInfo cuFuncGetParamInfo cuKernelGetParamInfo"),
          Covers<GetActiveBlocks>("cudaOccupancyMaxActiveBlocksPerMultiprocessor "
                                  "cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags "
                                  "cuOccupancyMaxActiveBlocksPerMultiprocessor "
                                  "cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags"),
          Covers<GetActiveClusters<size_t>>("cudaOccupancyMaxActiveClusters"),
          Covers<GetActiveClusters<unsigned>>("cuOccupancyMaxActiveClusters"),
          Covers<GetLargestCluster>(
              "cudaOccupancyMaxPotentialClusterSize cuOccupancyMaxPotentialClusterSize"),
          Covers<Succeed>("cudaFuncSetCacheConfig cuFuncSetCacheConfig cuKernelSetCacheConfig")};
}

}  // namespace fpemu::stand_in
