#include "engine/engine.h"

#include "engine/emulation.h"
#include "engine/resident.h"
#include "fpemu/formats/error.h"
#include "fpemu/gpu/cuda.h"

namespace fpemu::cuda {
namespace {

class CudaEngine : public Engine {
 public:
  explicit CudaEngine(int index) : index_(index), resident_(index) { UseDevice(index); }

  std::string device() const override { return "cuda"; }
  const Unit* card() const override { return UnitOfCapability(CardAt(index_).capability); }
  Resident* resident() override { return &resident_; }
  bool TakesSteps(const Problem& problem, const Arithmetic& arithmetic) const override {
    return CanLaunchEmulation(problem, arithmetic);
  }

  void Run(const Problem& problem, const Arithmetic& arithmetic, const Window& window,
           std::span<uint32_t> codes) override {
    const Plan plan = MakePlan(problem, arithmetic);
    RequireIndexable(problem);
    if (window.size() == 0) return;
    UseDevice(index_);
    Scratch scratch(cudaStreamPerThread);
    Problem inputs = problem;
    inputs.out.reset();
    auto* results = scratch.Take<uint32_t>(window.size());
    EmulateWindow(resident_.OnDevice(inputs, window, scratch), plan, window,
                  InOrder(window, results), scratch.stream());
    Check(cudaMemcpyAsync(codes.data(), results, window.size() * sizeof(uint32_t),
                          cudaMemcpyDeviceToHost, scratch.stream()),
          "emulating");
    Check(cudaStreamSynchronize(scratch.stream()), "emulating");
  }

 private:
  int index_;
  CudaResident resident_;
};

}  // namespace

std::unique_ptr<Engine> MakeCudaEngine(int index) { return std::make_unique<CudaEngine>(index); }

void LaunchEmulation(const Problem& problem, const Arithmetic& arithmetic, void* out,
                     Stream stream) {
  RequireIndexable(problem);
  if (!CanLaunchEmulation(problem, arithmetic)) {
    Fail("the host takes this arithmetic's steps around the matrix unit: use MakeEngine(\"cuda\")");
  }
  EmulateWindow(problem, MakePlan(problem, arithmetic), WholeOutput(problem),
                DestinationOf(problem, out), stream);
}

}  // namespace fpemu::cuda
