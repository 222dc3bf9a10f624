// The production kernels and the engine, beside cuBLAS on operands that are widened already. Each
// time is the median of 25 runs with L2 cleared, and each output is compared in full with the
// CPU's. FPEMU_BENCH_SCHEDULES=1 also times every schedule, and FPEMU_BENCH_DIRTY_L2=1 clears L2 by
// writing.
#include <benchmark/benchmark.h>
#include <cublas_v2.h>

#include <algorithm>
#include <cstdlib>

#include "fpemu/emu/generate.h"
#include "fpemu/emu/row_reader.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/parallel.h"
#include "kernels/schedule.h"

namespace fpemu::cuda {
namespace {

using Memory = std::shared_ptr<uint8_t>;

void CheckBlas(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) Fail("cuBLAS failed: {}", cublasGetStatusString(status));
}

cublasHandle_t NewBlas(cublasPointerMode_t mode) {
  cublasHandle_t handle = nullptr;
  CheckBlas(cublasCreate(&handle));
  CheckBlas(cublasSetPointerMode(handle, mode));
  return handle;
}

// Reading leaves clean lines. Writing, as triton.testing.do_bench does, leaves dirty ones, which
// the timed work has to flush.
void ClearL2() {
  constexpr int kFloats = 1 << 26;
  static cublasHandle_t blas = NewBlas(CUBLAS_POINTER_MODE_DEVICE);
  static const Memory memory = Allocate(int64_t{4} * (kFloats + 1));
  auto* floats = reinterpret_cast<float*>(memory.get());
  if (std::getenv("FPEMU_BENCH_DIRTY_L2") != nullptr) {
    return Check(cudaMemsetAsync(floats, 0, int64_t{4} * kFloats), "clearing L2");
  }
  CheckBlas(cublasSasum(blas, kFloats, floats, 1, floats + kFloats));
}

double Microseconds(const std::function<void()>& work) {
  constexpr int kRuns = 25;
  work();
  std::vector<cudaEvent_t> events(size_t{2} * kRuns);
  for (cudaEvent_t& event : events) Check(cudaEventCreate(&event), "timing");
  for (int run = 0; run < kRuns; ++run) {
    ClearL2();
    cudaEventRecord(events[2 * run]);
    work();
    cudaEventRecord(events[2 * run + 1]);
  }
  Check(cudaDeviceSynchronize(), "timing");
  std::vector<float> times(kRuns);
  for (int run = 0; run < kRuns; ++run) {
    cudaEventElapsedTime(&times[run], events[2 * run], events[2 * run + 1]);
  }
  for (cudaEvent_t event : events) cudaEventDestroy(event);
  std::ranges::sort(times);
  return 1000.0 * times[kRuns / 2];
}

// Read plus written, in bytes a microsecond.
double CopyRate() {
  constexpr int64_t kBytes = 1 << 30;
  static const double rate = [] {
    const Memory memory = Allocate(2 * kBytes);
    return 2 * kBytes / Microseconds([&] {
             cudaMemcpyAsync(memory.get(), memory.get() + kBytes, kBytes, cudaMemcpyDeviceToDevice);
           });
  }();
  return rate;
}

// The operands one above the other in each batch, as bf16 (uint16_t) or double.
template <typename T>
Memory Widened(const Problem& problem, const std::vector<Operand>& operands, int64_t rows) {
  const int64_t count = std::ssize(operands);
  std::vector<T> values(problem.batch * count * rows * problem.k);
  for (int64_t i = 0; i < count; ++i) {
    const RowReader reader(operands[i], {operands[i].format}, problem.k);
    const int fraction_bits = reader.reading().fraction_bits();
    ParallelFor(problem.batch * rows, [&](int64_t r, int /*thread*/) {
      T* to = &values[((r / rows * count + i) * rows + r % rows) * problem.k];
      for (const Unpacked& factor : reader.Read(r / rows, r % rows)) {
        const double value = ValueOf(factor, fraction_bits);
        *to++ = sizeof(T) == 8 ? value : std::bit_cast<uint32_t>(static_cast<float>(value)) >> 16;
      }
    });
  }
  Memory memory = Allocate(values.size() * sizeof(T));
  Check(cudaMemcpy(memory.get(), values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice),
        "copying an operand");
  return memory;
}

// With CUDA_R_16F, on the problem's own bytes, where B is K x N.
double BlasMicroseconds(const Problem& problem, const Problem& on_device, cudaDataType type) {
  static cublasHandle_t blas = NewBlas(CUBLAS_POINTER_MODE_HOST);
  const bool doubles = type == CUDA_R_64F;
  const bool halves = type == CUDA_R_16F;
  std::vector<Operand> bs = {problem.branches.front().b};
  if (problem.dual()) bs.push_back(problem.branches.back().b);
  const auto widened = doubles ? Widened<double> : Widened<uint16_t>;
  const Memory wide_a = halves ? nullptr : widened(problem, {problem.a}, problem.m);
  const Memory wide_b = halves ? nullptr : widened(problem, bs, problem.n);
  const void* a = halves ? on_device.a.codes.tensor.data : wide_a.get();
  const void* b = halves ? on_device.branches[0].b.codes.tensor.data : wide_b.get();
  const int64_t m = problem.m;
  const int64_t n = problem.n * std::ssize(bs);
  const int64_t k = problem.k;
  const Memory out = Allocate(problem.batch * m * n * 8);
  const double scalars64[] = {1, 0};
  const float scalars32[] = {1, 0};
  const auto scalar = [&](int i) {
    return doubles ? static_cast<const void*>(scalars64 + i) : scalars32 + i;
  };
  return Microseconds([&] {
    CheckBlas(cublasGemmStridedBatchedEx(
        blas, halves ? CUBLAS_OP_N : CUBLAS_OP_T, CUBLAS_OP_N, n, m, k, scalar(0), b, type,
        halves ? n : k, n * k, a, type, k, m * k, scalar(1), out.get(), type, n, m * n,
        problem.batch, doubles ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  });
}

bool all_right = true;

void Measure(benchmark::State& state, const GenerateOptions& options, cudaDataType peer_type) {
  const Case input = Generate(options);
  const Problem problem = Resolve(input);
  const KernelProblem source = ResolveForKernel(input);
  const Problem on_device = Upload(source.problem);
  const Memory out = Allocate(problem.outputs() * 4);
  // `launch` returns the arithmetic that it followed.
  const auto timed = [&](const std::function<Arithmetic()>& launch) {
    Check(cudaMemset(out.get(), 0xFF, problem.outputs() * 4), "poisoning the output");
    const Arithmetic arithmetic = launch();
    const Tensor first = Download(problem, out.get(), nullptr);
    const double time = Microseconds(launch);
    const Tensor expected = Emulate(problem, arithmetic, *MakeCpuEngine());
    for (const Tensor& got : {first, Download(problem, out.get(), nullptr)}) {
      if (std::ranges::equal(got.bytes(), expected.bytes())) continue;
      state.SkipWithError("wrong bits");
      all_right = false;
    }
    return time;
  };
  const auto kernel = [&](bool portable) {
    return timed([&] {
      return LaunchKernel(on_device, out.get(), nullptr, {portable}, source.a_recipe).arithmetic;
    });
  };
  const auto engine = [&, arithmetic = ArithmeticOf(input)] {
    LaunchEmulation(on_device, arithmetic, out.get(), nullptr);
    return arithmetic;
  };
  const bool emulates = input.settings.Has(key::kUnit);
  for ([[maybe_unused]] auto iteration : state) {
    const double peer = BlasMicroseconds(problem, on_device, peer_type);
    const double time = emulates ? timed(engine) : kernel(false);
    state.SetIterationTime(time * 1e-6);
    state.counters["cublas_us"] = peer;
    state.counters["time_ratio"] = time / peer;
    if (emulates) continue;
    if (problem.n == 1) {
      const double bytes = problem.batch * problem.m * problem.k * (0.5 + 1.0 / 16);
      state.counters["copy_share"] = bytes / time / CopyRate();
    } else {
      state.counters["portable_us"] = kernel(true);
    }
  }
  if (emulates) return;
  const Operands operands = OperandsOf(source.problem, source.a_recipe);
  state.SetLabel(NameOf(ChooseSchedule(problem, operands, CurrentCard(), {})));
  if (std::getenv("FPEMU_BENCH_SCHEDULES") == nullptr) return;
  for (const Schedule& schedule : AllSchedules(problem, operands, CurrentCard())) {
    fmt::print("{}: {:.1f}; ", NameOf(schedule), Microseconds([&] {
                 LaunchScheduled(on_device, out.get(), nullptr, schedule, source.a_recipe);
               }));
  }
  fmt::print("\n");
}

// Shapes are L, M, N and K.
void Register(const std::string& work, const std::vector<Shape>& shapes, const Metadata& settings,
              const std::string& profile = "gaussian", cudaDataType peer_type = CUDA_R_16BF) {
  for (const Shape& s : shapes) {
    const GenerateOptions options = {s[0],    s[1], s[2],           s[3],
                                     profile, 1,    work == "dual", Settings(settings)};
    const std::string name =
        fmt::format("{}/{}/{}x{}x{}x{}", work, profile, s[0], s[1], s[2], s[3]);
    benchmark::RegisterBenchmark(name.c_str(), Measure, options, peer_type)
        ->Iterations(1)
        ->UseManualTime()
        ->Unit(benchmark::kMicrosecond);
  }
}

void RegisterAll() {
  const std::vector<Shape> gemv = {{1, 7168, 1, 16384}, {8, 4096, 1, 7168}, {4, 7168, 1, 2048}};
  const Metadata nvfp4 = {
      {"out_dtype", "f16"}, {"sfa_layout", "blocked_128x4"}, {"sfb_layout", "blocked_128x4"}};
  Register("gemv", gemv, {{"out_dtype", "f16"}});
  Register("gemv_swizzled", gemv, nvfp4);
  Register("gemm", {{1, 128, 7168, 16384}, {1, 128, 4096, 7168}, {1, 128, 7168, 2048}}, nvfp4);
  Register("gemm", {{1, 16, 7168, 16384}, {1, 16, 4096, 7168}, {1, 16, 7168, 2048}}, nvfp4);
  Register("dual",
           {{1, 256, 4096, 7168}, {1, 512, 4096, 7168}, {1, 256, 3072, 4096}, {1, 512, 3072, 7168}},
           nvfp4);
  Register("mxfp4",
           {{1, 4, 2880, 512},
            {1, 16, 2112, 7168},
            {1, 32, 4096, 512},
            {1, 32, 2880, 512},
            {1, 64, 7168, 2048},
            {1, 256, 3072, 1536}},
           {{"out_dtype", "bf16"},
            {"a_recipe", "mx_aiter_even"},
            {"b_layout", "aiter_data_16x16"},
            {"sfb_layout", "aiter_scale"}});
  std::vector<Shape> matmul = {{1, 2048, 3072, 2048}, {1, 4096, 5120, 4096}};
  for (int64_t side = 128; side <= 2048; side *= 2) matmul.push_back({1, side, side, side});
  Register("f16", matmul, {{"out_dtype", "f16"}, {"a_format", "f16"}, {"b_layout", "transposed"}},
           "leaderboard", CUDA_R_16F);
  for (const std::string format : {"nvfp4", "mxfp4"}) {
    const Metadata settings = {{"out_dtype", "bf16"}, {"a_format", format}, {"unit", "blackwell"}};
    Register("engine_" + format, {{1, 4096, 4096, 4096}}, settings);
    Register("engine_" + format, {{1, 4096, 4096, 4096}}, settings, "outliers", CUDA_R_64F);
  }
  for (const std::string unit : {"exact", "hopper"}) {
    Register("engine_" + unit, {{1, 1024, 1024, 4096}}, {{"unit", unit}});
  }
}

}  // namespace
}  // namespace fpemu::cuda

int main(int argc, char** argv) {
  try {
    benchmark::AddCustomContext("GPU", NameOf(fpemu::cuda::CurrentCard()));
  } catch (const fpemu::Error& error) {
    fmt::print("Skipped: {}\n", error.what());
    return 0;
  }
  benchmark::Initialize(&argc, argv);
  fpemu::cuda::RegisterAll();
  benchmark::RunSpecifiedBenchmarks();
  return fpemu::cuda::all_right ? 0 : 1;
}
