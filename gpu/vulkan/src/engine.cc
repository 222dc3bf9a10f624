#include "engine.h"

#include <algorithm>
#include <cstring>

#include "backend.h"
#include "fpemu/emu/like.h"
#include "fpemu/emu/outline.h"
#include "fpemu/formats/error.h"

namespace fpemu::vulkan {
namespace {

std::string KernelName(const Problem& problem, const Recipe* a_recipe) {
  const BlockFormat& a = problem.a.format;
  const BlockFormat& b = problem.branches.front().b.format;
  if (a_recipe != nullptr && b == kMxfp4) return "bf16-to-mxfp4";
  if (a_recipe == nullptr && a == b && (a == kNvfp4 || a == kMxfp4 || a == Unscaled(kF16))) {
    return std::string(a.name);
  }
  Fail(
      "no Vulkan kernel multiplies {} by {}. There are kernels for nvfp4, mxfp4 and f16, and for "
      "bf16 "
      "with an a_recipe by mxfp4. `fpemu emulate --device vulkan` takes every format.",
      a.name, b.name);
}

std::vector<DeviceInfo> List() {
  std::vector<DeviceInfo> devices;
  for (const Adapter& adapter : Adapters()) {
    const bool usable = adapter.lacking.empty();
    const std::string offers =
        fmt::format("emulates every arithmetic, runs kernels, {} share memory with CUDA",
                    adapter.exports ? "has the extensions to" : "cannot");
    devices.push_back(
        {devices.empty() ? "vulkan" : fmt::format("vulkan:{}", devices.size()),
         fmt::format("{}: {}", adapter.name, usable ? offers : "lacks " + adapter.lacking),
         usable});
  }
  return devices;
}

}  // namespace

void VulkanEngine::Compute(
    const Task& task, const Window& window, DType dtype,
    const std::function<void(const Position&, std::span<const uint8_t>)>& store) {
  std::vector<uint8_t> codes;
  for (const Window& piece : Pieces(task.problem, window, context_.limits())) {
    arena_.Reset();
    const int64_t line_bytes = piece.columns.count * Info(dtype).item_bytes;
    codes.resize(piece.lines() * line_bytes);
    const uint64_t out = arena_.Take(std::ssize(codes));
    Job job(arena_, {Upload(arena_, task.problem, piece), task.arithmetic, task.a_recipe}, piece,
            BoxAt(out, dtype, piece));
    job.Launch();
    repairs_ += job.Complete() ? 1 : 0;
    arena_.Download(out, codes);
    for (int64_t line = 0; line < piece.lines(); ++line) {
      store(piece.LineStart(line), std::span(codes).subspan(line * line_bytes, line_bytes));
    }
  }
}

void VulkanEngine::Run(const Problem& problem, const Arithmetic& arithmetic, const Window& window,
                       std::span<uint32_t> codes) {
  const Placement placement = RowMajor(window.rows.count, window.columns.count);
  Compute({problem, arithmetic}, window, DType::kU32,
          [&](const Position& at, std::span<const uint8_t> line) {
            const int64_t first =
                placement.Offset(at.batch - window.batches.first, at.row - window.rows.first,
                                 at.column - window.columns.first);
            std::memcpy(&codes[first], line.data(), line.size());
          });
}

KernelRun VulkanEngine::RunKernel(const Case& input) {
  const Kernel kernel = KernelFor(input);
  const Problem& problem = kernel.task.problem;
  const NewTensor out(DTypeOf(problem.out_format), problem.out_shape);
  const int bytes = out.tensor.item_bytes();
  const int64_t step = problem.out_placement.column.modes[0].stride;
  Compute(kernel.task, WholeOutput(problem), out.tensor.dtype,
          [&](const Position& at, std::span<const uint8_t> line) {
            uint8_t* to =
                out.data + problem.out_placement.Offset(at.batch, at.row, at.column) * bytes;
            for (int64_t i = 0; i < std::ssize(line); i += bytes)
              StoreItem(to + i * step, bytes, LoadItem(&line[i], bytes));
          });
  return {{kernel.name, kernel.task.arithmetic}, out.tensor};
}

Kernel KernelFor(const Case& input) {
  const Recipe* a_recipe = input.settings.Get(key::kARecipe);
  if (a_recipe != nullptr && a_recipe->format != kMxfp4) {
    Fail(
        "the Vulkan kernel quantizes to mxfp4, but {} makes {}. Quantize A first with `fpemu "
        "quantize`.",
        a_recipe->name, a_recipe->format.name);
  }
  const Problem problem = ResolveUnquantized(OutlineOf(ApplyLike(input)));
  const std::string_view shape = problem.dual() ? "dual GEMM" : problem.n == 1 ? "GEMV" : "GEMM";
  const bool f16 = problem.a.format == Unscaled(kF16);
  return {fmt::format("{} {}", KernelName(problem, a_recipe), shape),
          {problem, {&FindUnit(f16 ? "fp32" : "exact")}, a_recipe}};
}

void RunOnDevice(Arena& arena, const Task& task, uint64_t out) {
  const Problem& problem = task.problem;
  for (const Window& piece : Pieces(problem, WholeOutput(problem), arena.context().limits())) {
    arena.Reset();
    Job job(arena, task, piece, MatrixAt(out, DTypeOf(problem.out_format), problem.out_placement));
    job.Launch();
    job.Complete();
  }
}

Differences Compare(Arena& arena, uint64_t found, uint64_t expected, int64_t items,
                    int item_bytes) {
  const int64_t most = arena.context().limits().linear_items();
  std::vector<std::array<uint32_t, 2>> summaries(CeilDiv(items, most), {0, UINT32_MAX});
  const uint64_t address = arena.Upload(summaries);
  for (int64_t i = 0; i < std::ssize(summaries); ++i) {
    const int64_t count = std::min(most, items - i * most);
    const int64_t offset = i * most * item_bytes;
    const CompareParams params = {found + offset, expected + offset,
                                  address + i * sizeof summaries[0], static_cast<uint>(count),
                                  static_cast<uint>(item_bytes)};
    arena.context().Record({Shader::kCompare, 0, params, LinearGroups(count), count});
  }
  arena.Download(address, summaries);
  Differences differences;
  for (int64_t i = 0; i < std::ssize(summaries); ++i) {
    const auto [count, first] = summaries[i];
    if (differences.count == 0 && count != 0) differences.first = i * most + first;
    differences.count += count;
  }
  return differences;
}

}  // namespace fpemu::vulkan

namespace fpemu {

const Backend* VulkanBackend() {
  static constexpr Backend kBackend = {
      vulkan::List,
      [](int index) -> std::unique_ptr<Engine> {
        return std::make_unique<vulkan::VulkanEngine>(index);
      },
      [](const Case& input, int index, const KernelOptions& /*options*/) {
        return vulkan::VulkanEngine(index).RunKernel(input);
      }};
  return &kBackend;
}

}  // namespace fpemu
