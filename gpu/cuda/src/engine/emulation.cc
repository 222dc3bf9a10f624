#include "engine/emulation.h"

#include <algorithm>
#include <array>

#include "fpemu/formats/error.h"
#include "fpemu/gpu/cuda.h"

namespace fpemu::cuda {
namespace {

// The epilogue that the tensor-core kernels can apply themselves (store.cuh).
bool IsPlain(const Epilogue& epilogue) {
  return !epilogue.dual && !epilogue.intermediates && epilogue.alpha == kF32 &&
         epilogue.rounding == Rounding::kNearestEven;
}

// Halves the window if its operands and sums would take too much scratch memory.
std::optional<std::array<Window, 2>> Halves(const Window& window, int64_t k) {
  constexpr double kMostBytes = 1 << 30;
  const auto [batches, rows, columns] = window;
  const double bytes = 8.0 * batches.count * (rows.count + columns.count) * k + 8.0 * window.size();
  if (bytes <= kMostBytes || window.size() == 1) return std::nullopt;
  Range Window::*const longest = batches.count > 1            ? &Window::batches
                                 : rows.count > columns.count ? &Window::rows
                                                              : &Window::columns;
  const auto [first, count] = window.*longest;
  std::array<Window, 2> halves = {window, window};
  halves[0].*longest = {first, count / 2};
  halves[1].*longest = {first + count / 2, count - count / 2};
  return halves;
}

// Whether the sums are the outputs, and can be written straight to their place.
bool TakesBareSums(const Output& out) {
  const Strided<void>& to = out.codes;
  return IsPlain(out.epilogue) && out.epilogue.output == kF32 && out.alpha.data == nullptr &&
         out.bias.data == nullptr && to.column_stride == 1 && to.row_stride == out.n &&
         to.batch_stride == int64_t{out.m} * out.n;
}

}  // namespace

SumsJob JobOf(const Problem& problem, const Plan& plan, const Window& window, size_t branch) {
  SumsJob job = {plan.datapath,
                 plan.path,
                 plan.promotion,
                 static_cast<int>(window.batches.count),
                 static_cast<int>(window.rows.count),
                 static_cast<int>(window.columns.count),
                 static_cast<int>(problem.k),
                 FloatsOf(problem.acc, window)};
  for (const int i : {0, 1}) {
    const std::optional<FloatScales>& scales =
        (i == 0 ? problem.a : problem.branches[branch].b).float_scales;
    if (!scales) continue;
    job.float_scales[i] =
        FloatsOf(scales->values, {window.batches, i == 0 ? window.rows : window.columns, {}});
    job.scale_blocks[i] = static_cast<int>(scales->block);
  }
  return job;
}

Destination InOrder(const Window& window, void* codes) {
  const Placement placement = RowMajor(window.rows.count, window.columns.count);
  return {codes, placement, sizeof(uint32_t),
          placement.Offset(window.batches.first, window.rows.first, window.columns.first)};
}

Rung EmulateWindow(const Problem& problem, const Plan& plan, const Window& window,
                   const Destination& to, cudaStream_t stream) {
  Rung slowest = {};
  if (const auto halves = Halves(window, problem.k)) {
    for (const Window& half : *halves)
      slowest = std::max(slowest, EmulateWindow(problem, plan, half, to, stream));
    return slowest;
  }
  const Output out = OutputOf(problem, plan.epilogue, window, to);
  const RawOperand a = RawOf(problem.a, window.batches, window.rows, problem.k);
  const Output* direct = IsPlain(plan.epilogue) ? &out : nullptr;
  Scratch scratch(stream);
  std::vector<float*> sums;
  for (size_t branch = 0; branch < problem.branches.size(); ++branch) {
    SumsJob job = JobOf(problem, plan, window, branch);
    job.sums =
        TakesBareSums(out) ? static_cast<float*>(out.codes.data) : scratch.Take<float>(out.size());
    sums.push_back(job.sums);
    const RawOperand b =
        RawOf(problem.branches[branch].b, window.batches, window.columns, problem.k);
    slowest = std::max(slowest, ComputeSums(job, a, b, direct, stream));
  }
  if (TakesBareSums(out) || (slowest == Rung::kStepwise && direct != nullptr)) return slowest;
  FinishSums(sums.front(), sums.back(),
             {FloatsOf(problem.scale_a, window), FloatsOf(problem.scale_b, window)}, out, stream);
  return slowest;
}

bool CanLaunchEmulation(const Problem& problem, const Arithmetic& arithmetic) {
  const bool activates = problem.dual() || problem.activates;
  return arithmetic.preparation == Preparation{} && !arithmetic.scales_slices &&
         arithmetic.alpha_format != kTf32 &&
         (!activates || problem.activation.function == Activation::Function::kSigmoid);
}

}  // namespace fpemu::cuda
