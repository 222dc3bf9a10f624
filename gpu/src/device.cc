#include "fpemu/gpu/device.h"

#include "backend.h"
#include "fpemu/emu/groups.h"
#include "fpemu/emu/host_steps.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/names.h"
#include "fpemu/formats/numbers.h"
#include "fpemu/formats/parallel.h"

namespace fpemu {

#ifndef FPEMU_HAS_CUDA
const Backend* CudaBackend() { return nullptr; }
#endif
#ifndef FPEMU_HAS_VULKAN
const Backend* VulkanBackend() { return nullptr; }
#endif

namespace {

struct Api {
  std::string_view name;
  const Backend* (*backend)() = nullptr;
  std::string_view how_to_build;
};

constexpr Api kApis[] = {
    {"cpu"},
    {"cuda", CudaBackend, "install the CUDA toolkit and build with -DFPEMU_CUDA=ON"},
    {"vulkan", VulkanBackend, "install libvulkan-dev and glslc, and build with -DFPEMU_VULKAN=ON"},
};

const Backend& BackendOf(const Api& api) {
  const Backend* backend = api.backend();
  if (backend == nullptr) Fail("this fpemu was built without {}: {}", api.name, api.how_to_build);
  return *backend;
}

}  // namespace

NamedDevice ParseDevice(std::string_view device) {
  const std::string text = CanonicalName(device);
  const size_t colon = text.find(':');
  const Api& api = FindByName(kApis, "device", text.substr(0, colon));
  const int index =
      colon == std::string::npos ? 0 : ParseNumber<int>(text.substr(colon + 1)).value_or(-1);
  if (index < 0 || (index > 0 && !api.backend))
    Fail("there is no device \"{}\". `fpemu list devices` shows their names.", device);
  return {api.name, index, api.backend ? &BackendOf(api) : nullptr};
}

std::vector<DeviceInfo> ListDevices() {
  std::vector<DeviceInfo> devices = {
      {"cpu", fmt::format("{} threads: emulates every arithmetic", ThreadCount())}};
  for (const Api& api : kApis) {
    if (!api.backend) continue;
    try {
      for (DeviceInfo& device : BackendOf(api).list()) devices.push_back(std::move(device));
    } catch (const Error& error) {
      devices.push_back({std::string(api.name), error.what(), false});
    }
  }
  return devices;
}

std::vector<std::string> BuiltBackends() {
  std::vector<std::string> names;
  for (const Api& api : kApis) {
    if (!api.backend || api.backend() != nullptr) names.emplace_back(api.name);
  }
  return names;
}

std::unique_ptr<Engine> MakeEngine(std::string_view device) {
  const NamedDevice named = ParseDevice(device);
  return named.backend ? WithHostSteps(named.backend->make_engine(named.index)) : MakeCpuEngine();
}

KernelRun RunKernel(const Case& input, std::string_view device, const KernelOptions& options) {
  const NamedDevice named = ParseDevice(device);
  if (!named.backend) {
    Fail("production kernels run on a GPU. For an output from the CPU, use `fpemu emulate`.");
  }
  return named.backend->run_kernel(input, named.index, options);
}

SelfTestReport SelfTest(std::string_view device, const SelfTestOptions& options,
                        const Progress& progress) {
  const NamedDevice named = ParseDevice(device);
  if (!named.backend || !named.backend->self_test) {
    Fail("the self-test runs NVIDIA's matrix instructions, which {} cannot: use {}", named.api,
         advice::Option("device", "cuda"));
  }
  if (options.outputs < 1) Fail("the self-test needs at least one output, not {}", options.outputs);
  return named.backend->self_test(named.index, options, progress);
}

Case WithRun(Case input, const KernelRun& run) {
  return WithOutputs(std::move(input), run.kernel.arithmetic, {{"out", run.out}});
}

Case WithOutputs(Case input, const Arithmetic& arithmetic, const TensorMap& outputs) {
  input.settings = input.settings.WithoutArithmetic().Update(SettingsOf(arithmetic));
  std::erase_if(input.tensors, [](const auto& entry) {
    const std::optional<GroupedName> name = ParseGroupedName(entry.first);
    return name && name->role == "out";
  });
  for (const auto& [name, out] : outputs) input.tensors[name] = out;
  return input;
}

}  // namespace fpemu
