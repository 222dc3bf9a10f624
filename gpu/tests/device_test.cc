#include "fpemu/gpu/device.h"

#include "fpemu/emu/generate.h"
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
  CHECK(result.settings.Get("sfa_layout") == "blocked_128x4");
  CHECK(result.tensors.contains("out"));
}

}  // namespace
}  // namespace fpemu
