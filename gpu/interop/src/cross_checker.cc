#include "cross_checker.h"

#include <algorithm>
#include <bit>

#include "../../cuda/src/runtime.h"
#include "compare.h"

namespace fpemu {
namespace {

constexpr int64_t kAlignment = 256;

int64_t Aligned(int64_t bytes) { return CeilDiv(bytes, kAlignment) * kAlignment; }

vulkan::Kernel KernelIn(GpuApi api, const Case& input) {
  if (api == GpuApi::kVulkan) return vulkan::KernelFor(input);
  const cuda::KernelProblem source = cuda::ResolveForKernel(input);
  return {"", {source.problem, {}, source.a_recipe}};  // the launch says the rest
}

// The output's tensor is row-major in some order of the three indices.
Position PositionOf(const Problem& problem, int64_t item) {
  const Placement& placement = problem.out_placement;
  return {item / placement.batch_stride % problem.batch,
          item / placement.row.modes[0].stride % problem.m,
          item / placement.column.modes[0].stride % problem.n};
}

std::span<std::byte> CodeBytes(uint32_t& code, int item_bytes) {
  return std::as_writable_bytes(std::span(&code, 1)).first(item_bytes);
}

}  // namespace

CrossChecker::CrossChecker(DevicePair& devices, const Case& input, GpuApi api)
    : devices_(devices), api_(api), arena_(devices.context()), kernel_(KernelIn(api, input)) {
  // With a recipe the checker takes A as the host quantizes it, so the kernel's quantizer is
  // checked too.
  problem_ = Resolve(input);
  struct Part {
    Tensor owner;
    Range bytes;
    int64_t offset;
  };
  std::vector<Part> parts;
  int64_t size = Aligned(out_bytes());
  const auto place = [&](Matrix& matrix, const Window& box) {
    const Range bytes = vulkan::BytesOf(matrix, box);
    parts.push_back({matrix.tensor, bytes, size});
    matrix = vulkan::MatrixAt(size - bytes.first, matrix.tensor.dtype, matrix.placement);
    size += Aligned(bytes.count);
  };
  const Window all = WholeOutput(problem_);
  vulkan::ForEachInput(problem_, all, place);
  Operand unquantized = kernel_.task.problem.a;
  kernel_.task.problem = problem_;
  if (kernel_.task.a_recipe != nullptr) {
    place(unquantized.codes, {all.batches, all.rows, {0, problem_.k}});
    kernel_.task.problem.a = unquantized;
  }

  buffer_.emplace(devices, size);
  // A NaN that nothing writes, so that an output which the kernel skips cannot pass.
  cuda::Check(cudaMemsetAsync(buffer_->cuda_pointer(), 0xFF, out_bytes()), "clearing the output");
  for (const auto& [tensor, bytes, offset] : parts) {
    buffer_->Write(offset, std::as_bytes(std::span(tensor.data + bytes.first, bytes.count)));
  }
}

void CrossChecker::RunKernel(const KernelOptions& options) {
  buffer_->HandTo(api_);
  vulkan::Task task = kernel_.task;
  task.problem = Located(task.problem, api_);
  if (api_ == GpuApi::kVulkan) return vulkan::RunOnDevice(arena_, task, AddressIn(api_));
  const KernelInfo info =
      cuda::LaunchKernel(task.problem, buffer_->cuda_pointer(), nullptr, options, task.a_recipe);
  kernel_.name = info.name;
  kernel_.task.arithmetic = info.arithmetic;
}

CrossCheck CrossChecker::Check() {
  buffer_->HandTo(api_ == GpuApi::kCuda ? GpuApi::kVulkan : GpuApi::kCuda);
  Mismatch first;
  const vulkan::Differences differences =
      api_ == GpuApi::kCuda ? CompareInVulkan(first.expected) : CompareInCuda(first.expected);
  CrossCheck result = {{kernel_.name, kernel_.task.arithmetic},
                       problem_.outputs(),
                       differences.count,
                       std::nullopt,
                       devices_.copy_reason()};
  if (differences.count == 0) return result;
  const int bytes = CodeBits(problem_.out_format) / 8;
  buffer_->Read(differences.first * bytes, CodeBytes(first.found, bytes));
  first.at = PositionOf(problem_, differences.first);
  result.first = first;
  return result;
}

Tensor CrossChecker::Output() {
  const NewTensor out(DTypeOf(problem_.out_format), problem_.out_shape);
  buffer_->Read(0, std::as_writable_bytes(std::span(out.data, out_bytes())));
  return out.tensor;
}

uint64_t CrossChecker::AddressIn(GpuApi api) const {
  return api == GpuApi::kCuda ? std::bit_cast<uint64_t>(buffer_->cuda_pointer())
                              : buffer_->vulkan_address();
}

Problem CrossChecker::Located(Problem problem, GpuApi api) const {
  vulkan::ForEachInput(problem, WholeOutput(problem), [&](Matrix& matrix, const Window& /*box*/) {
    matrix = vulkan::MatrixAt(AddressIn(api) + vulkan::AddressOf(matrix), matrix.tensor.dtype,
                              matrix.placement);
  });
  return problem;
}

int64_t CrossChecker::out_bytes() const {
  return problem_.outputs() * CodeBits(problem_.out_format) / 8;
}

vulkan::Differences CrossChecker::CompareInCuda(uint32_t& expected) {
  const char* doing = "comparing outputs";
  const int bytes = CodeBits(problem_.out_format) / 8;
  cuda::Scratch scratch(nullptr);
  auto* emulated = scratch.Take<uint8_t>(out_bytes());
  cuda::LaunchEmulation(Located(problem_, GpuApi::kCuda), kernel_.task.arithmetic, emulated,
                        nullptr);
  uint64_t summary[2] = {0, UINT64_MAX};
  auto* on_device = scratch.Take<uint64_t>(2);
  cuda::Check(cudaMemcpy(on_device, summary, sizeof summary, cudaMemcpyHostToDevice), doing);
  cuda::Check(cuda::LaunchCompare(buffer_->cuda_pointer(), emulated, problem_.outputs(), bytes,
                                  on_device, nullptr),
              doing);
  cuda::Check(cudaMemcpy(summary, on_device, sizeof summary, cudaMemcpyDeviceToHost), doing);
  if (summary[0] == 0) return {};
  cuda::Check(cudaMemcpy(&expected, emulated + summary[1] * bytes, bytes, cudaMemcpyDeviceToHost),
              doing);
  return {static_cast<int64_t>(summary[0]), static_cast<int64_t>(summary[1])};
}

vulkan::Differences CrossChecker::CompareInVulkan(uint32_t& expected) {
  const int bytes = CodeBits(problem_.out_format) / 8;
  vulkan::Context& context = devices_.context();
  if (!emulated_) emulated_ = context.Allocate(out_bytes());
  vulkan::RunOnDevice(arena_, {Located(problem_, GpuApi::kVulkan), kernel_.task.arithmetic},
                      emulated_->address);
  const vulkan::Differences differences = vulkan::Compare(
      arena_, buffer_->vulkan_address(), emulated_->address, problem_.outputs(), bytes);
  if (differences.count != 0)
    context.Read(*emulated_, differences.first * bytes, CodeBytes(expected, bytes));
  return differences;
}

}  // namespace fpemu
