// Devices by name: "cpu", "cuda", "cuda:1", "vulkan". One that is not there, or whose back end was
// left out of the build, is an error and never a fall-back.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "fpemu/emu/arithmetic.h"
#include "fpemu/emu/engine.h"
#include "fpemu/emu/problem.h"

namespace fpemu {

struct DeviceInfo {
  std::string name;         // as MakeEngine takes it
  std::string description;  // what it is and supports, or why it is not available
  bool available = true;
};

// The CPU and every GPU. A back end with no usable GPU has one entry, which says why.
std::vector<DeviceInfo> ListDevices();

// "cpu", and "cuda" and "vulkan" if this build has them. No driver is asked.
std::vector<std::string> BuiltBackends();

std::unique_ptr<Engine> MakeEngine(std::string_view device);

struct KernelOptions {
  bool portable = false;  // keep to the instructions that every supported GPU has
  bool uniform = false;   // follow one arithmetic whatever the shape, as the groups of a case must
};

// A kernel, and the arithmetic by which an engine reproduces every bit of its output.
struct KernelInfo {
  std::string name;
  Arithmetic arithmetic;
};

struct KernelRun {
  KernelInfo kernel;
  Tensor out;
};

// Runs the device's production kernel for the case. Fails if none suits it.
KernelRun RunKernel(const Case& input, std::string_view device, const KernelOptions& options = {});

// The case with the run's `out`, and with its arithmetic in place of any that the case declared.
Case WithRun(Case input, const KernelRun& run);
// Likewise with the `0.out`, `1.out`, ... of a grouped case.
Case WithOutputs(Case input, const Arithmetic& arithmetic, const TensorMap& outputs);

}  // namespace fpemu
