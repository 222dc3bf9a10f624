#include "engine/engine.h"

#include <algorithm>
#include <array>

#include "fpemu/emu/host_steps.h"
#include "fpemu/formats/error.h"
#include "fpemu/gpu/cuda.h"
#include "operands.h"

namespace fpemu::cuda {
namespace {

// The epilogue that the tensor-core kernels can apply themselves (store.cuh).
bool IsPlain(const Epilogue& epilogue) {
  return !epilogue.dual && epilogue.alpha == kF32 && epilogue.rounding == Rounding::kNearestEven;
}

Output BareSums(const Output& shape, float* sums) {
  return {shape.batches,
          shape.m,
          shape.n,
          sizeof(float),
          {sums, int64_t{shape.m} * shape.n, shape.n, 1}};
}

// Returns false, with nothing written, where the operands need the scalar path.
bool Fp4Product(const Datapath& datapath, const RawOperand& a, const RawOperand& b, int k,
                const Output& out, cudaStream_t stream) {
  Scratch scratch(stream);
  std::array<Fp4Range, 2> ranges;
  auto* measured = scratch.Take<Fp4Range>(ranges.size());
  Check(cudaMemsetAsync(measured, 0, sizeof ranges, stream), "measuring the operands");
  const auto widen = [&](const RawOperand& raw, const BlockFormat& format, Fp4Range* range) {
    return WidenFp4(RowsOf({&raw, 1}, format, scratch).front(), format, out.batches, raw.codes.rows,
                    k, range, scratch);
  };
  const WideOperand wide_a = widen(a, datapath.a.format, measured);
  const WideOperand wide_b = widen(b, datapath.b.format, measured + 1);
  Check(cudaMemcpyAsync(ranges.data(), measured, sizeof ranges, cudaMemcpyDeviceToHost, stream),
        "measuring the operands");
  Check(cudaStreamSynchronize(stream), "measuring the operands");

  const Fp4Path path = ChooseFp4Path(ranges[0], ranges[1], CurrentCard().capability);
  if (path == Fp4Path::kAligned) AlignedProduct(wide_a, wide_b, out, stream);
  if (path == Fp4Path::kStepwise) {
    const int64_t pitch = int64_t{2} * kUsualStep * wide_a.steps;
    WgmmaStepwise({wide_a.values, pitch, pitch * out.m}, {wide_b.values, pitch, pitch * out.n}, k,
                  out, stream);
  }
  return path != Fp4Path::kScalar;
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

void EmulateWindow(const Problem& problem, const Plan& plan, const Window& window,
                   const Destination& to, cudaStream_t stream) {
  if (const auto halves = Halves(window, problem.k)) {
    for (const Window& half : *halves) EmulateWindow(problem, plan, half, to, stream);
    return;
  }
  const auto k = static_cast<int>(problem.k);
  const Output out = OutputOf(problem, plan.epilogue, window, to);
  const bool plain_fp4 = plan.datapath.algorithm == Algorithm::kG &&
                         plan.datapath.step == kUsualStep && !problem.acc &&
                         plan.path.SliceLength(k) == k && plan.path.partial == kF32 &&
                         plan.path.total == kF32 && CurrentCard().capability >= 80;
  const RawOperand a = RawOf(problem.a, window.batches, window.rows, k);
  Scratch scratch(stream);
  std::vector<float*> sums;
  for (const Branch& branch : problem.branches) {
    const RawOperand b = RawOf(branch.b, window.batches, window.columns, k);
    const bool at_once = IsPlain(plan.epilogue);
    if (plain_fp4 && at_once && Fp4Product(plan.datapath, a, b, k, out, stream)) return;
    sums.push_back(scratch.Take<float>(out.size()));
    const Output bare = BareSums(out, sums.back());
    if (plain_fp4 && !at_once && Fp4Product(plan.datapath, a, b, k, bare, stream)) continue;
    Scratch factors(stream);
    ScalarSums(plan.datapath, plan.path, a, b, k, FloatsOf(problem.acc, window), out, sums.back(),
               factors);
  }
  FinishSums(sums.front(), sums.back(), out, stream);
}

class CudaEngine : public Engine {
 public:
  explicit CudaEngine(int index) : index_(index) { UseDevice(index); }

  std::string device() const override { return "cuda"; }
  const Unit* card() const override { return UnitOfCapability(CardAt(index_).capability); }

  void Run(const Problem& problem, const Arithmetic& arithmetic, const Window& window,
           std::span<uint32_t> codes) override {
    const Plan plan = MakePlan(problem, arithmetic);
    RequireIndexable(problem);
    if (window.size() == 0) return;
    UseDevice(index_);
    const Problem on_device = UploadWindow(problem, window);
    Scratch scratch(nullptr);
    const Placement placement = RowMajor(window.rows.count, window.columns.count);
    const Destination to = {
        scratch.Take<uint32_t>(window.size()), placement, sizeof(uint32_t),
        placement.Offset(window.batches.first, window.rows.first, window.columns.first)};
    EmulateWindow(on_device, plan, window, to, nullptr);
    Check(
        cudaMemcpy(codes.data(), to.data, window.size() * sizeof(uint32_t), cudaMemcpyDeviceToHost),
        "emulating");
  }

 private:
  int index_;
};

}  // namespace

// By Cauchy and Schwarz, the product of two spreads bounds the square of any partial sum, counted
// in the product of the quanta. Below 2^24, a step's sum is exact in f32 and on a tensor core.
// Below 2^36 for whole rows, the grid divides the quantum in every step. A step of G is then C <-
// RZ(C + sum).
Fp4Path ChooseFp4Path(const Fp4Range& a, const Fp4Range& b, int capability) {
  if (a.extreme != 0 || b.extreme != 0) return Fp4Path::kScalar;
  const bool exact = double{a.step_spread} * b.step_spread < 0x1p48 &&
                     double{a.row_spread} * b.row_spread < 0x1p72;
  return exact && capability == 90 ? Fp4Path::kStepwise : Fp4Path::kAligned;
}

std::unique_ptr<Engine> MakeCudaEngine(int index) { return std::make_unique<CudaEngine>(index); }

void LaunchEmulation(const Problem& problem, const Arithmetic& arithmetic, void* out,
                     Stream stream) {
  RequireIndexable(problem);
  if (HasHostSteps(problem, arithmetic)) {
    Fail("the host takes this arithmetic's steps around the matrix unit: use MakeEngine(\"cuda\")");
  }
  EmulateWindow(problem, MakePlan(problem, arithmetic), WholeOutput(problem),
                DestinationOf(problem, out), stream);
}

}  // namespace fpemu::cuda
