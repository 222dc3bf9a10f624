#include "backend.h"

#include "engine/engine.h"
#include "fpemu/emu/mma.h"
#include "fpemu/formats/error.h"
#include "kernels/schedule.h"
#include "selftest/selftest.h"

namespace fpemu {
namespace cuda {
namespace {

std::vector<DeviceInfo> List() {
  std::vector<DeviceInfo> devices;
  for (int index = 0, count = DeviceCount(); index < count; ++index) {
    const Card card = CardAt(index);
    const std::string_view kernels =
        card.capability == 90 ? "runs kernels on wgmma and mma.sync"
        : card.capability >= 80 && UnitOf(card.capability, Opcode::kMmaSync) != nullptr
            ? "runs kernels on mma.sync"
            : "has no kernels";
    devices.push_back({index == 0 ? "cuda" : fmt::format("cuda:{}", index),
                       fmt::format("{}: emulates every arithmetic, {}", NameOf(card), kernels)});
  }
  return devices;
}

KernelRun Run(const Case& input, int index, const KernelOptions& options) {
  UseDevice(index);
  const auto [problem, a_recipe] = ResolveForKernel(input);
  OperandsOf(problem, a_recipe);  // refuses before anything is copied
  const Problem on_device = Upload(problem);
  const auto out = Allocate(problem.outputs() * CodeBits(problem.out_format) / 8);
  return {LaunchKernel(on_device, out.get(), nullptr, options, a_recipe),
          Download(problem, out.get(), nullptr)};
}

}  // namespace
}  // namespace cuda

const Backend* CudaBackend() {
  static constexpr Backend kBackend = {cuda::List, cuda::MakeCudaEngine, cuda::Run,
                                       cuda::RunSelfTest};
  return &kBackend;
}

}  // namespace fpemu
