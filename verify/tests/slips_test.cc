// Slips of indexing and decoding, each of which must be told from the others of its class.
#include "fpemu/verify/verify.h"
#include "kernel.h"
#include "testing.h"

namespace fpemu {
namespace {

using testing::Kernel;

struct Slip {
  std::string words;  // of the cause's text or fix
  std::function<void(Kernel&)> plant;
};

int LowNibblesFirst(int k) { return k % 256 * 2 + k / 256; }

std::vector<Slip> Slips() {
  return {
      {"B has a scale for each",
       [](Kernel& x) {
         x.sides[1].scale_position = [nv = x.nvfp4](int k) { return nv ? k / 2 : k * 2; };
       }},
      {"A's scales, block i takes block i rounded down to a multiple of 2",
       [](Kernel& x) {
         x.sides[0].scale_position = [pair = 2 * x.block()](int k) { return k / pair * pair; };
       }},
      {"A's scales, block i takes block i modulo",
       [](Kernel& x) { x.sides[0].scale_position = [](int k) { return k % 128; }; }},
      {"B's scales, block i takes block i - ",
       [](Kernel& x) { x.sides[1].scale_position = [](int k) { return k < 64 ? k : k - 64; }; }},
      {"repeat_interleave",
       [](Kernel& x) {
         x.sides[1].scale_position = [block = x.block()](int k) { return k * block % 512; };
       }},
      {"A gets the scales of the other operand",
       [](Kernel& x) { std::swap(x.sides[0].scales, x.sides[1].scales); }},
      {"A's scales, row i takes row i modulo 32",
       [](Kernel& x) {
         x.sides[0].scales.address = [pitch = 512 / x.block()](int, int r, int c) {
           return r % 32 * pitch + c;
         };
       }},
      {"B's values, row i takes row i modulo 48",
       [](Kernel& x) {
         x.sides[1].data.address = [](int, int r, int c) { return r % 48 * 256 + c; };
       }},
      {"In A, the kernel puts the low nibbles of each 512 elements before",
       [](Kernel& x) { x.sides[0].element = LowNibblesFirst; }},
      {"In A, the kernel puts the low nibbles of each 512 elements before",
       [](Kernel& x) { x.sides[0].element = x.sides[1].element = LowNibblesFirst; }},
      {"B's scale bytes are converted as integers",
       [](Kernel& x) { x.sides[1].scale_value = [](int code, double) { return code; }; }},
      {"divides by B's scales",
       [](Kernel& x) { x.sides[1].scale_value = [](int, double value) { return 1 / value; }; }},
      {"two's complement",
       [](Kernel& x) {
         x.sides[0].element_value = [](int code, double) { return (code ^ 8) - 8; };
       }},
      {"add to the accumulator", [](Kernel& x) { x.weight = [](int k) { return k >= 448; }; }},
  };
}

TEST_CASE("common slips are confirmed in their own words") {
  for (const bool nvfp4 : {true, false}) {
    for (const Slip& slip : Slips()) {
      Kernel kernel = {.m = 96, .n = 96, .k = 512, .nvfp4 = nvfp4, .out = kBf16, .sides = {{}, {}}};
      kernel.Fill(3);
      Case input = kernel.Inputs();
      slip.plant(kernel);
      input.tensors["out"] = kernel.Run();
      const Report report = Verify(input, *MakeCpuEngine());
      INFO(slip.words, "\n", ToText(report));
      REQUIRE(!report.causes.empty());
      CHECK_CONTAINS(report.causes[0].text + report.causes[0].fix, slip.words);
      CHECK(report.causes[0].confirmed);
    }
  }
}

}  // namespace
}  // namespace fpemu
