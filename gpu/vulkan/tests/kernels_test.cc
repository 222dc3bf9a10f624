#include <algorithm>
#include <cstdlib>

#include "support.h"

namespace fpemu::vulkan {
namespace {

// Returns whether the fast shader left outputs to the general ones.
bool CheckKernel(VulkanEngine& engine, const Case& input, const std::string& name) {
  const int64_t repairs = engine.repairs();
  const KernelRun run = engine.RunKernel(input);
  CHECK(run.kernel.name == name);
  const Case saved = WithRun(input, run);
  const std::string difference =
      Difference(run.out, Emulate(Resolve(saved), ArithmeticOf(saved), *MakeCpuEngine()));
  CHECK_MESSAGE(difference.empty(), name, ": ", difference);
  return engine.repairs() > repairs;
}

// The shader that the case's kernel starts with.
std::optional<Shader> ShaderOf(VulkanEngine& engine, const Case& input) {
  Arena arena(engine.context());
  const Task task = KernelFor(input).task;
  const Window all = WholeOutput(task.problem);
  const Problem problem = Upload(arena, task.problem, all);
  const Lines a(arena, problem.a, all.batches, all.rows);
  const Lines b(arena, problem.branches[0].b, all.batches, all.columns);
  return FastShaderFor({problem, MakePlan(problem, task.arithmetic), all, a, b, {}},
                       engine.context().adapter());
}

TEST_CASE("each kernel has the bits of the arithmetic that it declares") {
  const auto engine = OpenEngine();
  if (!engine) return;
  const Metadata swizzled = {
      {"sfa_layout", "blocked_128x4"}, {"sfb_layout", "blocked_128x4"}, {"out_dtype", "f16"}};
  const Metadata matmul = {{"a_format", "f16"}, {"b_layout", "transposed"}};
  for (const std::string profile : {"leaderboard", "outliers", "adversarial", "specials"}) {
    CAPTURE(profile);
    const bool special = profile == "specials";
    for (const Metadata& settings : {Metadata{}, swizzled}) {
      for (const Shape& sizes : {Shape{2, 133, 1, 320}, Shape{1, 70, 1, 8256}}) {
        Case gemv = MakeCase(sizes, profile, settings);
        CHECK(ShaderOf(*engine, gemv) == Shader::kFp4Gemv);
        CHECK(CheckKernel(*engine, gemv, "nvfp4 GEMV") == special);
        AddFloats(gemv, "alpha", {});
        CheckKernel(*engine, gemv, "nvfp4 GEMV");
      }
      CheckKernel(*engine, MakeCase({1, 40, 1, 80}, profile, settings), "nvfp4 GEMV");
      CheckKernel(*engine, MakeCase({2, 40, 3, 128}, profile, settings), "nvfp4 GEMM");
      const Case gemm = MakeCase({2, 66, 130, 272}, profile, settings);
      CHECK(ShaderOf(*engine, gemm) == Shader::kFp4Gemm);
      CHECK(CheckKernel(*engine, gemm, "nvfp4 GEMM") == special);
      CheckKernel(*engine, MakeCase({1, 33, 70, 256}, profile, settings, true), "nvfp4 dual GEMM");
    }
    const Case halves = MakeCase({2, 130, 67, 83}, profile, matmul);
    if (engine->context().adapter().rounds_to_nearest) {
      CHECK(ShaderOf(*engine, halves) == Shader::kF16Gemm);
      CHECK(CheckKernel(*engine, halves, "f16 GEMM") == special);
    }
    CheckKernel(*engine,
                MakeCase({1, 9, 140, 200}, profile,
                         {{"a_format", "f16"}, {"a_layout", "transposed"}, {"out_dtype", "f16"}}),
                "f16 GEMM");
    for (const Recipe& recipe : Recipes()) {
      if (recipe.format != kMxfp4) continue;
      CAPTURE(std::string(recipe.name));
      const Metadata settings = {{"a_recipe", std::string(recipe.name)},
                                 {"b_layout", "aiter_data_16x16"},
                                 {"sfb_layout", "aiter_scale"}};
      CheckKernel(*engine, MakeCase({1, 40, 16, 128}, profile, settings), "bf16-to-mxfp4 GEMM");
    }
  }
  CheckKernel(*engine, MakeCase({1, 2, 2, 56 << 10}, "outliers", matmul), "f16 GEMM");
}

TEST_CASE("a case that no kernel suits is refused") {
  const auto error = [](const Metadata& settings) {
    return testing::ErrorOf([&] { KernelFor(MakeCase({1, 4, 4, 64}, "gaussian", settings)); });
  };
  CHECK_CONTAINS(error({{"a_format", "e4m3"}}), "fpemu emulate --device vulkan");
  CHECK_CONTAINS(error({{"a_recipe", "nv_te"}}), "fpemu quantize");
  CHECK_CONTAINS(error({{"a_recipe", "mx_ggml"}, {"a_format", "f32"}}), "quantizes BF16");
}

TEST_CASE("comparing on the device counts the differences and finds the first") {
  const auto engine = OpenEngine({.groups = 4});
  if (!engine) return;
  Arena arena(engine->context());
  std::vector<uint16_t> codes(3000, 7);
  const uint64_t expected = arena.Upload(codes);
  CHECK(Compare(arena, arena.Upload(codes), expected, 3000, 2).count == 0);
  codes[1300] = codes[1301] = codes[2999] = 0x8007;
  const uint64_t found = arena.Upload(codes);
  const Differences halves = Compare(arena, found, expected, 3000, 2);
  const Differences words = Compare(arena, found, expected, 1500, 4);
  CHECK(std::pair(halves.count, halves.first) == std::pair<int64_t, int64_t>(3, 1300));
  CHECK(std::pair(words.count, words.first) == std::pair<int64_t, int64_t>(2, 650));
}

TEST_CASE("the validation layer, which the other tests need to be silent, reports a mistake") {
  std::string messages;
  std::unique_ptr<Context> context;
  const std::string reason = testing::ErrorOf([&] {
    context = std::make_unique<Context>(
        0, ContextOptions{.on_validation = [&](std::string_view message) { messages += message; }});
  });
  if (!context) return testing::Skip(reason);
  const std::unique_ptr<Buffer> buffer = context->Allocate(4);
  CHECK(messages == "");
  context->Write(*buffer, 0, std::vector<std::byte>(8));
  context->Abandon();
  CHECK_CONTAINS(messages, "vkCmdCopyBuffer");
}

TEST_CASE("a missing device or driver is an error that says so") {
  if (!OpenEngine()) return;
  CHECK_CONTAINS(testing::ErrorOf([] { MakeEngine("vulkan:99"); }), "there is no vulkan:99");
  const char* kDrivers = "VK_DRIVER_FILES";
  const char* given = std::getenv(kDrivers);
  const std::string before = given != nullptr ? given : "";
  const testing::ScratchFolder empty;
  setenv(kDrivers, (empty / "none.json").c_str(), 1);
  const std::string error = testing::ErrorOf([] { MakeEngine("vulkan"); });
  const std::vector<DeviceInfo> devices = ListDevices();
  given != nullptr ? setenv(kDrivers, before.c_str(), 1) : unsetenv(kDrivers);
  CHECK_CONTAINS(error, "no driver");
  CHECK(devices.back().name == "vulkan");
  CHECK(devices.back().description == error);
}

}  // namespace
}  // namespace fpemu::vulkan
