// One Vulkan device with one queue. This header keeps the Vulkan headers out of everything else.
// Every failure is an Error.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fpemu/gpu/interop.h"
#include "shaders.h"

namespace fpemu::vulkan {

using Uuid = std::array<uint8_t, 16>;

struct Adapter {
  std::string name;     // with its kind and driver
  std::string lacking;  // what the shaders need and it does not have; empty if it is usable
  Uuid uuid = {};
  bool exports = false;            // memory and timeline semaphores, as file descriptors
  bool rounds_to_nearest = false;  // guarantees it for f32 if a shader asks
};

// Discrete GPUs first, processors last. Fails, with what is missing, if there is no adapter.
std::vector<Adapter> Adapters();

// Problems are cut into pieces that stay within these limits.
struct Limits {
  int64_t buffer_bytes = 1000 << 20;  // every device allows 1 GiB
  int64_t groups = 65535;             // along each axis of a dispatch; no device allows fewer
  // The most Dispatch::work in one submission, so that it ends long before a GPU watchdog fires.
  int64_t work = int64_t{1} << 35;

  int64_t linear_items() const { return groups * kLinearGroup; }
};

struct ContextOptions {
  Limits limits;  // the device's own may be lower
  // If set, the validation layer runs and reports here.
  std::function<void(std::string_view message)> on_validation;
};

// Device memory. It must not outlive its context, nor end before the work that uses it.
struct Buffer {
  virtual ~Buffer() = default;

  void* handle = nullptr;  // VkBuffer
  uint64_t address = 0;
  int64_t bytes = 0;
  int64_t allocated_bytes = 0;
};

// A timeline semaphore that can be exported. It starts at 0.
struct Semaphore {
  virtual ~Semaphore() = default;

  void* handle = nullptr;  // VkSemaphore
};

// Commands take effect one after the other, in the order of the calls.
class Context {
 public:
  // `index` counts as Adapters() does.
  explicit Context(int index, ContextOptions options = {});
  ~Context();

  const Adapter& adapter() const;
  const Limits& limits() const;
  VulkanHandles handles() const;

  std::unique_ptr<Buffer> Allocate(int64_t bytes, bool exportable = false);
  void Write(const Buffer& to, int64_t offset, std::span<const std::byte> bytes);
  void Record(const Dispatch& dispatch);
  // These two wait for all commands so far.
  void Read(const Buffer& from, int64_t offset, std::span<std::byte> bytes);
  void Finish();
  // After a failure: drops the commands that are not submitted, and waits for the others.
  void Abandon() noexcept;

  // The rest needs adapter().exports. The caller owns each descriptor.
  std::unique_ptr<Semaphore> MakeSemaphore();
  int Export(const Buffer& buffer);
  int Export(const Semaphore& semaphore);
  // Later commands wait until the semaphore reaches `value`, and see what the other API wrote.
  void Acquire(const Buffer& buffer, const Semaphore& semaphore, uint64_t value);
  // Sets the semaphore to `value` once the commands so far are done. Does not wait for that.
  void Release(const Buffer& buffer, const Semaphore& semaphore, uint64_t value);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace fpemu::vulkan
