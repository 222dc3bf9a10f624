// Device memory that CUDA and Vulkan both see. Only in a build with FPEMU_HAS_CUDA and
// FPEMU_HAS_VULKAN. Every failure is an Error, and no object may be used by two threads at once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "fpemu/gpu/cuda.h"

// What the handles of vulkan.h point to.
struct VkBuffer_T;
struct VkDevice_T;
struct VkInstance_T;
struct VkPhysicalDevice_T;
struct VkQueue_T;

namespace fpemu {

namespace vulkan {
class Context;
}

enum class GpuApi : uint8_t { kCuda, kVulkan };

struct VulkanHandles {
  VkInstance_T* instance = nullptr;
  VkPhysicalDevice_T* physical_device = nullptr;
  VkDevice_T* device = nullptr;
  VkQueue_T* queue = nullptr;
  uint32_t queue_family = 0;
};

struct PairOptions {
  // The numbers in "cuda:1" and "vulkan:1". One that is left out is the device with the other's
  // UUID, or else the first.
  std::optional<int> cuda;
  std::optional<int> vulkan;
  bool through_host = false;  // copy even where sharing would work
};

// A CUDA device, which becomes the thread's current one, and a Vulkan device.
class DevicePair {
 public:
  explicit DevicePair(const PairOptions& options = {});
  ~DevicePair();

  // Why their buffers are copied through the host; empty if they are shared.
  const std::string& copy_reason() const { return copy_reason_; }
  // For Vulkan work of the caller's, which must go to this queue.
  VulkanHandles vulkan() const;
  // For fpemu's own.
  vulkan::Context& context() const { return *context_; }

 private:
  std::unique_ptr<vulkan::Context> context_;
  std::string copy_reason_;
};

// One API at a time may use it, CUDA at first. It must not outlive its devices or its stream.
class SharedBuffer {
 public:
  SharedBuffer(DevicePair& devices, int64_t bytes, cuda::Stream stream = nullptr);
  ~SharedBuffer();

  void* cuda_pointer() const;
  VkBuffer_T* vulkan_buffer() const;
  uint64_t vulkan_address() const;
  GpuApi owner() const;

  // Work that `api` is given from now on, in the stream or the queue, runs after the work that the
  // other has been given so far, and sees what that wrote.
  void HandTo(GpuApi api);

  // Through the owner, after its work so far, for which they wait.
  void Write(int64_t offset, std::span<const std::byte> bytes);
  void Read(int64_t offset, std::span<std::byte> bytes);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace fpemu
