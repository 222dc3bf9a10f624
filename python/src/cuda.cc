// The production kernels, and work on tensors that lie on a GPU.
#include <sys/mman.h>

#include <new>

#include "binding.h"
#include "fpemu/emu/groups.h"
#include "fpemu/emu/host_steps.h"
#include "fpemu/formats/error.h"
#include "fpemu/gpu/device.h"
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
    return run.out;
  });
  return ran;
}

#ifdef FPEMU_HAS_CUDA

struct NeedsHost {};

// Working out a case may read or convert its tensors, which on the host is not possible for device
// memory. So it is done on stand-ins, which are untouched pages of zeros. A matrix that still lies
// in a stand-in afterwards was not converted, and can be pointed at the real tensor.
class StandIns {
 public:
  explicit StandIns(const TensorMap& real) : real_(real), tensors_(real) {
    for (const auto& [name, tensor] : real) bytes_ += Reach(tensor);
    memory_ = mmap(nullptr, bytes_, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory_ == MAP_FAILED) throw std::bad_alloc();
    const auto* next = static_cast<const uint8_t*>(memory_);
    for (auto& [name, tensor] : tensors_) tensor.data = std::exchange(next, next + Reach(tensor));
  }
  StandIns(const StandIns&) = delete;
  StandIns& operator=(const StandIns&) = delete;
  ~StandIns() { munmap(memory_, bytes_); }

  const TensorMap& tensors() const { return tensors_; }

  Problem OnDevice(Problem problem) const {
    const auto move_optional = [&](std::optional<Matrix>& matrix) {
      if (matrix) Move(*matrix);
    };
    const auto move_operand = [&](Operand& operand) {
      Move(operand.codes);
      if (operand.format.scaled()) Move(operand.scales);
    };
    move_operand(problem.a);
    for (Branch& branch : problem.branches) {
      move_operand(branch.b);
      move_optional(branch.alpha);
    }
    for (auto* matrix : {&problem.acc, &problem.alpha, &problem.bias}) move_optional(*matrix);
    problem.out.reset();
    return problem;
  }

 private:
  // In bytes, rounded up to keep the next one aligned.
  static int64_t Reach(const Tensor& tensor) {
    int64_t last = 0;
    for (int i = 0; i < tensor.rank(); ++i)
      last += std::max<int64_t>(tensor.shape[i] - 1, 0) * tensor.strides[i];
    return (last * tensor.item_bytes() / 256 + 1) * 256;
  }

  void Move(Matrix& matrix) const {
    for (const auto& [name, stand_in] : tensors_) {
      const uintptr_t offset = reinterpret_cast<uintptr_t>(matrix.tensor.data) -
                               reinterpret_cast<uintptr_t>(stand_in.data);
      if (offset >= static_cast<uintptr_t>(Reach(stand_in))) continue;
      matrix.tensor.data = real_.at(name).data + offset;
      return;
    }
    throw NeedsHost();
  }

  const TensorMap& real_;
  TensorMap tensors_;
  int64_t bytes_ = 1;
  void* memory_ = nullptr;
};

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
  const StandIns stand_ins(tensors);
  Ran ran;
  const auto launch = [&](const Case& input) {
    if (!production && (input.settings.Has("a_recipe") || HasHostSteps(ArithmeticOf(input))))
      throw NeedsHost();
    const auto [resolved, recipe] = cuda::ResolveForKernel(input);
    const Problem problem = stand_ins.OnDevice(resolved);
    const DType dtype = DTypeOf(problem.out_format);
    auto* out = reinterpret_cast<uint8_t*>(AllocateInPython(allocate, dtype, problem.out_shape));
    if (production) {
      Note(ran.second, cuda::LaunchKernel(problem, out, stream, {}, recipe));
    } else {
      cuda::LaunchEmulation(problem, ArithmeticOf(input), out, stream);
    }
    return Tensor{dtype, problem.out_shape, RowMajorStrides(problem.out_shape), out};
  };
  // NOLINTEND(performance-no-int-to-ptr)
  try {
    ran.first = ComputeOutputs(CaseFrom(stand_ins.tensors(), settings), launch);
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
