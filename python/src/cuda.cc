// The production kernels, and work on tensors that lie on a GPU.
#include "binding.h"
#include "fpemu/emu/groups.h"
#include "fpemu/formats/error.h"
#include "fpemu/gpu/device.h"
#include "fpemu/ops/operation.h"
#ifdef FPEMU_HAS_CUDA
#include "fpemu/gpu/cuda.h"
#endif

namespace fpemu::python {
namespace {

// The outputs, and for each product that has rows its kernel's name and arithmetic.
using Kernels = std::vector<std::pair<std::string, Metadata>>;
using Ran = std::pair<TensorMap, Kernels>;

void Note(Kernels& kernels, const KernelInfo& kernel) {
  kernels.emplace_back(kernel.name, SettingsOf(kernel.arithmetic).values());
}

Ran RunFromHost(const TensorMap& tensors, const Metadata& settings, const std::string& device) {
  Ran ran;
  ran.first = ComputeOutputs(CaseFrom(tensors, settings), [&](const Case& input) {
    const KernelRun run = RunKernel(input, device);
    Note(ran.second, run.kernel);
    return TensorMap{{"out", run.out}};
  });
  return ran;
}

#ifdef FPEMU_HAS_CUDA

uintptr_t AllocateInPython(nb::handle allocate, DType dtype, const Shape& shape) {
  const InPython python;
  return nb::cast<uintptr_t>(python.Call(allocate, nb::make_tuple(Info(dtype).name, shape)));
}

// None if the tensors first need work that only the host can do.
std::optional<Ran> Launch(const TensorMap& tensors, const Metadata& settings, bool production,
                          int index, uintptr_t stream_address, const nb::callable& allocate) {
  // NOLINTBEGIN(performance-no-int-to-ptr): PyTorch gives addresses as numbers
  auto* const stream = reinterpret_cast<cuda::Stream>(stream_address);
  cuda::UseDevice(index);
  Ran ran;
  const auto launch = [&](const Case& input) -> TensorMap {
    if (!production && (!ops::IsPlainProduct(input) || input.settings.Has(key::kARecipe) ||
                        !cuda::CanLaunchEmulation(Resolve(input), ArithmeticOf(input)))) {
      throw NeedsHost();
    }
    auto [problem, recipe] = cuda::ResolveForKernel(input);
    problem.out.reset();  // a given `out` only says the dtype
    const DType dtype = DTypeOf(problem.out_format);
    auto* out = reinterpret_cast<uint8_t*>(AllocateInPython(allocate, dtype, problem.out_shape));
    if (production) {
      Note(ran.second, cuda::LaunchKernel(problem, out, stream, {}, recipe));
    } else {
      cuda::LaunchEmulation(problem, ArithmeticOf(input), out, stream);
    }
    return {{"out", {dtype, problem.out_shape, RowMajorStrides(problem.out_shape), out}}};
  };
  // NOLINTEND(performance-no-int-to-ptr)
  try {
    ran.first = ComputeOutputs(CaseFrom(tensors, settings), launch);
  } catch (const NeedsHost&) {
    return std::nullopt;
  }
  return ran;
}

#else

std::optional<Ran> Launch(const TensorMap& /*tensors*/, const Metadata& /*settings*/,
                          bool /*production*/, int /*index*/, uintptr_t /*stream*/,
                          const nb::callable& /*allocate*/) {
  MakeEngine("cuda");  // says how to build with it
  return std::nullopt;
}

#endif

}  // namespace

void BindCuda(nb::module_& module) {
  module.def("run", RunFromHost, Work());
  module.def("launch", Launch, Work());
}

}  // namespace fpemu::python
