// The steps around the matrix unit give the same bits whichever engine adds the products.
#include <algorithm>

#include "fpemu/emu/generate.h"
#include "fpemu/gpu/device.h"
#include "testing.h"

namespace fpemu {
namespace {

void CheckSteps(Engine& engine) {
  const Metadata kSteps[] = {
      {{"operand_dtype", "bf16"}, {"alpha_in", "operands"}},
      {{"sum_dtype", "bf16"}, {"alpha_dtype", "tf32"}, {"product_dtype", "bf16"}},
      {{"k_slice", "128"}, {"alpha_in", "slices"}, {"partial_dtype", "bf16"}},
  };
  Case input = Generate({.m = 21, .n = 40, .k = 512, .profile = "outliers"});
  input.tensors["alpha"] = CopyTensor(DType::kF32, {}, std::vector{0.0137F});
  input.settings.Set("unit", "hopper");
  const Problem problem = Resolve(input);
  const Tensor plain = Emulate(problem, ArithmeticOf(input), engine);
  for (const Metadata& steps : kSteps) {
    const Arithmetic arithmetic = ArithmeticOf(Settings(input.settings).Update(Settings(steps)));
    const Tensor out = Emulate(problem, arithmetic, engine);
    CHECK(std::ranges::equal(out.bytes(),
                             Emulate(problem, arithmetic, *MakeReferenceEngine()).bytes()));
    CHECK_FALSE(std::ranges::equal(out.bytes(), plain.bytes()));
  }
}

void CheckStepsOn(const std::string& device) {
  std::unique_ptr<Engine> engine;
  const std::string error = testing::ErrorOf([&] { engine = MakeEngine(device); });
  if (!engine) return testing::Skip(error);
  CheckSteps(*engine);
}

TEST_CASE("16-bit steps have the reference's bits on the CPU") { CheckSteps(*MakeCpuEngine()); }
TEST_CASE("16-bit steps have the reference's bits on CUDA") { CheckStepsOn("cuda"); }
TEST_CASE("16-bit steps have the reference's bits on Vulkan") { CheckStepsOn("vulkan"); }

}  // namespace
}  // namespace fpemu
