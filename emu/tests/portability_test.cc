// The other tests compare a build with itself, or with vectors that have no epilogue. This one
// compares builds: it holds digests on which GCC and Clang, x86-64 and AArch64 agreed.
#include <fmt/core.h>

#include "fpemu/emu/engine.h"
#include "fpemu/emu/generate.h"
#include "testing.h"

namespace fpemu {
namespace {

// FNV-1a
void Mix(uint64_t& digest, const Tensor& tensor) {
  for (const uint8_t byte : tensor.bytes()) digest = (digest ^ byte) * 0x100000001B3;
}

std::string DigestOf(const char* format) {
  uint64_t digest = 0xCBF29CE484222325;
  for (const char* profile : {"gaussian", "outliers", "leaderboard", "adversarial", "specials"}) {
    for (const bool dual : {false, true}) {
      Case input = Generate({.m = 19,
                             .n = 45,
                             .k = 640,
                             .profile = profile,
                             .dual = dual,
                             .settings = Settings().Set("a_format", format)});
      for (const auto& tensor : input.tensors) Mix(digest, tensor.second);
      for (const char* unit : {"exact", "fp32", "hopper", "blackwell"}) {
        input.settings.Set("unit", unit).Set("k_slice", dual ? "none" : "256");
        Mix(digest, Emulate(Resolve(input), ArithmeticOf(input), *MakeCpuEngine()));
      }
    }
  }
  return fmt::format("{:016x}", digest);
}

TEST_CASE("every build generates and emulates the same bits") {
  CHECK(DigestOf("nvfp4") == "29afe7c1d36d8e06");
  CHECK(DigestOf("mxfp4") == "5664061bdcf911c9");
  CHECK(DigestOf("e4m3") == "0374844cc837a19c");
  CHECK(DigestOf("bf16") == "d53c1f43f647fdc3");
}

}  // namespace
}  // namespace fpemu
