// The CPU engine has the reference's bits even if every SIMD kernel gives up, so the tests of bits
// cannot tell whether a kernel ran. The count of fall-backs can.
#include <hwy/targets.h>

#include "cases.h"
#include "fpemu/emu/engine.h"
#include "fpemu/emu/generate.h"
#include "testing.h"

namespace fpemu {
namespace {

std::unique_ptr<Engine> EngineAfter(const Case& input) {
  std::unique_ptr<Engine> engine = MakeCpuEngine();
  Emulate(Resolve(input), ArithmeticOf(input), *engine);
  return engine;
}

TEST_CASE("the SIMD kernels compute ordinary data themselves, on every target with vectors") {
  const std::vector<Metadata> uses = {
      // fp4_kernel
      {{"unit", "blackwell"}, {"a_format", "nvfp4"}},
      {{"unit", "blackwell"}, {"a_format", "mxfp4"}},
      {{"unit", "b300"}, {"a_format", "nvfp4"}},
      {{"unit", "exact"}, {"a_format", "nvfp4"}},
      // cut_kernel
      {{"unit", "hopper"}, {"a_format", "f16"}},
      {{"unit", "hopper"}, {"a_format", "e4m3"}, {"k_slice", "128"}},
      {{"unit", "ampere"}, {"a_format", "bf16"}},
      {{"unit", "hopper"}, {"a_format", "mxfp4"}},
      // aligned_kernel
      {{"unit", "hopper"}, {"a_format", "f16"}, {"acc_dtype", "f16"}},
      {{"unit", "hopper_mma"}, {"a_format", "e4m3"}},
      {{"unit", "cdna3"}, {"a_format", "bf16"}},
      {{"unit", "rdna4"}, {"a_format", "f16"}},
      // product_kernel
      {{"unit", "fp32"}, {"a_format", "f32"}},
      {{"unit", "exact"}, {"a_format", "bf16"}}};
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    if (target == HWY_SCALAR || target == HWY_EMU128) continue;
    hwy::SetSupportedTargetsForTest(target);
    for (const Metadata& use : uses) {
      for (const char* profile : {"gaussian", "outliers"}) {
        for (const int64_t m : {1, 40}) {
          INFO(std::string(hwy::TargetName(target)), " ", use.at("unit"), " ", use.at("a_format"),
               " ", std::string(profile), " M = ", m);
          const Case input =
              Generate({.m = m, .n = 200, .k = 384, .profile = profile, .settings = Settings(use)});
          // An exact sum that lies on a tie of f32 is left to the reference.
          CHECK(EngineAfter(input)->redone() <= (use.at("unit") == "exact" ? m * 200 / 50 : 0));
        }
      }
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST_CASE("infinities and extreme scales stay out of the scalar reference") {
  std::mt19937 random(3);
  for (const char* unit : {"exact", "fp32", "hopper", "cdna3", "rdna4"}) {
    for (const std::string format : {"bf16", "mxfp4", "mxfp8_e4m3"}) {
      INFO(std::string(unit), " ", format);
      Case input = MakeCase({1, 40, 200, 384}, "gaussian", {{"unit", unit}, {"a_format", format}});
      if (format == "bf16") AddInfinities(input, "a", random);
      for (const char* scales : {"sfa", "sfb"}) {
        if (format != "bf16") SpreadScales(input, scales, 0, 254, random);
      }
      // A block with few doubts is not worth a second kernel.
      CHECK(EngineAfter(input)->fallbacks() <= 40 * 200 / 16);
    }
  }
}

TEST_CASE("sums that no SIMD kernel covers are counted") {
  const Settings settings({{"unit", "exact"}, {"a_format", "f16"}, {"acc_dtype", "f16"}});
  CHECK(EngineAfter(Generate({.m = 5, .n = 7, .k = 64, .settings = settings}))->fallbacks() == 35);
}

}  // namespace
}  // namespace fpemu
