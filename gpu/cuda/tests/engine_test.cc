#include <cstring>

#include "engine/emulation.h"
#include "fpemu/formats/error.h"
#include "kernels/schedule.h"
#include "support.h"

namespace fpemu::cuda {
namespace {

void CheckEngine(const Case& input) {
  const Problem problem = Resolve(input);
  const Arithmetic arithmetic = ArithmeticOf(input);
  if (!TryPlan(problem, arithmetic)) return;
  const std::string difference = Difference(Emulate(problem, arithmetic, *MakeEngine("cuda")),
                                            Emulate(problem, arithmetic, *MakeCpuEngine()));
  CHECK_MESSAGE(difference.empty(), arithmetic.unit->name, " on ", problem.a.format.name, ": ",
                difference);
}

// Other cards take other paths.
bool HasHopper() {
  if (!HasGpu(90)) return false;
  if (CurrentCard().capability != 90) testing::Skip("the GPU is no Hopper");
  return CurrentCard().capability == 90;
}

// The slowest way that the engine needs for some output.
Rung RungOf(const Case& input) {
  const Problem problem = Upload(Resolve(input));
  const auto out = PoisonedOutput(problem);
  const Rung rung = EmulateWindow(problem, MakePlan(problem, ArithmeticOf(input)),
                                  WholeOutput(problem), DestinationOf(problem, out.get()), nullptr);
  Check(cudaDeviceSynchronize(), "testing");
  return rung;
}

template <typename Item>
void SetItem(Case& input, const std::string& name, int64_t index, Item item) {
  Tensor& tensor = input.tensors.at(name);
  std::vector<uint8_t> bytes(tensor.bytes().begin(), tensor.bytes().end());
  std::memcpy(&bytes[index * sizeof item], &item, sizeof item);
  tensor = CopyTensor(tensor.dtype, tensor.shape, bytes);
}

TEST_CASE("the engine has the CPU's bits for every unit and format") {
  if (!HasGpu(75)) return;
  for (const BlockFormat& format : kBlockFormats) {
    for (const char* profile : {"outliers", "adversarial", "specials"}) {
      Case input = MakeCase({2, 19, 37, format.scaled() ? 160 : 77}, profile,
                            {{"a_format", std::string(format.name)}});
      for (const Unit& unit : Units()) {
        for (const char* accumulator : {"f32", "f16"}) {
          input.settings.Set("unit", unit.name).Set("acc_dtype", accumulator);
          CheckEngine(input);
        }
      }
    }
  }
}

TEST_CASE("the engine names its card's unit") {
  if (!HasGpu(75)) return;
  CHECK(MakeEngine("cuda")->card() == UnitOfCapability(CurrentCard().capability));
}

TEST_CASE("the engine follows every path and epilogue") {
  if (!HasGpu(75)) return;
  const std::vector<Metadata> variants = {
      {{"k_slice", "96"}},
      {{"k_slice", "32"}, {"k_ways", "3"}, {"k_width", "8"}, {"widen_to", "f16"}},
      {{"k_slice", "64"}, {"partial_dtype", "bf16"}, {"total_dtype", "f16"}},
      {{"k_slice", "80"}, {"k_residue", "32"}, {"widen_to", "bf16"}},
      {{"partial_dtype", "f16"}},
      {{"epilogue", "separate"}, {"alpha_dtype", "bf16"}, {"out_dtype", "f16"}},
      {{"out_rounding", "zero"}, {"out_dtype", "bf16"}, {"activation", "swiglu_oai"}},
      {{"batch_axis", "last"}},
      {{"sfa_layout", "aiter_scale"}, {"sfb_layout", "blocked_128x4"}, {"b_layout", "transposed"}}};
  for (const Metadata& variant : variants) {
    for (const char* unit : {"exact", "ampere", "blackwell", "b300", "rdna4"}) {
      for (const bool dual : {false, true}) {
        Metadata own = variant;
        if (!dual) own.erase("activation");
        Case input = MakeCase({2, 21, 35, 320}, "outliers", own, dual);
        input.settings.Set("unit", unit);
        AddFloats(input, "alpha", {});
        AddFloats(input, "bias", {35});
        if (dual) AddFloats(input, "alpha1", {}, 0.01F);
        CheckEngine(input);
        if (dual) continue;
        AddFloats(input, "acc", Resolve(input).out_shape, 100);
        CheckEngine(input);
      }
    }
  }
}

TEST_CASE("each path on tensor cores is taken, and is right") {
  if (!HasHopper()) return;
  using enum Rung;
  const std::vector<std::tuple<std::string, std::string, std::string, Rung>> cases = {
      {"blackwell", "nvfp4", "gaussian", kGroups},
      {"blackwell", "nvfp4", "positive", kGroups},
      {"blackwell", "mxfp4", "outliers", kGroups},
      {"blackwell", "nvfp4", "adversarial", kAligned},
      {"blackwell", "mxfp4", "adversarial", kAligned},
      {"blackwell", "mxfp4_block16", "adversarial", kAligned},
      {"blackwell", "mxfp4", "specials", kScalar},
      {"b300", "nvfp4", "gaussian", kGroups},
      {"blackwell_mxf8f6f4", "mxfp4", "gaussian", kGroups},
      {"exact", "nvfp4", "outliers", kGroups},
      {"exact", "nvfp4", "adversarial", kGroups},
      {"exact", "mxfp8_e4m3", "outliers", kDoubles},
      {"exact", "e5m2", "outliers", kDoubles},
      {"exact", "f16", "adversarial", kDoubles},
      {"exact", "bf16", "gaussian", kDoubles},
      {"hopper", "nvfp4", "specials", kNative},
      {"hopper", "e4m3", "outliers", kNative},
      {"hopper", "e5m2", "specials", kNative},
      {"hopper", "f16", "specials", kNative},
      {"blackwell", "bf16", "adversarial", kNative},
      {"ampere", "bf16", "gaussian", kScalar}};
  for (const auto& [unit, format, profile, rung] : cases) {
    const std::string name = fmt::format("{} {} {}", unit, format, profile);
    CAPTURE(name);
    const Case input = MakeCase({2, 150, 141, format == "nvfp4" ? 4112 : 2080}, profile,
                                {{"a_format", format}, {"unit", unit}});
    CHECK(RungOf(input) == rung);
    CheckEngine(input);
  }
}

TEST_CASE("a NaN scale slows no other output") {
  if (!HasHopper()) return;
  using enum Rung;
  const std::vector<std::tuple<std::string, std::string, std::string, Rung>> cases = {
      {"blackwell", "nvfp4", "gaussian", kStepwise},
      {"blackwell", "nvfp4", "adversarial", kAligned},
      {"exact", "nvfp4", "outliers", kGroups},
      {"exact", "mxfp8_e4m3", "gaussian", kDoubles},
      {"hopper", "nvfp4", "outliers", kNative},
      {"hopper", "e4m3", "gaussian", kNative}};
  for (const auto& [unit, format, profile, rung] : cases) {
    const std::string name = fmt::format("{} {} {}", unit, format, profile);
    CAPTURE(name);
    Case input = MakeCase({1, 1500, 1601, 288}, profile, {{"a_format", format}, {"unit", unit}});
    SetItem<uint8_t>(input, format == "e4m3" ? "a" : "sfa", 1000, 0xFF);
    CHECK(RungOf(input) == rung);
    CheckEngine(input);
  }
}

TEST_CASE("the engine reads aligned operands in place, and copies any others") {
  if (!HasGpu()) return;
  const std::vector<Metadata> variants = {{},
                                          {{"k_slice", "128"}},
                                          {{"k_slice", "128"}, {"k_ways", "2"}},
                                          {{"b_layout", "transposed"}}};
  for (const char* format : {"bf16", "f16", "e4m3"}) {
    for (const char* profile : {"gaussian", "adversarial", "specials"}) {
      for (Metadata variant : variants) {
        variant["a_format"] = format;
        Case input = MakeCase({2, 70, 130, 512}, profile, variant);
        for (const char* unit : {"exact", "hopper"}) {
          input.settings.Set("unit", unit);
          CheckEngine(input);
        }
      }
    }
  }
}

TEST_CASE("the engine multiplies unlike formats") {
  if (!HasGpu()) return;
  for (const char* a : {"bf16", "f16", "e4m3", "mxfp8_e5m2"}) {
    for (const char* b : {"bf16", "f16", "e5m2", "mxfp4", "nvfp4"}) {
      for (const char* unit : {"exact", "hopper", "blackwell"}) {
        for (const char* profile : {"adversarial", "specials"})
          CheckEngine(MakeCase({1, 20, 70, 256}, profile,
                               {{"a_format", a}, {"b_format", b}, {"unit", unit}}));
      }
    }
  }
}

TEST_CASE("exact sums are right where doubles round") {
  if (!HasGpu()) return;
  // Each output is 2^high - 2^high + 1 + 2^-24 + 2^-low: just above a tie, where f32 has to round
  // up.
  for (const int high : {0, 20, 40, 70, 120}) {
    for (const int low : {30, 52, 60, 90, 125}) {
      const auto power = [](int exponent) { return static_cast<uint16_t>((127 + exponent) << 7); };
      std::vector<uint16_t> a(size_t{3} * 200);
      for (const int row : {0, 1}) {
        a[200 * row] = power(high);
        a[200 * row + 70] = power(0);
        a[200 * row + 90] = power(-24);
        a[200 * row + 110] = row == 0 ? power(-low) : 0;
        a[200 * row + 199] = power(high) | 0x8000;
      }
      std::vector<uint16_t> b(size_t{5} * 200, power(0));
      std::fill_n(b.begin(), 200, 0);
      const Case input = {{{"a", CopyTensor(DType::kBf16, {3, 200}, a)},
                           {"b", CopyTensor(DType::kBf16, {5, 200}, b)}},
                          Settings().Set(key::kOutDtype, kF32)};
      const Tensor out = Emulate(Resolve(input), {}, *MakeEngine("cuda"));
      CHECK(Values(out)[1] == 1 + 0x1p-23);
      CHECK(Values(out)[6] == 1);
      CheckEngine(input);
    }
  }
}

TEST_CASE("exact sums are right where a long sum grows and then cancels") {
  if (!HasGpu()) return;
  for (const char* format : {"bf16", "f16"}) {
    // The second half of K takes back what the first has added, but for a few products.
    Case input = MakeCase({1, 64, 64, 4096}, "adversarial", {{"a_format", format}});
    for (const std::string name : {"a", "b"}) {
      Tensor& tensor = input.tensors.at(name);
      std::vector<uint16_t> codes(tensor.items());
      std::memcpy(codes.data(), tensor.data, tensor.byte_count());
      for (size_t i = 0; i < codes.size(); ++i) {
        if (i % 4096 >= 2050) codes[i] = codes[i - 2048] ^ (name == "a" ? 0x8000 : 0);
      }
      tensor = CopyTensor(tensor.dtype, tensor.shape, codes);
    }
    CheckEngine(input);
  }
}

TEST_CASE("the engine promotes float scales, and takes epilogues in steps") {
  if (!HasGpu(75)) return;
  const std::vector<Metadata> variants = {{},
                                          {{"k_slice", "32"}},
                                          {{"k_slice", "256"}},
                                          {{"scale_order", "a_first"}},
                                          {{"scale_order", "b_first"}, {"epilogue", "separate"}},
                                          {{"sum_dtype", "bf16"}, {"product_dtype", "f16"}}};
  for (const Metadata& variant : variants) {
    for (const char* unit : {"exact", "hopper", "ada", "blackwell"}) {
      for (const int64_t blocks : {1, 5}) {
        Case input =
            MakeCase({1, 70, 200, 600}, "outliers", {{"a_format", "e4m3"}, {"unit", unit}});
        input.settings.Update(Settings(variant));
        AddFloats(input, "sfa", {70, blocks});
        AddFloats(input, "sfb", {blocks == 1 ? 200 : 2, blocks});
        CheckEngine(input);
        if (blocks == 1) continue;
        AddFloats(input, "acc", {70, 200}, 100);
        CheckEngine(input);
      }
    }
  }
  for (const ActivationForm& form : ActivationForms()) {
    for (const char* steps : {"f32", "bf16"}) {
      Case input = MakeCase({2, 40, 50, 128}, "gaussian",
                            {{"sigmoid_dtype", steps}, {"activation_dtype", steps}}, true);
      input.settings.Set(key::kActivationForm, form);
      AddFloats(input, "alpha1", {}, 0.01F);
      CheckEngine(input);
    }
  }
}

TEST_CASE("the FP4 paths are right on both sides of their conditions") {
  if (!HasGpu()) return;
  // Scales of two sizes: within a step, or with a whole step of each.
  for (const int run : {1, 2}) {
    for (const int low : {86, 87, 110, 127, 150, 166}) {
      for (int gap = 0; gap < 20; ++gap) {
        Case input = MakeCase({1, 40, 40, 256}, gap % 2 == 0 ? "positive" : "gaussian",
                              {{"a_format", "mxfp4"}, {"unit", "blackwell"}});
        std::vector<uint8_t> scales(40 * 8);
        for (size_t i = 0; i < scales.size(); ++i) scales[i] = low + (i / run % 3 == 1 ? gap : 0);
        input.tensors["sfa"] = input.tensors["sfb"] = CopyTensor(DType::kE8M0, {40, 8}, scales);
        CheckEngine(input);
      }
    }
  }
}

TEST_CASE("the engine computes any window, and works on device memory") {
  if (!HasGpu(75)) return;
  for (const char* unit : {"blackwell", "hopper"}) {
    for (const char* profile : {"gaussian", "outliers"}) {
      Case input =
          MakeCase({3, 200, 300, 192}, profile, {{"unit", unit}, {"sfb_layout", "blocked_128x4"}});
      AddFloats(input, "alpha", {3, 200, 300});
      const Problem problem = Resolve(input);
      const Arithmetic arithmetic = ArithmeticOf(input);
      for (const Window& window :
           {Window{{1, 2}, {37, 101}, {131, 150}}, Window{{2, 1}, {199, 1}, {5, 1}}}) {
        std::vector<uint32_t> got(window.size());
        std::vector<uint32_t> expected(window.size());
        MakeEngine("cuda")->Run(problem, arithmetic, window, got);
        MakeCpuEngine()->Run(problem, arithmetic, window, expected);
        CHECK(got == expected);
      }
      const auto out = PoisonedOutput(problem);
      const Problem on_device = Upload(problem);
      LaunchEmulation(on_device, arithmetic, out.get(), nullptr);
      CHECK(Difference(Download(problem, out.get(), nullptr),
                       Emulate(problem, arithmetic, *MakeCpuEngine())) == "");
    }
  }
}

}  // namespace
}  // namespace fpemu::cuda
