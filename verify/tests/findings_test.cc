// Faults that are in no catalogue. Each must be located, and confirmed only if it has a rule.
#include "fpemu/verify/verify.h"
#include "kernel.h"
#include "testing.h"

namespace fpemu {
namespace {

using testing::Kernel;

Report Judge(const std::function<void(Kernel&)>& plant, int m = 128, int n = 96) {
  Kernel kernel = {.m = m, .n = n, .k = 512, .out = kBf16, .sides = {{}, {}}};
  kernel.Fill(1);
  Case input = kernel.Inputs();
  plant(kernel);
  input.tensors["out"] = kernel.Run();
  Report report = Verify(input, *MakeCpuEngine());
  CHECK(Name(report.verdict) == "wrong");
  return report;
}

// The findings, with the cause if one was wrongly confirmed.
std::string Found(const Report& report) {
  std::string text;
  for (const Cause& cause : report.causes) CHECK_MESSAGE(!cause.confirmed, cause.text);
  for (const Finding& finding : report.findings) text += finding.id + ": " + finding.text + "\n";
  return text;
}

std::string Confirmed(const Report& report) {
  REQUIRE_MESSAGE((report.causes.size() == 1 && report.causes[0].confirmed), ToText(report));
  return report.causes[0].id + ": " + report.causes[0].text;
}

TEST_CASE("a periodic region with a wrong factor") {
  const std::string found = Found(Judge([](Kernel& kernel) {
    kernel.store = [](int, int r, int c, float value) {
      return r % 24 >= 16 && c >= 64 ? -value : value;
    };
  }));
  CHECK_CONTAINS(found, "rows 16-23 modulo 24 and columns 64-95");
  CHECK_CONTAINS(found, "-1 times what it should be");
}

TEST_CASE("scattered tiles of old contents") {
  const Report report = Judge([](Kernel& kernel) {
    kernel.store = [](int, int r, int c, float value) {
      return r / 32 == c / 32 ? 20 * std::sin(static_cast<float>(r * 977 + c * c * 131)) : value;
    };
  });
  CHECK_CONTAINS(Found(report), "3 tiles of 32 x 32, at [0, 0], [32, 32] and [64, 64]");
  CHECK(report.causes.at(0).id == "unwritten");
}

TEST_CASE("tiles that the edge cuts short are given their true size") {
  const auto plant = [](Kernel& kernel) {
    kernel.store = [](int, int r, int c, float value) {
      return r >= 128 || c >= 128 ? -value : value;
    };
  };
  CHECK_CONTAINS(Found(Judge(plant, 136, 140)),
                 "the rectangles [0-127, 128-139], [128-135, 0-127] and [128-135, 128-139]");
}

TEST_CASE("a known fault in one tile is confirmed there") {
  const Report report = Judge([](Kernel& kernel) {
    Kernel cut = kernel;
    cut.weight = [](int k) { return k < 448; };
    kernel.store = [wrong = Values(cut.Run())](int, int r, int c, float value) {
      return r >= 96 && c >= 64 ? static_cast<float>(wrong[r * 96 + c]) : value;
    };
  });
  CHECK_CONTAINS(Confirmed(report), "k-range: The kernel skips the last 64");
  CHECK_CONTAINS(Confirmed(report), "only in rows 96-127 and columns 64-95");
}

TEST_CASE("f16 bits in a bf16 output") {
  CHECK_CONTAINS(Found(Judge([](Kernel& kernel) {
                   kernel.store = [](int, int, int, float value) {
                     return static_cast<float>(Decode(kBf16, Encode(kF16, value)));
                   };
                 })),
                 "the kernel stores f16 into an output of bf16");
}

TEST_CASE("operands that are rounded after a per-tensor scale") {
  CHECK_CONTAINS(Found(Judge([](Kernel& kernel) {
                   kernel.sides[1].scale_value = [](int, double value) {
                     return Decode(kBf16, Encode(kBf16, value * 0.37)) / 0.37;
                   };
                 })),
                 "noise: The errors are small");
}

TEST_CASE("one code to a byte is pointed out") {
  Kernel kernel = {.m = 32, .n = 32, .k = 256, .sides = {{}, {}}};
  kernel.Fill(2);
  const Tensor out = kernel.Run();
  for (uint8_t& byte : kernel.sides[1].data.bytes) byte &= 15;
  Case input = kernel.Inputs();
  input.tensors["out"] = out;
  CHECK_CONTAINS(Verify(input, *MakeCpuEngine()).warnings.at(0), "No byte of B has a high nibble");
}

TEST_CASE("small noise in place of the output explains nothing") {
  const Report report = Judge([](Kernel& kernel) {
    kernel.store = [](int, int r, int c, float) {
      return std::sin(static_cast<float>(r * 977 + c * c * 131));
    };
  });
  CHECK(Found(report).starts_with("region"));
  CHECK(report.findings.size() == 1);
  CHECK(report.causes.empty());
}

TEST_CASE("blocks of K with other weights") {
  const std::string found = Found(Judge([](Kernel& kernel) {
    kernel.weight = [](int k) { return k / 16 == 3 ? 0 : k / 32 == 10 ? 0.5 : 1; };
  }));
  CHECK_CONTAINS(found, "k = 48-63 counts 0 times; k = 320-351 counts 0.5 times");
}

TEST_CASE("a stale stage of K") {
  const std::string found = Confirmed(Judge([](Kernel& kernel) {
    kernel.sides[1].element = [](int k) { return k / 64 == 5 ? k - 128 : k; };
  }));
  CHECK_CONTAINS(found, "In B's values, byte i takes byte i - 64, but only for k = 320-383");
}

TEST_CASE("a stage of K that holds anything") {
  const std::string found = Found(Judge([](Kernel& kernel) {
    std::mt19937 random(1);
    for (int i = 0; i < 96 * 32; ++i) kernel.sides[1].data.At(0, i / 32, 160 + i % 32) = random();
  }));
  CHECK_CONTAINS(found, "k = 320-383, where B or its scales");
}

TEST_CASE("one wrong scale") {
  uint8_t was = 0;
  const Report report = Judge([&](Kernel& kernel) {
    uint8_t& scale = kernel.sides[1].scales.At(0, 40, 7);
    was = std::exchange(scale, 0x45);
  });
  CHECK_CONTAINS(Found(report), "every row; column 40");
  const Finding& finding = report.findings.at(1);
  REQUIRE(finding.id == "scales");
  CHECK(finding.data.at("blocks") == std::vector<double>{7});
  CHECK(finding.data.at("used")[7] == 0x45);
  CHECK(finding.data.at("stored")[7] == was);
}

TEST_CASE("mispaired positions") {
  const Report report = Judge([](Kernel& kernel) {
    kernel.sides[1].element = [](int k) { return k % 16 == 3 ? k + 9 : k % 16 == 12 ? k - 9 : k; };
  });
  CHECK_CONTAINS(Confirmed(report), "within each 16, element 3 takes 12 and 12 takes 3.");
  CHECK_FALSE(report.causes[0].operand.has_value());
}

TEST_CASE("right values in wrong places") {
  const auto moved = [](const std::function<int(int r, int c)>& source) {
    return ToText(Judge(
        [&](Kernel& kernel) {
          kernel.store = [&, right = Values(kernel.Run())](int, int r, int c, float) {
            return static_cast<float>(right[source(r, c)]);
          };
        },
        64, 64));
  };
  CHECK_CONTAINS(moved([](int r, int c) { return c * 64 + r; }), "takes it for transposed");
  CHECK_CONTAINS(moved([](int r, int c) { return (r ^ 8) * 64 + (c ^ 1); }),
                 "bit 3 of the row and bit 0 of the column are both flipped");
  CHECK_CONTAINS(moved([](int r, int c) { return (r * 64 + c) * 1237 % 4096; }),
                 "a permutation of the right ones");
}

TEST_CASE("a value table is read out of the output") {
  const Report report = Judge([](Kernel& kernel) {
    kernel.sides[1].element_value = [](int code, double value) {
      return code == 6 ? 5 : code == 15 ? -7 : value;
    };
  });
  REQUIRE(report.causes.size() == 1);
  CHECK(report.causes[0].confirmed);
  CHECK(report.causes[0].operand == "b");
  CHECK_CONTAINS(report.causes[0].text, "6 as 5, not 4; 15 as -7, not -6");
}

TEST_CASE("causes that the inputs cannot tell apart are said to be so") {
  Kernel kernel = {.m = 32, .n = 32, .k = 256, .sides = {{}, {}}, .alpha = {0.5F}};
  kernel.Fill(2);
  Case input = kernel.Inputs();
  kernel.alpha.clear();
  input.tensors["out"] = kernel.Run();
  const Cause cause = Verify(input, *MakeCpuEngine()).causes.at(0);
  CHECK(cause.id == "global-scale");
  CHECK_CONTAINS(cause.text, "These inputs cannot tell it from power-of-two");
}

}  // namespace
}  // namespace fpemu
