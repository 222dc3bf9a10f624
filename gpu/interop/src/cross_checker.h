#pragma once

#include <vector>

#include "../../vulkan/src/engine.h"
#include "fpemu/gpu/cross_check.h"
#include "fpemu/gpu/interop.h"

namespace fpemu {

// A case in one shared buffer: its output first, then its inputs.
class CrossChecker {
 public:
  // The kernel runs in `api`.
  CrossChecker(DevicePair& devices, const Case& input, GpuApi api);

  void RunKernel(const KernelOptions& options = {});
  // In the other API.
  CrossCheck Check();
  Tensor Output();

  SharedBuffer& buffer() { return *buffer_; }
  // With offsets into the buffer in place of its tensors' addresses.
  const Problem& problem() const { return problem_; }

 private:
  uint64_t AddressIn(GpuApi api) const;
  // `problem` as that API sees it.
  Problem Located(Problem problem, GpuApi api) const;
  int64_t out_bytes() const;
  // Both also read the expected code of the first output that differs.
  vulkan::Differences CompareInCuda(uint32_t& expected);
  vulkan::Differences CompareInVulkan(uint32_t& expected);

  DevicePair& devices_;
  GpuApi api_;
  std::optional<SharedBuffer> buffer_;
  std::unique_ptr<vulkan::Buffer> emulated_;
  vulkan::Arena arena_;
  Problem problem_;
  // For the kernel, in which an a_recipe has yet to be applied.
  vulkan::Kernel kernel_;
};

}  // namespace fpemu
