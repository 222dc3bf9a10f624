// What `verify` costs beside one emulation, what a diagnosis costs beside a passing `verify`, and
// how much memory either takes. Each time is the best of three runs.
#include <benchmark/benchmark.h>
#include <fmt/format.h>
#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <fstream>
#include <numeric>
#include <random>

#include "fpemu/emu/generate.h"
#include "fpemu/ops/emulate.h"
#include "fpemu/verify/check.h"
#include "timing.h"

namespace fpemu {
namespace {

double StatusMiB(const std::string& key) {
  std::ifstream status("/proc/self/status");
  std::string word;
  double kib = 0;
  while (status >> word && word != key) continue;
  status >> kib;
  return kib / 1024;
}

// The peak of resident memory during `work`, above what was resident before.
double ExtraMiB(const std::function<void()>& work) {
  malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << "5";  // resets the peak
  const double before = StatusMiB("VmRSS:");
  work();
  return StatusMiB("VmHWM:") - before;
}

Tensor Run(const Case& input, const Metadata& kernel) {
  const Case run = {input.tensors, Settings(input.settings).Update(Settings(kernel))};
  return Emulate(Resolve(run), ArithmeticOf(run), *MakeCpuEngine());
}

Case Inputs(const Shape& shape, const std::string& profile, const Metadata& settings) {
  return Generate({1, shape[0], shape[1], shape[2], profile, 1, false, Settings(settings)});
}

void Passing(benchmark::State& state, const Shape& shape, const std::string& profile,
             const Metadata& settings, const Metadata& kernel) {
  Case input = Inputs(shape, profile, settings);
  input.tensors["out"] = Run(input, kernel);
  for ([[maybe_unused]] auto iteration : state) {
    Report report;
    const auto verify = [&] { report = Verify(input, *MakeCpuEngine()); };
    state.counters["extra_MiB"] = ExtraMiB(verify);
    const double seconds = BestSeconds(verify);
    if (report.verdict != Verdict::kBitExact) state.SkipWithError("not bit-exact");
    state.SetIterationTime(seconds);
    state.counters["emulations"] = seconds / BestSeconds([&] {
                                     Run(input, SettingsOf(report.arithmetic.arithmetic).values());
                                   });
    state.SetLabel(Describe(report.arithmetic.arithmetic));
  }
}

// The CPU engine, and how long its products have taken.
class TimedEngine : public Engine {
 public:
  std::string device() const override { return cpu_->device(); }
  void Run(const Problem& problem, const Arithmetic& arithmetic, const Window& window,
           std::span<uint32_t> codes) override {
    const auto start = std::chrono::steady_clock::now();
    cpu_->Run(problem, arithmetic, window, codes);
    seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  double seconds = 0;

 private:
  std::unique_ptr<Engine> cpu_ = MakeCpuEngine();
};

// The peer is the time that the kernel's own arithmetic spends in the layer's GEMMs.
void PassingMoe(benchmark::State& state, const std::string& recipe, const Metadata& kernel) {
  const Settings settings({{"op", "moe"}, {"a_recipe", recipe}});
  Case input = ops::Generate({1, 128, 7168, 512, "outliers", 1, false, settings, 33, 9});
  const Case run = {input.tensors, Settings(input.settings).Update(Settings(kernel))};
  double products = HUGE_VAL;
  for (int i = 0; i < 3; ++i) {
    TimedEngine engine;
    input.tensors["out"] = ops::Emulate(run, engine).outputs.at("out");
    products = std::min(products, engine.seconds);
  }
  for ([[maybe_unused]] auto iteration : state) {
    const auto verify = [&] {
      if (Check(input, *MakeCpuEngine()).verdict() != Verdict::kBitExact)
        state.SkipWithError("not bit-exact");
    };
    state.counters["extra_MiB"] = ExtraMiB(verify);
    const double seconds = BestSeconds(verify);
    state.SetIterationTime(seconds);
    state.counters["emulations"] = seconds / products;
  }
}

// `plant` turns the inputs into those that the faulty kernel sees.
void Failing(benchmark::State& state, const std::string& id,
             const std::function<void(Case&)>& plant) {
  Case input = Inputs({512, 4096, 7168}, "outliers", {});
  input.tensors["out"] = Run(input, {{"unit", "blackwell"}});
  const double passing = BestSeconds([&] { Verify(input, *MakeCpuEngine()); });
  Case seen = input;
  plant(seen);
  input.tensors["out"] = Run(seen, {{"unit", "blackwell"}});
  for ([[maybe_unused]] auto iteration : state) {
    Report report;
    const auto verify = [&] { report = Verify(input, *MakeCpuEngine()); };
    state.counters["extra_MiB"] = ExtraMiB(verify);
    const double seconds = BestSeconds(verify);
    if (report.causes.empty() || report.causes[0].id != id || !report.causes[0].confirmed)
      state.SkipWithError("not named");
    state.SetIterationTime(seconds);
    state.counters["passing_verifies"] = seconds / passing;
  }
}

// The output with Gaussian noise of `share` times its RMS added, which no search can explain.
Tensor WithNoise(const Tensor& out, double share) {
  std::vector<double> values = Values(out);
  const double rms = std::sqrt(
      std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / out.items());
  std::mt19937 random(1);
  std::normal_distribution<double> noise(0, share * rms);
  std::vector<uint16_t> codes;
  codes.reserve(values.size());
  for (const double value : values) codes.push_back(Encode(kBf16, value + noise(random)));
  return CopyTensor(DType::kBf16, out.shape, codes);
}

void Unexplained(benchmark::State& state, const Shape& shape, bool dual, double share) {
  Case input = Generate(
      {1, shape[0], shape[1], shape[2], "gaussian", 1, dual, Settings().Set("out_dtype", "bf16")});
  input.tensors["out"] = Run(input, {});
  const double passing = BestSeconds([&] { Verify(input, *MakeCpuEngine()); });
  input.tensors["out"] = WithNoise(input.tensors["out"], share);
  for ([[maybe_unused]] auto iteration : state) {
    const double seconds = BestSeconds([&] {
      const Report report = Verify(input, *MakeCpuEngine());
      if (report.verdict != Verdict::kWrong ||
          std::ranges::any_of(report.causes, &Cause::confirmed))
        state.SkipWithError("noise was passed or explained");
    });
    state.SetIterationTime(seconds);
    state.counters["passing_verifies"] = seconds / passing;
  }
}

// The peer is the same matrices as one batch. The kernel's outputs are `gain` times the right ones.
void Groups(benchmark::State& state, const Shape& shape, float gain) {
  constexpr int64_t kGroups = 64;
  Case batch = Generate({kGroups, shape[0], shape[1], shape[2], "gaussian", 1, false,
                         Settings().Set("out_dtype", "bf16")});
  Case seen = batch;
  seen.tensors["alpha"] = CopyTensor(DType::kF32, {1}, std::vector{gain});
  batch.tensors["out"] = Run(seen, {{"unit", "blackwell"}});
  Case groups = {{}, batch.settings};
  for (const auto& [name, tensor] : batch.tensors) {
    const size_t size = tensor.bytes().size() / kGroups;
    for (int64_t i = 0; i < kGroups; ++i) {
      groups.tensors[fmt::format("{}.{}", name, i)] = CopyTensor(
          tensor.dtype, {tensor.shape[1], tensor.shape[2]}, tensor.bytes().subspan(i * size, size));
    }
  }
  const auto seconds_for = [&](const Case& input) {
    return BestSeconds([&] {
      if (Check(input, *MakeCpuEngine()).verdict() !=
          (gain == 1 ? Verdict::kBitExact : Verdict::kWrong))
        state.SkipWithError("a false verdict");
    });
  };
  for ([[maybe_unused]] auto iteration : state) {
    const double seconds = seconds_for(groups);
    state.SetIterationTime(seconds);
    state.counters["batches"] = seconds / seconds_for(batch);
  }
}

// An FP8 kernel that no arithmetic reproduces, as it takes K backwards. The peer is the check of
// the same kernel going forwards.
void Unreproduced(benchmark::State& state, int64_t k, const Metadata& kernel) {
  Case input = Inputs({512, 512, k}, "gaussian", {{"a_format", "e4m3"}, {"out_dtype", "f32"}});
  Case backwards = input;
  for (const char* name : {"a", "b"}) {
    Tensor& tensor = backwards.tensors.at(name);
    std::vector<uint8_t> bytes(tensor.bytes().begin(), tensor.bytes().end());
    for (auto row = bytes.begin(); row != bytes.end(); row += k) std::reverse(row, row + k);
    tensor = CopyTensor(tensor.dtype, tensor.shape, bytes);
  }
  const auto seconds_for = [&](const Case& seen, Verdict verdict) {
    input.tensors["out"] = Run(seen, kernel);
    return BestSeconds([&] {
      if (Verify(input, *MakeCpuEngine()).verdict != verdict)
        state.SkipWithError("a false verdict");
    });
  };
  for ([[maybe_unused]] auto iteration : state) {
    const double seconds = seconds_for(backwards, Verdict::kRounding);
    state.SetIterationTime(seconds);
    state.counters["bit_exact_verifies"] = seconds / seconds_for(input, Verdict::kBitExact);
  }
}

void Rewrite(Case& input, const std::string& name,
             const std::function<uint8_t(int64_t column, uint8_t byte)>& change) {
  Tensor& tensor = input.tensors.at(name);
  std::vector<uint8_t> bytes(tensor.bytes().begin(), tensor.bytes().end());
  for (int64_t i = 0; i < std::ssize(bytes); ++i) bytes[i] = change(i % tensor.shape[1], bytes[i]);
  tensor = CopyTensor(tensor.dtype, tensor.shape, bytes);
}

void RegisterAll() {
  const auto add = [](const std::string& name, auto function, auto... arguments) {
    benchmark::RegisterBenchmark(name.c_str(), function, arguments...)
        ->Iterations(1)
        ->UseManualTime()
        ->Unit(benchmark::kMillisecond);
  };
  const Shape usual = {512, 4096, 7168};
  const Metadata blackwell = {{"unit", "blackwell"}};
  add("passing/nvfp4_gaussian_f16", Passing, usual, "gaussian", Metadata{{"out_dtype", "f16"}},
      blackwell);
  add("passing/nvfp4_positive", Passing, usual, "positive", Metadata{}, blackwell);
  add("passing/nvfp4_outliers", Passing, usual, "outliers", Metadata{}, blackwell);
  add("passing/nvfp4_split_k", Passing, usual, "outliers", Metadata{},
      Metadata{{"unit", "blackwell"}, {"k_slice", "1792"}});
  add("passing/f16", Passing, usual, "gaussian",
      Metadata{{"a_format", "f16"}, {"out_dtype", "f16"}}, Metadata{{"unit", "hopper"}});
  add("memory/8192x8192x4096", Passing, Shape{8192, 8192, 4096}, "outliers", Metadata{}, blackwell);
  add("moe/nvfp4", PassingMoe, "nv_vllm",
      Metadata{{"unit", "blackwell"}, {"round_at", "product,activation,result,expert"}});
  add("moe/mxfp4", PassingMoe, "mx_aiter_even",
      Metadata{{"unit", "blackwell"}, {"round_at", "result,weighted,total"}});
  add("moe/block_fp8", PassingMoe, "fp8_vllm",
      Metadata{{"unit", "hopper"},
               {"scale_order", "a_first"},
               {"round_at", "product,activation,result,weighted"}});
  for (const int64_t k : {4096, 16384, 65536}) {
    add(fmt::format("fp8_rounding/whole/{}", k), Unreproduced, k, Metadata{{"unit", "hopper"}});
    add(fmt::format("fp8_rounding/promoted/{}", k), Unreproduced, k,
        Metadata{{"unit", "hopper"}, {"k_slice", "128"}});
  }
  const auto name_of = [](const Shape& shape) { return fmt::format("{}", fmt::join(shape, "x")); };
  for (const Shape& shape : {Shape{16, 128, 512}, {32, 256, 1024}, {8, 512, 2048}}) {
    add("groups/passing/" + name_of(shape), Groups, shape, 1.0F);
    add("groups/failing/" + name_of(shape), Groups, shape, 2.0F);
  }
  for (const auto& [name, share] : {std::pair("noise/", 10.0), {"slight_noise/", 0.05}}) {
    add(name + std::string("dual_4x64x7168"), Unexplained, Shape{4, 64, 7168}, true, share);
    for (const Shape& shape :
         {Shape{1, 4096, 7168}, {128, 4096, 7168}, {1024, 4096, 7168}, {16, 64, 65536}})
      add(name + name_of(shape), Unexplained, shape, false, share);
  }
  const auto swap_nibbles = [](Case& c) {
    Rewrite(c, "b", [](int64_t, uint8_t x) -> uint8_t { return x << 4 | x >> 4; });
  };
  const auto swizzle = [](Case& c) { c.settings.Set("sfb_layout", "blocked_128x4"); };
  const auto drop_tail = [](Case& c) {
    Rewrite(c, "sfa", [](int64_t i, uint8_t x) -> uint8_t { return i < 447 ? x : 0; });
  };
  add("diagnosis/scale_layout", Failing, "scale-layout", swizzle);
  add("diagnosis/nibble_order", Failing, "nibble-order", swap_nibbles);
  add("diagnosis/lost_block", Failing, "k-range", drop_tail);
  add("diagnosis/pair", Failing, "scale-layout", [=](Case& c) {
    swizzle(c);
    swap_nibbles(c);
  });
}

}  // namespace
}  // namespace fpemu

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  fpemu::RegisterAll();
  benchmark::RunSpecifiedBenchmarks();
}
