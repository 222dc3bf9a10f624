// The engine and the production kernels, which are the engine under an arithmetic that has a fast
// shader.
#pragma once

#include <memory>
#include <string>

#include "fpemu/gpu/device.h"
#include "job.h"

namespace fpemu::vulkan {

class VulkanEngine : public Engine {
 public:
  explicit VulkanEngine(int index, ContextOptions options = {})
      : context_(index, std::move(options)) {}

  std::string device() const override { return "vulkan"; }
  void Run(const Problem& problem, const Arithmetic& arithmetic, const Window& window,
           std::span<uint32_t> codes) override;
  KernelRun RunKernel(const Case& input);

  Context& context() { return context_; }
  // How many pieces so far had outputs that a fast shader left to the general ones.
  int64_t repairs() const { return repairs_; }

 private:
  // Computes a window of a task on the host, a piece at a time. `store` gets the codes, as items
  // of `dtype`, for part of a row at a time.
  void Compute(const Task& task, const Window& window, DType dtype,
               const std::function<void(const Position& at, std::span<const uint8_t> line)>& store);

  Context context_;
  Arena arena_{context_};
  int64_t repairs_ = 0;
};

struct Kernel {
  std::string name;
  Task task;
};

// Fails if no production kernel suits the case.
Kernel KernelFor(const Case& input);

// Computes a task whose problem is on the device, and waits. `out` is the address of its output.
void RunOnDevice(Arena& arena, const Task& task, uint64_t out);

struct Differences {
  int64_t count = 0;
  int64_t first = 0;  // the lowest index of one
};

// Compares two arrays on the device, with items of 2 or 4 bytes.
Differences Compare(Arena& arena, uint64_t found, uint64_t expected, int64_t items, int item_bytes);

}  // namespace fpemu::vulkan
