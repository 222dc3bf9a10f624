// Every production kernel, under every schedule, against the CPU engine on its declared arithmetic.
#include <map>

#include "fpemu/emu/path.h"
#include "fpemu/emu/random.h"
#include "fpemu/formats/layout.h"
#include "kernels/schedule.h"
#include "support.h"

namespace fpemu::cuda {
namespace {

const Metadata kSwizzled = {{"sfa_layout", "blocked_128x4"}, {"sfb_layout", "blocked_128x4"}};
const Metadata kPreshuffled = {
    {"a_recipe", "mx_aiter_even"}, {"b_layout", "aiter_data_16x16"}, {"sfb_layout", "aiter_scale"}};
const Metadata kMatmul = {{"a_format", "f16"}, {"b_layout", "transposed"}};

void CheckEverySchedule(const Case& input) {
  const auto [floats, a_recipe] = ResolveForKernel(input);
  const Problem on_device = Upload(floats);
  const Problem problem = Resolve(input);
  cudaStream_t stream = nullptr;
  Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  std::map<Metadata, Tensor> expected;  // many schedules share an arithmetic
  for (const Schedule& schedule :
       AllSchedules(floats, OperandsOf(floats, a_recipe), CurrentCard())) {
    const auto out = PoisonedOutput(problem);
    const KernelInfo kernel = LaunchScheduled(on_device, out.get(), stream, schedule, a_recipe);
    const auto [entry, first] = expected.try_emplace(SettingsOf(kernel.arithmetic).values());
    if (first) entry->second = Emulate(problem, kernel.arithmetic, *MakeCpuEngine());
    const std::string difference = Difference(Download(problem, out.get(), stream), entry->second);
    CHECK_MESSAGE(difference.empty(), NameOf(schedule), ", K = ", problem.k, ": ", difference);
  }
  cudaStreamDestroy(stream);
}

void CheckShapes(const std::vector<Shape>& shapes, const Metadata& settings, bool dual = false) {
  for (const Shape& sizes : shapes) {
    for (const auto& [profile, dtype] : Metadata{{"gaussian", "f16"},
                                                 {"outliers", "bf16"},
                                                 {"adversarial", "f32"},
                                                 {"specials", "f32"}}) {
      const std::string name = profile;
      CAPTURE(name);
      Case input = MakeCase(sizes, profile, settings, dual);
      input.settings.Set("out_dtype", dtype);
      CheckEverySchedule(input);
    }
  }
}

TEST_CASE("the GEMV gives the exact sum") {
  if (!HasGpu()) return;
  CheckShapes({{3, 257, 1, 5152}, {1, 1, 1, 16}, {2, 1, 70, 1040}}, {});
  CheckShapes({{2, 130, 1, 2080}}, kSwizzled);
  CheckShapes({{1, 20001, 1, 544}}, kSwizzled);  // so many blocks that none fetches ahead
}

TEST_CASE("the NVFP4 GEMM has its declared bits") {
  if (!HasGpu()) return;
  CheckShapes({{1, 64, 128, 128}, {2, 3, 5, 48}, {1, 261, 139, 2208}}, {});
  CheckShapes({{2, 130, 200, 1120}}, kSwizzled);
}

TEST_CASE("the dual GEMM has its declared bits") {
  if (!HasGpu()) return;
  CheckShapes({{2, 131, 77, 736}}, kSwizzled, true);
  CheckShapes({{1, 70, 104, 416}}, {}, true);  // rows of the output that can be stored whole
  CheckShapes({{1, 9, 64, 256}}, kPreshuffled, true);
  CheckShapes({{1, 33, 21, 72}}, kMatmul, true);
}

TEST_CASE("the MXFP4 GEMM has its declared bits") {
  if (!HasGpu()) return;
  CheckShapes({{1, 4, 48, 512}, {2, 77, 144, 2240}}, kPreshuffled);
  CheckShapes({{1, 67, 131, 96}}, {{"a_format", "mxfp4"}});
}

TEST_CASE("the FP16 matmul has its declared bits") {
  if (!HasGpu()) return;
  CheckShapes({{1, 64, 128, 64}, {2, 270, 264, 1000}, {1, 5, 7, 3}}, kMatmul);
  CheckShapes({{2, 200, 136, 520}, {1, 31, 130, 77}}, {{"a_format", "f16"}});
}

TEST_CASE("a block goes on to further tiles") {
  if (!HasGpu()) return;
  for (Metadata settings : {kSwizzled, kMatmul}) {
    settings["out_dtype"] = "f16";
    CheckEverySchedule(MakeCase({3, 1100, 1160, 192}, "gaussian", settings));
  }
}

TEST_CASE("a block goes on to further parts of A, and to further gated tiles") {
  if (!HasGpu()) return;
  for (Metadata settings : {kSwizzled, kPreshuffled}) {
    settings["out_dtype"] = "bf16";
    CheckEverySchedule(MakeCase({2, 1500, 784, 1216}, "outliers", settings, true));
  }
}

TEST_CASE("every ue4m3 scale of B gives the declared bits, wherever it lies along K") {
  if (!HasGpu()) return;
  for (const int64_t m : {1, 40}) {
    Case input = MakeCase({1, m, 256 * 3, 1056}, "gaussian", {{"out_dtype", "f32"}});
    Tensor& scales = input.tensors.at("sfb");
    std::vector<uint8_t> codes(scales.bytes().begin(), scales.bytes().end());
    const int64_t blocks = scales.shape.back();
    for (int64_t row = 0; row < 256 * 3; ++row) codes[row * blocks + row * 7 % blocks] = row % 256;
    scales = CopyTensor(scales.dtype, scales.shape, codes);
    CheckEverySchedule(input);
  }
}

TEST_CASE("every e8m0 scale gives the declared bits") {
  if (!HasGpu()) return;
  // Whole warps see one scale, or two neighbouring ones. A picks single elements.
  constexpr int64_t kRows = 256 * 72;
  std::vector<uint8_t> scales(kRows);
  for (int64_t row = 0; row < kRows; ++row) scales[row] = row / 72;
  std::vector<uint16_t> a(32 * 32);
  for (int i = 0; i < 32; ++i) a[33 * i] = 0x3F80;
  const std::vector<uint64_t> every_code(2 * kRows, 0xFEDCBA9876543210);
  CheckEverySchedule({{{"a", CopyTensor(DType::kBf16, {32, 32}, a)},
                       {"b", CopyTensor(DType::kU8, {kRows, 16}, every_code)},
                       {"sfb", CopyTensor(DType::kE8M0, {kRows, 1}, scales)}},
                      Settings().Set("a_recipe", "mx_aiter_even")});
}

TEST_CASE("kernels on several streams, and in a graph, keep their scratch memory apart") {
  if (!HasGpu()) return;
  struct Job {
    Problem problem;
    Problem on_device = Upload(problem);
    std::shared_ptr<uint8_t> out = PoisonedOutput(problem);
    cudaStream_t stream = nullptr;
    Arithmetic arithmetic;

    void Launch() { arithmetic = LaunchKernel(on_device, out.get(), stream).arithmetic; }
  };
  std::vector<Job> jobs;
  for (const char* profile : {"gaussian", "outliers", "positive"}) {
    jobs.push_back({Resolve(MakeCase({1, 70, 130, 4096}, profile, {}))});
    Check(cudaStreamCreateWithFlags(&jobs.back().stream, cudaStreamNonBlocking), "testing");
  }
  // The graph is recorded in a stream that has memory of its own, and then runs beside that stream.
  jobs[0].Launch();
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t runnable = nullptr;
  std::swap(jobs[0].stream, jobs[2].stream);
  Check(cudaStreamBeginCapture(jobs[2].stream, cudaStreamCaptureModeGlobal), "testing");
  jobs[2].Launch();
  Check(cudaStreamEndCapture(jobs[2].stream, &graph), "testing");
  Check(cudaGraphInstantiate(&runnable, graph), "testing");
  std::swap(jobs[0].stream, jobs[2].stream);
  for (int round = 0; round < 50; ++round) {
    for (int i = 0; i < 5; ++i) {
      jobs[0].Launch();
      jobs[1].Launch();
      Check(cudaGraphLaunch(runnable, jobs[2].stream), "testing");
    }
    for (const Job& job : jobs) {
      REQUIRE(Difference(Download(job.problem, job.out.get(), job.stream),
                         Emulate(job.problem, job.arithmetic, *MakeCpuEngine())) == "");
    }
  }
  cudaGraphExecDestroy(runnable);
  cudaGraphDestroy(graph);
  for (const Job& job : jobs) cudaStreamDestroy(job.stream);
}

TEST_CASE("the kernel quantizes every bf16 as each of its recipes does") {
  if (!HasGpu()) return;
  // Each code leads a block, in which the other 31 lie up to five binades below it.
  std::vector<uint16_t> a;
  for (int code = 0; code < 1 << 16; ++code) {
    for (int i = 0; i < 32; ++i) {
      const int below = i == 0 ? 0 : (code * 7 + i * 21) % 640;
      a.push_back(((code ^ i << 15) & 0x8000) | std::max((code & 0x7FFF) - below, 0));
    }
  }
  // B picks single elements, so that each is an output.
  std::vector<uint8_t> b(32 * 16);
  for (int i = 0; i < 32; ++i) b[i * 16 + i / 2] = 2 << (i % 2 * 4);
  for (const char* recipe : {"mx_aiter_even", "mx_torchao_even", "mx_torchao_ceil", "mx_ct"}) {
    const Case input = {{{"a", CopyTensor(DType::kBf16, {1 << 16, 32}, a)},
                         {"b", CopyTensor(DType::kU8, {32, 16}, b)},
                         {"sfb", CopyTensor(DType::kE8M0, {32, 1}, std::vector<uint8_t>(32, 127))}},
                        Settings().Set("a_recipe", recipe)};
    for (const bool portable : {false, true}) {
      const KernelRun run = RunKernel(input, "cuda", {portable});
      const Tensor expected = Emulate(Resolve(input), run.kernel.arithmetic, *MakeCpuEngine());
      CHECK_MESSAGE(Difference(run.out, expected) == "", std::string(recipe));
    }
  }
}

TEST_CASE("kernels apply alphas, bias and every activation") {
  if (!HasGpu()) return;
  for (const Shape& sizes : {Shape{2, 70, 50, 256}, Shape{2, 1, 50, 256}, Shape{2, 70, 1, 256}}) {
    Case input = MakeCase(sizes, "gaussian", {});
    AddFloats(input, "bias", {sizes[2]});
    CheckEverySchedule(input);
    AddFloats(input, "alpha", {2, sizes[1], sizes[2]});
    CheckEverySchedule(input);
  }
  Case matmul = MakeCase({1, 70, 48, 64}, "gaussian", {{"a_format", "f16"}, {"out_dtype", "f16"}});
  AddFloats(matmul, "alpha", {});
  CheckEverySchedule(matmul);
  for (const char* activation : {"silu", "silu_clamped", "swiglu_oai"}) {
    Case input = MakeCase({1, 70, 48, 256}, "outliers", {{"activation", activation}}, true);
    AddFloats(input, "alpha1", {70, 1}, 0.1F);
    AddFloats(input, "alpha2", {48}, 0.1F);
    input.settings.Set("out_dtype", "bf16");
    CheckEverySchedule(input);
    input.settings.Set("out_dtype", "f32");
    AddFloats(input, "alpha", {});
    AddFloats(input, "bias", {48});
    CheckEverySchedule(input);
  }
}

TEST_CASE("the fused gate has the definition's bits over the whole range of f32") {
  if (!HasGpu()) return;
  // Every sum is 1, so the alphas are the gate's inputs.
  constexpr int64_t kSide = 2048;
  const Tensor scales = CopyTensor(DType::kE4M3, {kSide, 1}, std::vector<uint8_t>(kSide, 0x38));
  std::vector<uint64_t> one_hot(kSide, 2);
  const Tensor codes = CopyTensor(DType::kU8, {kSide, 8}, one_hot);
  Case input = {{{"a", codes},
                 {"b1", codes},
                 {"b2", codes},
                 {"sfa", scales},
                 {"sfb1", scales},
                 {"sfb2", scales}}};
  std::mt19937 engine(2);
  for (const char* slope : {"1", "1.702", "20", "1e6", "1e-9"}) {
    Random random(1, 0);
    std::vector<float> gates(kSide * kSide);
    for (size_t i = 0; i < gates.size(); ++i) {
      gates[i] = i < gates.size() / 4
                     ? std::bit_cast<float>(static_cast<uint32_t>(random.Next()))
                     : static_cast<float>((random.Uniform() * 130 - 110) / std::stod(slope));
    }
    std::ranges::copy(std::array{0.0F, -0.0F, INFINITY, -INFINITY, NAN}, gates.begin());
    input.tensors["alpha1"] = CopyTensor(DType::kF32, {kSide, kSide}, gates);
    input.settings.Set("activation_slope", slope);
    // A 16-bit output takes a quicker way. The other factor spreads its values over the format.
    const int highest = *slope == '2' ? 130 : 20;
    input.tensors["alpha2"] = RandomFloats({kSide, kSide}, -highest, highest, engine);
    for (const char* dtype : {"f32", "f16", "bf16"}) {
      input.settings.Set("out_dtype", dtype);
      const KernelRun run = RunKernel(input, "cuda");
      CHECK(Difference(run.out, Emulate(Resolve(input), run.kernel.arithmetic, *MakeCpuEngine())) ==
            "");
    }
  }
}

TEST_CASE("kernels read every layout, a batch that comes last, and a broadcast operand") {
  if (!HasGpu()) return;
  for (const Layout& layout : Layouts()) {
    if (layout.use == LayoutUse::kFloatScales) continue;
    const std::string name(layout.name);
    CAPTURE(name);
    for (const char* format : {"nvfp4", "mxfp4"}) {
      Metadata settings = {{"a_format", format}};
      if (layout.use != LayoutUse::kScales) settings["a_layout"] = settings["b_layout"] = name;
      if (layout.use != LayoutUse::kData) settings["sfa_layout"] = settings["sfb_layout"] = name;
      const Case input = MakeCase({2, 256, 768, 512}, "adversarial", settings);
      const KernelRun run = RunKernel(input, "cuda");
      CHECK(Difference(run.out, Emulate(Resolve(input), run.kernel.arithmetic, *MakeCpuEngine())) ==
            "");
    }
  }
  for (const char* format : {"nvfp4", "f16"}) {
    CheckEverySchedule(
        MakeCase({3, 40, 24, 128}, "outliers", {{"a_format", format}, {"batch_axis", "last"}}));
    Case input = MakeCase({3, 40, 24, 128}, "outliers", {{"a_format", format}});
    for (auto& [name, tensor] : input.tensors) {
      if (name.ends_with('b')) tensor.strides[0] = 0;
    }
    CheckEverySchedule(input);
  }
}

TEST_CASE("a uniform schedule has one family and one way for every shape") {
  for (const bool portable : {false, true}) {
    for (const int64_t m : {1, 8, 40, 300}) {
      const Problem problem = Resolve(MakeCase({1, m, 64, 4096}, "gaussian", {}));
      const Schedule schedule =
          ChooseSchedule(problem, Operands::kNvfp4, {0, 90, 132}, {portable, true});
      CHECK(schedule.family == (portable ? Schedule::Family::kMma : Schedule::Family::kWgmma));
      CHECK(schedule.ways == 1);
    }
  }
}

TEST_CASE("kernels refuse what they cannot do, and say what can") {
  const auto refusal = [](const Case& input) {
    return testing::ErrorOf([&] {
      const auto [problem, a_recipe] = ResolveForKernel(input);
      OperandsOf(problem, a_recipe);
    });
  };
  const Shape sizes = {1, 8, 16, 64};
  CHECK(refusal(MakeCase(sizes, "gaussian", kPreshuffled)).empty());
  CHECK_CONTAINS(refusal(MakeCase(sizes, "gaussian", {{"a_format", "e4m3"}})), "e4m3 by e4m3");
  CHECK_CONTAINS(refusal(MakeCase(sizes, "gaussian", {{"a_recipe", "mx_triton_up"}})),
                 "mx_aiter_even");
  CHECK_CONTAINS(
      refusal(MakeCase(sizes, "gaussian", {{"a_recipe", "mx_aiter_even"}, {"a_format", "f32"}})),
      "quantizes BF16");
  Case seeded = MakeCase(sizes, "gaussian", {});
  AddFloats(seeded, "acc", {8, 16});
  CHECK_CONTAINS(refusal(seeded), "acc");
}

// What makes the declared path true on Ampere too, where the halves of an instruction are two
// steps.
TEST_CASE("k_width gives a lane's pairs to the halves of an instruction in turn") {
  for (const int width : {8, 32}) {
    const Path path = {.k_width = width};
    for (int lane = 0; lane < 4; ++lane) {
      for (int pair = 0; pair < width / 2; ++pair) {
        // PTX: register r of an instruction holds k = 8r + 2 * lane and the next.
        const int position = pair / 2 * 16 + pair % 2 * 8 + 2 * lane;
        CHECK(path.Source(position, 4 * width) == lane * width + 2 * pair);
        CHECK(path.Source(position + 1, 4 * width) == lane * width + 2 * pair + 1);
      }
    }
  }
}

}  // namespace
}  // namespace fpemu::cuda
