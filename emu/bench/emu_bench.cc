// The CPU engine, from packed codes to the output tensor, beside OpenBLAS on operands that are
// widened already. Each figure is the best of several runs.
#include <benchmark/benchmark.h>
#include <cblas.h>
#include <fmt/core.h>
#include <hwy/targets.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <thread>

#include "fpemu/emu/engine.h"
#include "fpemu/emu/generate.h"
#include "fpemu/emu/parallel.h"
#include "fpemu/emu/row_reader.h"

namespace fpemu {
namespace {

double BestSeconds(const std::function<void()>& work) {
  using Clock = std::chrono::steady_clock;
  // The other library's threads spin for a while after their last job.
  std::this_thread::sleep_for(std::chrono::milliseconds(60));
  double best = 1e9;
  double total = 0;
  for (int run = 0; run < 3 || (total < 0.3 && run < 30); ++run) {
    const Clock::time_point start = Clock::now();
    work();
    const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
    best = std::min(best, seconds);
    total += seconds;
  }
  return best;
}

template <typename T>
std::vector<T> Widened(const Problem& problem, const Operand& operand, int64_t rows) {
  const RowReader reader(operand, {operand.format}, problem.k);
  const int fraction_bits = reader.reading().fraction_bits();
  std::vector<T> values(problem.batch * rows * problem.k);
  ParallelFor(problem.batch * rows, [&](int64_t r, int /*thread*/) {
    std::ranges::transform(
        reader.Read(r / rows, r % rows), values.begin() + r * problem.k,
        [&](const Unpacked& x) { return static_cast<T>(ValueOf(x, fraction_bits)); });
  });
  return values;
}

template <typename T>
double BlasSeconds(const Problem& problem) {
  const auto m = static_cast<int>(problem.m);
  const auto n = static_cast<int>(problem.n);
  const auto k = static_cast<int>(problem.k);
  const std::vector<T> a = Widened<T>(problem, problem.a, m);
  std::vector<std::vector<T>> bs;
  for (const Branch& branch : problem.branches) bs.push_back(Widened<T>(problem, branch.b, n));
  std::vector<T> out(problem.m * n);
  return BestSeconds([&] {
    for (int64_t l = 0; l < problem.batch; ++l) {
      for (const std::vector<T>& b : bs) {
        const T* x = a.data() + l * m * k;
        const T* y = b.data() + l * n * k;
        if constexpr (std::is_same_v<T, double>) {
          cblas_dgemm(CblasRowMajor, CblasNoTrans, CblasTrans, m, n, k, 1, x, k, y, k, 0,
                      out.data(), n);
        } else if (n == 1) {
          cblas_sgemv(CblasRowMajor, CblasNoTrans, m, k, 1, x, k, y, 1, 0, out.data(), 1);
        } else {
          cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, m, n, k, 1, x, k, y, k, 0,
                      out.data(), n);
        }
      }
    }
  });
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

// One set of inputs on several units. The counters are speeds relative to the peer.
void Measure(benchmark::State& state, const GenerateOptions& options,
             const std::vector<std::string>& units) {
  Case input = Generate(options);
  const bool doubles = options.profile == "outliers";
  const double peer =
      doubles ? BlasSeconds<double>(Resolve(input)) : BlasSeconds<float>(Resolve(input));
  for ([[maybe_unused]] auto iteration : state) {
    state.SetIterationTime(peer);
    for (const std::string& unit : units) {
      const Arithmetic arithmetic = ArithmeticOf({{}, Settings({{"unit", unit}})});
      Tensor out;
      const double seconds =
          BestSeconds([&] { out = Emulate(Resolve(input), arithmetic, *MakeCpuEngine()); });
      if (!AgreesWithReference(Resolve(input), arithmetic, out)) state.SkipWithError("wrong bits");
      state.counters[unit] = peer / seconds;
    }
  }
  state.SetLabel(fmt::format("x the speed of {}", doubles          ? "DGEMM"
                                                  : options.n == 1 ? "SGEMV"
                                                                   : "SGEMM"));
}

void Register(const std::string& work, const std::vector<Shape>& shapes, const Metadata& settings,
              const std::vector<std::string>& profiles, const std::vector<std::string>& units) {
  for (const std::string& profile : profiles) {
    for (const Shape& shape : shapes) {
      const GenerateOptions options = {
          shape.size() > 3 ? shape[3] : 1, shape[0],          shape[1], shape[2], profile, 1,
          work.ends_with("dual"),          Settings(settings)};
      const std::string name = fmt::format("{}/{}/{}x{}x{}x{}", work, profile, options.batch,
                                           options.m, options.n, options.k);
      benchmark::RegisterBenchmark(name.c_str(), Measure, options, units)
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
  Register("nvfp4_gemm", gemm, nvfp4, all, fp4_units);
  Register("nvfp4_dual", dual, nvfp4, all, fp4_units);
  Register("mxfp4_gemm", gemm, mxfp4, {"gaussian", "outliers"}, fp4_units);
  Register("mxfp4_dual", dual, mxfp4, {"gaussian", "outliers"}, fp4_units);
  Register("mxfp4_quantize_a", {{256, 3072, 1536}}, preshuffled, {"leaderboard", "outliers"},
           fp4_units);
  Register("nvfp4_gemv", gemv, nvfp4, {"gaussian", "leaderboard"}, fp4_units);
  Register("f16", {{2048, 3072, 2048}},
           {{"a_format", "f16"}, {"b_layout", "transposed"}, {"out_dtype", "f16"}}, {"leaderboard"},
           {"hopper", "ada"});
  Register("other", {{512, 1024, 2048}}, {{"a_format", "bf16"}}, {"gaussian"},
           {"exact", "fp32", "cdna3"});
  Register("other_fp8", {{512, 1024, 2048}}, {{"a_format", "e4m3"}}, {"gaussian"},
           {"hopper", "blackwell", "hopper_mma"});
  Register("other_nvfp4", {{512, 1024, 2048}}, {}, {"gaussian", "adversarial"},
           {"blackwell", "exact", "hopper"});
}

}  // namespace
}  // namespace fpemu

// FPEMU_BENCH_AVX2=1 keeps the engine off AVX-512.
int main(int argc, char** argv) {
  if (std::getenv("FPEMU_BENCH_AVX2") != nullptr) hwy::DisableTargets(HWY_AVX2 - 1);
  const int64_t targets = hwy::SupportedTargets();
  openblas_set_num_threads(fpemu::ThreadCount());
  benchmark::AddCustomContext("time",
                              "the peer's; each unit's figure is its speed relative to that");
  benchmark::AddCustomContext("threads", std::to_string(fpemu::ThreadCount()));
  benchmark::AddCustomContext("SIMD", hwy::TargetName(targets & -targets));
  benchmark::AddCustomContext("OpenBLAS", openblas_get_config());
  benchmark::Initialize(&argc, argv);
  fpemu::RegisterAll();
  benchmark::RunSpecifiedBenchmarks();
}
