// Vulkan beside CUDA on one card, and sharing beside copying. Kernels run back to back on copies of
// their inputs that together overflow L2, and each time is the median of five such batches. Every
// Vulkan output is compared in full with the CPU's.
#include <benchmark/benchmark.h>
#include <cublas_v2.h>

#include <algorithm>
#include <chrono>
#include <deque>

#include "../../cuda/src/runtime.h"
#include "../src/cross_checker.h"
#include "fpemu/emu/generate.h"
#include "fpemu/formats/error.h"

namespace fpemu {
namespace {

using cuda::Check;

DevicePair* devices = nullptr;
bool all_right = true;

void Require(benchmark::State& state, bool right) {
  if (!right) state.SkipWithError("wrong bits");
  all_right = all_right && right;
}

double Median(const std::function<double()>& measure) {
  std::array<double, 6> times = {};
  for (double& time : times) time = measure();
  std::sort(times.begin() + 1, times.end());  // the first warms up
  return times[3];
}

double HostMicroseconds(const std::function<void()>& work) {
  return Median([&] {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
        .count();
  });
}

// The card is kept busy while the work is queued, so that CUDA's launches cost it nothing.
double CudaMicroseconds(const std::function<void()>& work) {
  constexpr int64_t kBusyBytes = int64_t{1} << 30;
  const auto busy = cuda::Allocate(kBusyBytes);
  std::array<cudaEvent_t, 2> events = {};
  for (cudaEvent_t& event : events) Check(cudaEventCreate(&event), "timing");
  const double time = Median([&] {
    for (int i = 0; i < 8; ++i) cudaMemsetAsync(busy.get(), 0, kBusyBytes);
    cudaEventRecord(events[0]);
    work();
    cudaEventRecord(events[1]);
    Check(cudaEventSynchronize(events[1]), "timing");
    float milliseconds = 0;
    cudaEventElapsedTime(&milliseconds, events[0], events[1]);
    return 1000.0 * milliseconds;
  });
  for (cudaEvent_t event : events) cudaEventDestroy(event);
  return time;
}

struct Batch {
  int copies = 1;
  int launches = 1;
};

Batch BatchFor(const Problem& problem) {
  const int64_t bytes = problem.batch * (problem.m + problem.n) * problem.k / 2;
  return {static_cast<int>(std::clamp<int64_t>((256 << 20) / bytes, 2, 16)),
          problem.n == 1 ? 96 : 4};
}

// From the first command until the host has the end of the last.
double VulkanMicroseconds(benchmark::State& state, const Case& input, const vulkan::Task& task) {
  const Problem& problem = task.problem;
  const Window all = WholeOutput(problem);
  const Batch batch = BatchFor(problem);
  const Tensor expected = Emulate(Resolve(input), task.arithmetic, *MakeCpuEngine());
  vulkan::Arena arena(devices->context());
  std::vector<uint8_t> codes(expected.byte_count(), 0xFF);
  const uint64_t out = arena.Upload(codes);
  std::deque<vulkan::Job> jobs;
  for (int i = 0; i < batch.copies; ++i) {
    jobs.emplace_back(
        arena, vulkan::Task{vulkan::Upload(arena, problem, all), task.arithmetic, task.a_recipe},
        all, vulkan::MatrixAt(out, expected.dtype, problem.out_placement));
  }
  const double time = HostMicroseconds([&] {
    for (int i = 0; i < batch.launches; ++i) {
      vulkan::Job& job = jobs[i % batch.copies];
      job.Launch();
      if (problem.n > 1 || i + 1 == batch.launches) job.Complete();
    }
  });
  arena.Download(out, codes);
  Require(state, std::ranges::equal(codes, expected.bytes()));
  return time / batch.launches;
}

double CudaKernelMicroseconds(const Case& input) {
  const cuda::KernelProblem source = cuda::ResolveForKernel(input);
  const Batch batch = BatchFor(source.problem);
  std::vector<Problem> copies(batch.copies);
  for (Problem& copy : copies) copy = cuda::Upload(source.problem);
  const auto out = cuda::Allocate(4 * source.problem.outputs());
  return CudaMicroseconds([&] {
           for (int i = 0; i < batch.launches; ++i) {
             cuda::LaunchKernel(copies[i % batch.copies], out.get(), nullptr, {}, source.a_recipe);
           }
         }) /
         batch.launches;
}

// On Gaussian f32 operands of the problem's size.
double BlasMicroseconds(const Problem& problem) {
  const auto m = static_cast<int>(problem.m);
  const auto n = static_cast<int>(problem.n);
  const auto k = static_cast<int>(problem.k);
  const Problem wide = cuda::Upload(
      Resolve(Generate({.m = m, .n = n, .k = k, .settings = Settings().Set("a_format", "f32")})));
  const auto floats = [](const Operand& operand) {
    return reinterpret_cast<const float*>(operand.codes.tensor.data);
  };
  const auto out = cuda::Allocate(4 * problem.outputs());
  cublasHandle_t blas = nullptr;
  if (cublasCreate(&blas) != CUBLAS_STATUS_SUCCESS) Fail("cuBLAS did not start");
  const float one = 1;
  const float zero = 0;
  const double time = CudaMicroseconds([&] {
    if (cublasSgemm(blas, CUBLAS_OP_T, CUBLAS_OP_N, n, m, k, &one, floats(wide.branches[0].b), k,
                    floats(wide.a), k, &zero, reinterpret_cast<float*>(out.get()),
                    n) != CUBLAS_STATUS_SUCCESS) {
      Fail("cuBLAS failed");
    }
  });
  cublasDestroy(blas);
  return time;
}

void Report(benchmark::State& state, double time, const char* peer, double peer_time) {
  for ([[maybe_unused]] auto iteration : state) state.SetIterationTime(time * 1e-6);
  state.counters[peer] = peer_time;
  state.counters["time_ratio"] = time / peer_time;
}

void Engine(benchmark::State& state, const GenerateOptions& options) {
  const Case input = Generate(options);
  const Problem problem = Resolve(input);
  Report(state, VulkanMicroseconds(state, input, {problem, ArithmeticOf(input)}), "cublas_fp32_us",
         BlasMicroseconds(problem));
}

void Kernel(benchmark::State& state, const GenerateOptions& options) {
  const Case input = Generate(options);
  Report(state, VulkanMicroseconds(state, input, vulkan::KernelFor(input).task), "cuda_us",
         CudaKernelMicroseconds(input));
}

// Shared, and then through the host.
void BothWays(benchmark::State& state, const std::function<double(DevicePair&)>& measure) {
  DevicePair copying({.through_host = true});
  const double shared = measure(*devices);
  Report(state, shared, "through_host_us", measure(copying));
}

// To Vulkan and back, until CUDA can go on.
void RoundTrip(benchmark::State& state, int64_t bytes) {
  BothWays(state, [&](DevicePair& pair) {
    SharedBuffer buffer(pair, bytes);
    return HostMicroseconds([&] {
      for (const GpuApi api : {GpuApi::kVulkan, GpuApi::kCuda}) buffer.HandTo(api);
      Check(cudaStreamSynchronize(nullptr), "timing");
    });
  });
}

// A kernel and its check, until the host has the summary.
void KernelAndCheck(benchmark::State& state, const GenerateOptions& options, GpuApi api) {
  const Case input = Generate(options);
  BothWays(state, [&](DevicePair& pair) {
    CrossChecker cross(pair, input, api);
    return HostMicroseconds([&] {
      cross.RunKernel();
      Require(state, cross.Check().mismatches == 0);
    });
  });
}

template <typename... Args>
void Register(const std::string& name, const Args&... args) {
  benchmark::RegisterBenchmark(name.c_str(), args...)
      ->Iterations(1)
      ->UseManualTime()
      ->Unit(benchmark::kMicrosecond);
}

// The shape is L, M, N and K.
template <typename Measure, typename... Args>
void RegisterCase(const std::string& work, Measure measure, const Shape& s,
                  const Metadata& settings, const std::string& profile = "gaussian",
                  const Args&... args) {
  Register(fmt::format("{}/{}/{}x{}x{}x{}", work, profile, s[0], s[1], s[2], s[3]), measure,
           GenerateOptions{s[0], s[1], s[2], s[3], profile, 1, work == "dual", Settings(settings)},
           args...);
}

void RegisterAll() {
  const Shape cube = {1, 4096, 4096, 4096};
  for (const std::string format : {"nvfp4", "mxfp4"}) {
    for (const char* profile : {"gaussian", "outliers"}) {
      RegisterCase("blackwell_" + format, Engine, cube,
                   {{"unit", "blackwell"}, {"a_format", format}}, profile);
    }
  }
  const Shape small = {1, 1024, 1024, 4096};
  RegisterCase("blackwell_nvfp4", Engine, small, {{"unit", "blackwell"}}, "adversarial");
  for (const std::string unit : {"hopper", "exact"})
    RegisterCase(unit + "_f16", Engine, small, {{"unit", unit}, {"a_format", "f16"}});

  const Metadata nvfp4 = {
      {"out_dtype", "f16"}, {"sfa_layout", "blocked_128x4"}, {"sfb_layout", "blocked_128x4"}};
  const std::vector<Shape> gemv = {{1, 7168, 1, 16384}, {8, 4096, 1, 7168}, {4, 7168, 1, 2048}};
  for (const Shape& shape : gemv) {
    RegisterCase("gemv", Kernel, shape, {{"out_dtype", "f16"}});
    RegisterCase("gemv_swizzled", Kernel, shape, nvfp4);
  }
  RegisterCase("gemm", Kernel, {1, 128, 7168, 16384}, nvfp4);
  RegisterCase("dual", Kernel, {1, 512, 4096, 7168}, nvfp4);
  RegisterCase("mxfp4", Kernel, {1, 256, 3072, 1536},
               {{"out_dtype", "bf16"},
                {"a_recipe", "mx_aiter_even"},
                {"b_layout", "aiter_data_16x16"},
                {"sfb_layout", "aiter_scale"}});
  RegisterCase("f16", Kernel, {1, 2048, 3072, 2048},
               {{"out_dtype", "f16"}, {"a_format", "f16"}, {"b_layout", "transposed"}});

  for (const int64_t mebibytes : {1, 64})
    Register(fmt::format("round_trip/{}MiB", mebibytes), RoundTrip, mebibytes << 20);
  RegisterCase("cuda_checked_by_vulkan", KernelAndCheck, gemv[0], nvfp4, "gaussian", GpuApi::kCuda);
  RegisterCase("vulkan_checked_by_cuda", KernelAndCheck, gemv[0], nvfp4, "gaussian",
               GpuApi::kVulkan);
}

}  // namespace
}  // namespace fpemu

int main(int argc, char** argv) {
  std::optional<fpemu::DevicePair> devices;
  try {
    fpemu::devices = &devices.emplace();
    if (!devices->copy_reason().empty()) fpemu::Fail("{}", devices->copy_reason());
  } catch (const fpemu::Error& error) {
    fmt::print("Skipped: {}\n", error.what());
    return 0;
  }
  benchmark::AddCustomContext("GPU", devices->context().adapter().name);
  benchmark::Initialize(&argc, argv);
  fpemu::RegisterAll();
  benchmark::RunSpecifiedBenchmarks();
  return fpemu::all_right ? 0 : 1;
}
