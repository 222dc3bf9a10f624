// The CPU engine, from packed codes to the output tensor, beside OpenBLAS on operands that are
// widened already. Each figure is the best of several runs.
#include <benchmark/benchmark.h>
#include <cblas.h>
#include <fmt/core.h>
#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <random>
#include <thread>

#include "blas.h"
#include "fpemu/emu/engine.h"
#include "fpemu/emu/generate.h"
#include "fpemu/formats/files.h"
#include "fpemu/formats/parallel.h"
#include "fpemu/formats/simd_targets.h"
#include "timing.h"

namespace fpemu {
namespace {

double Seconds(const std::function<void()>& work) {
  // The other library's threads spin for a while after their last job.
  std::this_thread::sleep_for(std::chrono::milliseconds(150));
  return BestSeconds(work);
}

// Compares 64 outputs from all over the result with the scalar reference.
bool AgreesWithReference(const Problem& problem, const Arithmetic& arithmetic, const Tensor& out) {
  const std::unique_ptr<Engine> reference = MakeReferenceEngine();
  for (int64_t i = 1; i <= 64; ++i) {
    const Position at = {i % problem.batch, (i * 7919) % problem.m, (i * 104729) % problem.n};
    uint32_t code = 0;
    reference->Run(problem, arithmetic, {{at.batch, 1}, {at.row, 1}, {at.column, 1}}, {&code, 1});
    if (Matrix{out, problem.out_placement}.At(at.batch, at.row, at.column) != code) return false;
  }
  return true;
}

double EmulationSeconds(benchmark::State& state, const Case& input, const std::string& unit) {
  const Arithmetic arithmetic = ArithmeticOf({{}, Settings().Set("unit", unit)});
  Tensor out;
  const double seconds =
      Seconds([&] { out = Emulate(Resolve(input), arithmetic, *MakeCpuEngine()); });
  if (!AgreesWithReference(Resolve(input), arithmetic, out)) state.SkipWithError("wrong bits");
  return seconds;
}

// `fpemu emulate` from a file to a file.
double ProcessSeconds(benchmark::State& state, const Case& input, const std::string& unit) {
  namespace fs = std::filesystem;
  const std::string stem = fs::temp_directory_path() / fmt::format("fpemu_bench_{}_", getpid());
  WriteTensors(stem + "in", {input.tensors, input.settings.values()});
  const std::string command = fmt::format(
      "'{0}' emulate '{1}in' --unit {2} -o '{1}out' >/dev/null",
      (fs::read_symlink("/proc/self/exe").parent_path() / "fpemu").string(), stem, unit);
  bool failed = false;
  const double seconds = Seconds([&] { failed |= std::system(command.c_str()) != 0; });
  if (failed ||
      !AgreesWithReference(Resolve(input), ArithmeticOf({{}, Settings().Set("unit", unit)}),
                           ReadTensors(stem + "out").tensors.at("out"))) {
    state.SkipWithError("the program failed, or gave wrong bits");
  }
  fs::remove(stem + "in");
  fs::remove(stem + "out");
  return seconds;
}

void UseThreads(int threads) {
  omp_set_num_threads(threads);
  openblas_set_num_threads(threads);
}

// OpenBLAS may not know the processor, or the environment may hold it back.
bool PeerHasNarrowerVectors() {
  const std::string core = openblas_get_corename();
  const bool avx3 = core == "SkylakeX" || core == "Cooperlake" || core == "SapphireRapids";
  const bool avx2 = avx3 || core == "Haswell" || core == "Zen";
  const std::string ours = SimdTargetInUse();
  return ours.starts_with("avx3") ? !avx3 : ours == "avx2" && !avx2;
}

// The counters are the speeds on all threads relative to those on one.
void MeasureScaling(benchmark::State& state, const GenerateOptions& options,
                    const std::vector<std::string>& units) {
  const Case input = Generate(options);
  const std::function<void()> peer = BlasProducts(Resolve(input), false);
  const int threads = ThreadCount();
  const auto speed_up = [&](const std::function<double()>& seconds) {
    UseThreads(1);
    const double alone = seconds();
    UseThreads(threads);
    return alone / seconds();
  };
  for ([[maybe_unused]] auto iteration : state) {
    state.counters["SGEMM"] = speed_up([&] { return Seconds(peer); });
    state.SetIterationTime(Seconds(peer));
    for (const std::string& unit : units)
      state.counters[unit] = speed_up([&] { return EmulationSeconds(state, input, unit); });
  }
  state.SetLabel("x the speed on one thread");
}

// One set of inputs on several units. The counters are speeds relative to the peer.
template <auto OurSeconds>
void Measure(benchmark::State& state, const GenerateOptions& options,
             const std::vector<std::string>& units) {
  const Case input = Generate(options);
  const bool doubles = options.profile == "outliers";
  const std::function<void()> products = BlasProducts(Resolve(input), doubles);
  for ([[maybe_unused]] auto iteration : state) {
    // The peer runs before and after, so that a busy spell of the host cannot flatter us.
    double peer = Seconds(products);
    for (const std::string& unit : units) state.counters[unit] = OurSeconds(state, input, unit);
    peer = std::min(peer, Seconds(products));
    state.SetIterationTime(peer);
    for (const std::string& unit : units) state.counters[unit] = peer / state.counters[unit];
  }
  state.SetLabel(fmt::format("x the speed of {}", doubles          ? "DGEMM"
                                                  : options.n == 1 ? "SGEMV"
                                                                   : "SGEMM"));
}

// Inputs that the fastest kernels give up: an infinity in each row of A or, where the operands have
// scales, e8m0 codes from 0 to 254. The counters are times relative to those on ordinary inputs.
void MeasureCliff(benchmark::State& state, const GenerateOptions& options,
                  const std::vector<std::string>& units) {
  const Case usual = Generate(options);
  Case hard = usual;
  std::mt19937 random(1);
  for (auto& [name, tensor] : hard.tensors) {
    const NewTensor copy(tensor.dtype, tensor.shape);
    std::ranges::copy(tensor.bytes(), copy.data);
    for (int64_t i = 0; name.starts_with("sf") && i < tensor.items(); ++i)
      copy.data[i] = random() % 255;
    for (int64_t row = 0; name == "a" && !usual.tensors.contains("sfa") && row < options.m; ++row) {
      StoreItem(copy.data + (row * options.k + random() % options.k) * tensor.item_bytes(),
                tensor.item_bytes(), OverflowCode(Info(tensor.dtype).format.value(), false));
    }
    tensor = copy.tensor;
  }
  for ([[maybe_unused]] auto iteration : state) {
    for (const std::string& unit : units) {
      const double seconds = EmulationSeconds(state, usual, unit);
      state.counters[unit] = EmulationSeconds(state, hard, unit) / seconds;
      if (unit == units.front()) state.SetIterationTime(seconds);
    }
  }
  state.SetLabel("x the time on ordinary inputs");
}

void Register(const std::string& work, const std::vector<Shape>& shapes, const Metadata& settings,
              const std::vector<std::string>& profiles, const std::vector<std::string>& units,
              decltype(&MeasureScaling) measure = Measure<EmulationSeconds>) {
  for (const std::string& profile : profiles) {
    for (const Shape& shape : shapes) {
      const GenerateOptions options = {
          shape.size() > 3 ? shape[3] : 1, shape[0],          shape[1], shape[2], profile, 1,
          work.ends_with("dual"),          Settings(settings)};
      const std::string name = fmt::format("{}/{}/{}x{}x{}x{}", work, profile, options.batch,
                                           options.m, options.n, options.k);
      benchmark::RegisterBenchmark(name.c_str(), measure, options, units)
          ->Iterations(1)
          ->UseManualTime()
          ->Unit(benchmark::kMillisecond);
    }
  }
}

void RegisterAll() {
  const std::vector<Shape> gemm = {{128, 7168, 16384}, {128, 4096, 7168}, {128, 7168, 2048}};
  const std::vector<Shape> dual = {
      {256, 4096, 7168}, {512, 4096, 7168}, {256, 3072, 4096}, {512, 3072, 7168}};
  const std::vector<Shape> gemv = {{7168, 1, 16384, 1}, {4096, 1, 7168, 8}, {7168, 1, 2048, 4}};
  const std::vector<std::string> fp4_units = {"blackwell", "exact"};
  const std::vector<std::string> all = {"gaussian", "leaderboard", "outliers"};
  const Metadata nvfp4 = {
      {"out_dtype", "f16"}, {"sfa_layout", "blocked_128x4"}, {"sfb_layout", "blocked_128x4"}};
  const Metadata mxfp4 = {{"out_dtype", "bf16"}, {"a_format", "mxfp4"}};
  const Metadata preshuffled = {{"out_dtype", "bf16"},
                                {"a_recipe", "mx_aiter_even"},
                                {"b_layout", "aiter_data_16x16"},
                                {"sfb_layout", "aiter_scale"}};
  const std::vector<Shape> large = {{1024, 4096, 7168}};
  Register("call_nvfp4", large, {}, {"gaussian"}, fp4_units);
  Register("call_mxfp4", large, {{"a_format", "mxfp4"}}, {"gaussian"}, fp4_units);
  Register("process_nvfp4", large, {}, {"gaussian"}, fp4_units, Measure<ProcessSeconds>);
  Register("process_mxfp4", large, {{"a_format", "mxfp4"}}, {"gaussian"}, fp4_units,
           Measure<ProcessSeconds>);
  Register("scaling_nvfp4", large, {}, {"gaussian"}, fp4_units, MeasureScaling);
  Register("scaling_f16", large, {{"a_format", "f16"}}, {"gaussian"}, {"hopper"}, MeasureScaling);
  Register("nvfp4_gemm", gemm, nvfp4, all, fp4_units);
  Register("nvfp4_dual", dual, nvfp4, all, fp4_units);
  Register("mxfp4_gemm", gemm, mxfp4, {"gaussian", "outliers"}, fp4_units);
  Register("mxfp4_dual", dual, mxfp4, {"gaussian", "outliers"}, fp4_units);
  Register("mxfp4_quantize_a", {{256, 3072, 1536}}, preshuffled, {"leaderboard", "outliers"},
           fp4_units);
  Register("nvfp4_gemv", gemv, nvfp4, {"gaussian", "leaderboard"}, fp4_units);
  Register("f16", {{2048, 3072, 2048}},
           {{"a_format", "f16"}, {"b_layout", "transposed"}, {"out_dtype", "f16"}},
           {"gaussian", "leaderboard"}, {"hopper", "ada"});
  for (const std::string format : {"mxfp4", "mxfp8_e4m3", "bf16", "e5m2"}) {
    Register("cliff_" + format, {{512, 1024, 4096}}, {{"a_format", format}}, {"gaussian"},
             {"blackwell", "exact", "hopper", "rdna4"}, MeasureCliff);
  }
  Register("other", {{512, 1024, 2048}}, {{"a_format", "bf16"}}, {"gaussian"},
           {"hopper", "exact", "fp32", "cdna3"});
  Register("other_fp8", {{512, 1024, 2048}}, {{"a_format", "e4m3"}}, {"gaussian"},
           {"hopper", "blackwell", "hopper_mma"});
  Register("other_nvfp4", {{512, 1024, 2048}}, {}, {"gaussian", "adversarial"},
           {"blackwell", "exact", "hopper"});
}

}  // namespace
}  // namespace fpemu

// FPEMU_SIMD=avx2 keeps the engine off AVX-512, as it does the program.
int main(int argc, char** argv) {
  if (const char* simd = std::getenv("FPEMU_SIMD")) fpemu::LimitSimdTarget(simd);
  if (fpemu::PeerHasNarrowerVectors()) {
    benchmark::AddCustomContext("WARNING",
                                "OpenBLAS uses narrower vectors than fpemu, and is an easy peer. "
                                "Set OPENBLAS_CORETYPE to SkylakeX for AVX-512, Haswell for AVX2.");
  }
  fpemu::UseThreads(fpemu::ThreadCount());
  benchmark::AddCustomContext("time",
                              "the peer's; each unit's figure is its speed relative to that");
  benchmark::AddCustomContext("threads", std::to_string(fpemu::ThreadCount()));
  benchmark::AddCustomContext("SIMD", fpemu::SimdTargetInUse());
  benchmark::AddCustomContext("OpenBLAS", openblas_get_config());
  benchmark::Initialize(&argc, argv);
  fpemu::RegisterAll();
  benchmark::RunSpecifiedBenchmarks();
}
