// What a GPU API offers to device.cc, which holds the table of them.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "fpemu/gpu/device.h"
#include "fpemu/gpu/selftest.h"

namespace fpemu {

// `index` is the number in "cuda:1". Each function fails with the reason if the device is missing.
struct Backend {
  std::vector<DeviceInfo> (*list)();
  std::unique_ptr<Engine> (*make_engine)(int index);
  KernelRun (*run_kernel)(const Case& input, int index, const KernelOptions& options);
  // Null where the API cannot reach the matrix instructions.
  SelfTestReport (*self_test)(int index, const SelfTestOptions& options,
                              const Progress& progress) = nullptr;
};

// Null where the build left it out.
const Backend* CudaBackend();
const Backend* VulkanBackend();

struct NamedDevice {
  std::string_view api;  // "cpu", "cuda", ...
  int index = 0;
  const Backend* backend = nullptr;  // null for the CPU
};

// Fails on an unknown name, and on a back end that was not built.
NamedDevice ParseDevice(std::string_view device);

}  // namespace fpemu
