// Outputs of the CUDA kernels, as `fpemu run` wrote them on an H100. No GPU is needed to check
// them.
#include <algorithm>

#include "fpemu/gpu/device.h"
#include "testing.h"

namespace fpemu {
namespace {

TEST_CASE("the declared arithmetic gives every bit that the kernels gave on an H100") {
  int count = 0;
  for (const auto& file :
       std::filesystem::directory_iterator(testing::SourcePath("gpu/tests/captures"))) {
    if (file.path().extension() != ".safetensors") continue;
    CAPTURE(file.path());
    ++count;
    const Case input = ReadCase({file.path().string()});
    const auto reproduces = [&](const Arithmetic& arithmetic, Engine& engine) {
      return std::ranges::equal(Emulate(Resolve(input), arithmetic, engine).bytes(),
                                input.tensors.at("out").bytes());
    };
    const Arithmetic declared = ArithmeticOf(input);
    CHECK(reproduces(declared, *MakeReferenceEngine()));
    CHECK(reproduces(declared, *MakeCpuEngine()));
    // The data must be able to tell: a plain f32 sum, and the unit along another path, both fail.
    CHECK_FALSE(reproduces({&FindUnit("fp32")}, *MakeCpuEngine()));
    if (declared.path != Path{}) CHECK_FALSE(reproduces({declared.unit}, *MakeCpuEngine()));
  }
  CHECK(count >= 8);
}

}  // namespace
}  // namespace fpemu
