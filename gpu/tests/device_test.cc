#include "fpemu/gpu/device.h"

#include "fpemu/emu/generate.h"
#include "fpemu/gpu/cross_check.h"
#include "fpemu/gpu/selftest.h"
#include "testing.h"

namespace fpemu {
namespace {

TEST_CASE("a listed device gives an engine, or the reason that the list shows") {
  const std::vector<DeviceInfo> devices = ListDevices();
  REQUIRE(devices.size() >= 2);
  for (const DeviceInfo& device : devices) {
    if (device.available) {
      CHECK(device.name.starts_with(MakeEngine(device.name)->device()));
    } else {
      CHECK(testing::ErrorOf([&] { MakeEngine(device.name); }) == device.description);
    }
  }
}

TEST_CASE("device names are read as typed, and wrong ones are refused") {
  CHECK(MakeEngine(" CPU ")->device() == "cpu");
  CHECK_CONTAINS(testing::ErrorOf([] { MakeEngine("cdua"); }), "cuda");
  for (const char* name : {"cuda:", "cuda:x", "cuda:-1", "cuda:1:2", "cpu:1"}) {
    CHECK_CONTAINS(testing::ErrorOf([&] { MakeEngine(name); }), "fpemu list devices");
  }
  CHECK_CONTAINS(testing::ErrorOf([] { RunKernel(Generate({}), "cpu"); }), "fpemu emulate");
  CHECK_CONTAINS(testing::ErrorOf([] { SelfTest("cpu"); }), "--device cuda");
}

TEST_CASE("a run replaces all of the arithmetic that its case declared") {
  const Case input = Generate({.settings = Settings({{"unit", "ada"},
                                                     {"k_slice", "16"},
                                                     {"k_ways", "2"},
                                                     {"total_dtype", "f16"},
                                                     {"epilogue", "separate"},
                                                     {"sfa_layout", "blocked_128x4"}})});
  const Arithmetic arithmetic = {.unit = &FindUnit("hopper"), .path = {.k_width = 32}};
  const Case result = WithRun(input, {{"", arithmetic}, NewTensor(DType::kF32, {1, 1}).tensor});
  CHECK(ArithmeticOf(result) == arithmetic);
  CHECK(result.settings.values().at("sfa_layout") == "blocked_128x4");
  CHECK(result.tensors.contains("out"));
}

TEST_CASE("a check in the other API says what it found") {
  CrossCheck check = {.outputs = 600};
  const std::string kernel = "  kernel: nvfp4 GEMM (vulkan)\n";
  CHECK(ToText(check, "cuda", kernel) ==
        "bit-exact: cuda reproduces all 600 outputs in every bit\n" + kernel);
  check.mismatches = 3;
  check.first = {{1, 20, 7}, 0x3C01, 0x3C00};
  CHECK(ToText(check, "cuda", kernel) ==
        "wrong: cuda gives other bits for 3 of 600 outputs\n" + kernel +
            "The first is in batch 1, row 20, column 7: the kernel wrote 0x3c01, not 0x3c00.\n"
            "To find the cause, save the run with -o and give it to `fpemu verify`.\n");
}

}  // namespace
}  // namespace fpemu
