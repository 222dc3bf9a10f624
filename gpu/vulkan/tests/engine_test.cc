// The shaders against the CPU engine, bit for bit. Each test case is a process that compiles the
// shaders which it uses, so there are few of them.
#include <algorithm>
#include <cmath>

#include "support.h"

namespace fpemu::vulkan {
namespace {

TEST_CASE("the outputs of hardware and of the published model are reproduced") {
  const auto engine = OpenEngine();
  if (!engine) return;
  for (const char* folder : {"hardware", "model"}) CheckVectors(folder, {engine.get()});
}

TEST_CASE("every unit and format has the CPU's bits, on random paths and epilogues") {
  const auto engine = OpenEngine();
  if (!engine) return;
  std::mt19937 random(1);
  std::vector<Datapath> seen;
  const auto check = [&](const Unit& unit, const BlockFormat& a, const BlockFormat& b,
                         const FloatFormat& accumulator) {
    const std::optional<UnitChoice> choice = Choose(unit, a, b, accumulator);
    if (!choice || std::ranges::count(seen, choice->datapath) > 0) return;
    seen.push_back(choice->datapath);
    Settings settings;
    settings.Set("unit", unit.name).Set("acc_dtype", accumulator.name);
    settings.Set("a_format", a.name).Set("b_format", b.name);
    for (const char* profile : {"adversarial", "specials"}) {
      Case input = RandomCase(settings, profile, random);
      if (choice->datapath.algorithm == Algorithm::kT && random() % 3 == 0) {
        const auto choice_of_order = random() % 3;
        input.settings.Set(choice_of_order == 2 ? "k_residue" : "k_width",
                           choice_of_order == 0 ? "8" : "32");
      }
      CheckEngine(*engine, input);
    }
  };
  for (const Unit& unit : Units()) {
    for (const BlockFormat& format : kBlockFormats) {
      for (const FloatFormat& accumulator : {kF32, kF16}) check(unit, format, format, accumulator);
    }
    check(unit, kNvfp4, kMxfp4, kF32);
    check(unit, Unscaled(kBf16), kMxfp6E3M2, kF32);
    check(unit, Unscaled(kE4M3), Unscaled(kE5M2), kF32);
  }
  CHECK(seen.size() > 100);
}

TEST_CASE("steps of 96 stay whole from one dispatch to the next") {
  const auto engine = OpenEngine();
  if (!engine) return;
  for (const char* profile : {"outliers", "adversarial"})
    CheckEngine(*engine, MakeCase({1, 9, 33, 4256}, profile, {{"unit", "b300"}}));
}

TEST_CASE(
    "the fast FP4 shaders vouch for ordinary data, and are right on both sides of their "
    "conditions") {
  const auto engine = OpenEngine();
  if (!engine) return;
  std::mt19937 random(2);
  for (const char* unit : {"blackwell", "exact"}) {
    for (const char* format : {"nvfp4", "mxfp4", "mxfp4_block16"}) {
      for (const Profile& profile : Profiles()) {
        const Metadata settings = {{"unit", unit}, {"a_format", format}, {"b_format", format}};
        const bool repaired =
            CheckEngine(*engine, MakeCase({1, 70, 67, 1056}, std::string(profile.name), settings));
        if (profile.name != "adversarial") CHECK(repaired == (profile.name == "specials"));
        for (int i = 0; i < 2; ++i)
          CheckEngine(*engine, RandomCase(Settings(settings), profile.name, random));
      }
    }
  }

  // Each family must have cases on both sides.
  const auto sweep = [&](const char* format, int64_t k,
                         int (*scale_of)(int spread, int64_t block)) {
    int repaired = 0;
    for (int spread = 0; spread <= 22; ++spread) {
      CAPTURE(spread);
      repaired += CheckEngine(
          *engine, WithScales(9, format, k, [&](int64_t i) { return scale_of(spread, i); }));
    }
    CHECK(repaired > 0);
    CHECK(repaired < 23);
  };
  // Terms that alignment cuts: within a step, or against a large or a fine accumulator.
  sweep("mxfp4_block16", 192,
        [](int spread, int64_t i) { return 120 + (i % 3 == 1 ? spread : 0); });
  sweep("mxfp4", 512, [](int spread, int64_t i) { return 120 + (i < 8 ? spread : 0); });
  sweep("mxfp4", 512, [](int spread, int64_t i) { return 120 + (i < 8 ? 0 : spread); });
  sweep("nvfp4", 192, [](int spread, int64_t i) { return i % 3 == 1 ? 0x7E : 0x6F - 5 * spread; });
  sweep("nvfp4", 192, [](int spread, int64_t i) { return i % 3 == 0 ? 0x7E : 0x6F - 5 * spread; });
  // Around the ends of f32.
  sweep("mxfp4", 128, [](int spread, int64_t i) { return 45 + spread + static_cast<int>(i % 2); });
  sweep("mxfp4", 128, [](int spread, int64_t i) { return 175 + spread + static_cast<int>(i % 2); });

  // The largest sums, at the longest K that each shader takes and beyond it.
  for (const int64_t k : {1 << 17, (1 << 17) + 64}) {
    for (const auto& [unit, n] : {std::pair("blackwell", 1), {"exact", 1}, {"exact", 5}}) {
      const auto filled = [](DType dtype, int64_t rows, int64_t columns, uint8_t byte) {
        return CopyTensor(dtype, {rows, columns}, std::vector(rows * columns, byte));
      };
      CheckEngine(*engine, {{{"a", filled(DType::kU8, 1, k / 2, 0x77)},
                             {"b", filled(DType::kU8, n, k / 2, 0xFF)},
                             {"sfa", filled(DType::kE4M3, 1, k / 16, 0x7E)},
                             {"sfb", filled(DType::kE4M3, n, k / 16, 0x7E)}},
                            Settings().Set("unit", unit)});
    }
  }
}

TEST_CASE("the epilogue has the CPU's bits over the whole range of f32") {
  const auto engine = OpenEngine();
  if (!engine) return;
  std::mt19937 random(3);
  constexpr int64_t kSide = 192;
  const auto floats = [&](int lowest, int highest) {
    std::vector<double> wide = Values(RandomFloats({kSide, kSide}, lowest, highest, random));
    std::vector<float> values(wide.begin(), wide.end());
    for (const float special :
         {0.0F, -0.0F, INFINITY, -INFINITY, NAN, 89.0F, -89.0F, 104.0F, 65520.0F}) {
      for (int i = 0; i < 300; ++i) values[random() % values.size()] = special;
    }
    return CopyTensor(DType::kF32, {kSide, kSide}, values);
  };
  const Tensor ones = CopyTensor(DType::kF32, {kSide, 1}, std::vector(kSide, 1.0F));
  const std::vector<Metadata> variants = {
      {},
      {{"epilogue", "separate"}, {"activation", "swiglu_oai"}},
      {{"alpha_dtype", "bf16"}, {"out_dtype", "f16"}, {"activation", "silu_clamped"}},
      {{"alpha_dtype", "f16"}, {"out_dtype", "bf16"}},
      {{"out_rounding", "zero"}, {"out_dtype", "f16"}},
      {{"out_rounding", "zero"}, {"out_dtype", "bf16"}}};
  for (const Metadata& variant : variants) {
    for (const auto& [lowest, highest] : {std::pair(-2, 8), {-30, 20}, {-149, 128}, {-80, -60}}) {
      CheckEngine(*engine, {{{"a", ones},
                             {"b1", ones},
                             {"b2", ones},
                             {"alpha1", floats(lowest, highest)},
                             {"alpha2", floats(lowest, highest)}},
                            Settings(variant)});
      Metadata with_no_gate = variant;
      with_no_gate.erase("activation");
      CheckEngine(*engine,
                  {{{"a", ones},
                    {"b", ones},
                    {"acc", floats(lowest, highest)},
                    {"alpha", floats(lowest, highest)},
                    {"bias", floats(std::max(2 * lowest, -149), std::min(2 * highest, 128))}},
                   Settings(with_no_gate)});
    }
  }
}

TEST_CASE("problems are cut to fit small buffers, grids and submissions") {
  // Going over the first two throws.
  const auto engine = OpenEngine({.buffer_bytes = 256 << 10, .groups = 40, .work = 1 << 26});
  if (!engine) return;
  for (const char* layout : {"linear", "transposed"}) {
    for (const auto& [unit, format] :
         {std::pair("blackwell", "nvfp4"), {"fp32", "f16"}, {"hopper", "f16"}}) {
      const Metadata settings = {
          {"unit", unit}, {"a_format", format}, {"b_layout", layout}, {"batch_axis", "last"}};
      Case input = MakeCase({2, 3, 1100, 512}, "outliers", settings);
      AddFloats(input, "alpha", {3, 1100, 2});
      CheckEngine(*engine, input);
    }
  }
  const Metadata swizzled = {{"sfa_layout", "blocked_128x4"}, {"sfb_layout", "aiter_scale"}};
  CheckEngine(*engine, MakeCase({1, 3000, 1, 256}, "specials", swizzled));
  CheckEngine(*engine, MakeCase({1, 270, 260, 64}, "specials", swizzled));
  CheckEngine(*engine, MakeCase({100, 2, 5, 64}, "outliers", {}));
  CheckEngine(*engine, MakeCase({1, 2, 3, 70001}, "adversarial", {{"a_format", "bf16"}}));

  const Case quantized = MakeCase({2, 300, 16, 1024}, "outliers", {{"a_recipe", "mx_aiter_even"}});
  const KernelRun run = engine->RunKernel(quantized);
  CHECK(Difference(run.out, Emulate(Resolve(quantized), run.kernel.arithmetic, *MakeCpuEngine())) ==
        "");

  const Problem problem = Resolve(MakeCase({3, 200, 300, 192}, "outliers", swizzled));
  for (const Window& window :
       {Window{{1, 2}, {37, 101}, {131, 150}}, Window{{2, 1}, {199, 1}, {5, 1}}}) {
    std::vector<uint32_t> got(window.size());
    std::vector<uint32_t> expected(window.size());
    engine->Run(problem, {}, window, got);
    MakeCpuEngine()->Run(problem, {}, window, expected);
    CHECK(got == expected);
  }

  const Case too_long = MakeCase({1, 1, 1, 1 << 18}, "gaussian", {{"a_format", "f16"}});
  CHECK_CONTAINS(testing::ErrorOf([&] { CheckEngine(*engine, too_long); }), "K is too long");
  CheckEngine(*engine, MakeCase({1, 5, 5, 64}, "outliers", {}));
}

}  // namespace
}  // namespace fpemu::vulkan
