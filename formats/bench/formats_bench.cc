// Quantizing, dequantizing and moving a 4096 x 4096 bf16 matrix. Each figure is the best of several
// runs, and each result is checked. peers.py sets the quantizers beside torchao.
#include <benchmark/benchmark.h>
#include <omp.h>

#include <algorithm>
#include <functional>
#include <random>

#include "fpemu/formats/block_quantizer.h"
#include "fpemu/formats/layout.h"
#include "timing.h"

namespace fpemu {
namespace {

constexpr int64_t kSize = 4096;
constexpr int64_t kCheckedEvery = 997;

const Tensor& Input() {
  static const Tensor kInput = [] {
    const NewTensor x(DType::kBf16, {kSize, kSize});
    std::mt19937 random(1);
    std::normal_distribution<double> normal;
    std::generate_n(x.as<uint16_t>(), kSize * kSize, [&] { return Encode(kBf16, normal(random)); });
    return x.tensor;
  }();
  return kInput;
}

// The better of one memcpy, and one for each thread.
double MemcpySeconds(int64_t bytes) {
  const std::vector<uint8_t> from(bytes, 1);
  std::vector<uint8_t> to(bytes);
  const auto on = [&](int threads) {
    return BestSeconds([&] {
#pragma omp parallel for num_threads(threads)
      for (int i = 0; i < threads; ++i) {
        std::memcpy(&to[bytes / threads * i], &from[bytes / threads * i], bytes / threads);
      }
      benchmark::ClobberMemory();
    });
  };
  return std::min(on(1), on(omp_get_max_threads()));
}

void Report(benchmark::State& state, double seconds, bool right) {
  for ([[maybe_unused]] auto iteration : state) state.SetIterationTime(seconds);
  if (!right) state.SkipWithError("wrong bytes");
}

uint8_t CodeAt(const Quantized& quantized, int64_t i) {
  if (quantized.format.elements_per_item() == 1) return quantized.codes.data[i];
  return quantized.codes.data[i / 2] >> i % 2 * 4 & 15;
}

bool FollowsDefinition(const Quantized& quantized, const Recipe& recipe) {
  const Tensor x = recipe.nv.hadamard ? HadamardTransform(Input()) : Input();
  const BlockQuantizer quantizer(recipe, kBf16, FiniteAmax(x));
  const int block = recipe.format.block;
  std::vector<float> values(block);
  std::vector<uint8_t> codes(block);
  for (int64_t first = 0; first < kSize * kSize; first += kCheckedEvery * block) {
    const int64_t below_top = first / kSize % recipe.nv.tile_rows;
    float a = 0;
    for (int64_t row = -below_top; row < recipe.nv.tile_rows - below_top; ++row) {
      WidenToFloat(x.dtype, x.data + 2 * (first + row * kSize), block, values.data());
      a = std::max(a, LargestMagnitude(values));
    }
    WidenToFloat(x.dtype, x.data + 2 * first, block, values.data());
    if (quantizer.Quantize(values, a, codes.data()) != quantized.scales.data[first / block])
      return false;
    for (int i = 0; i < block; ++i) {
      if (codes[i] != CodeAt(quantized, first + i)) return false;
    }
  }
  return true;
}

// Includes finding the amax and allocating the result.
void MeasureQuantize(benchmark::State& state, const Recipe* recipe) {
  const Tensor& x = Input();
  const double seconds = BestSeconds([&] { Quantize(x, *recipe); });
  Report(state, seconds, FollowsDefinition(Quantize(x, *recipe), *recipe));
}

void MeasureDequantize(benchmark::State& state, const char* recipe) {
  const Quantized quantized = Quantize(Input(), FindRecipe(recipe));
  std::vector<uint16_t> values(kSize * kSize);
  const double seconds = BestSeconds(
      [&] { Dequantize(quantized, DType::kBf16, reinterpret_cast<uint8_t*>(values.data())); });
  const float global = quantized.global.value_or(GlobalScale()).Multiplier();
  bool right = true;
  for (int64_t i = 0; i < kSize * kSize; i += kCheckedEvery) {
    const auto scale = static_cast<float>(
        Decode(quantized.format.scale, quantized.scales.data[i / quantized.format.block]));
    right &= values[i] == Encode(kBf16, static_cast<float>(Decode(kE2M1, CodeAt(quantized, i))) *
                                            (scale * global));
  }
  Report(state, seconds, right);
  state.counters["x_memcpy"] = seconds / MemcpySeconds(2 * kSize * kSize);
}

void MeasureRelayout(benchmark::State& state, const char* name, int64_t columns, bool back) {
  const Layout& layout = FindLayout(name);
  const Tensor plain =
      CopyTensor(DType::kU8, {kSize, columns}, Input().bytes().first(kSize * columns));
  const Tensor stored = ToLayout(plain, layout);
  std::vector<uint8_t> result(kSize * columns);
  const double seconds = BestSeconds([&] {
    back ? FromLayout(stored, layout, plain.shape, result.data())
         : ToLayout(plain, layout, result.data());
  });
  const Placement placement = Place(layout, kSize, columns);
  bool right = true;
  for (int64_t i = 0; i < kSize * columns; i += kCheckedEvery) {
    right &= result[back ? i : placement.Offset(0, i / columns, i % columns)] == plain.data[i];
  }
  Report(state, seconds, right);
  state.counters["x_memcpy"] = seconds / MemcpySeconds(kSize * columns);
}

template <typename... Arguments>
void Register(const std::string& name, Arguments... arguments) {
  benchmark::RegisterBenchmark(name.c_str(), arguments...)
      ->Iterations(1)
      ->UseManualTime()
      ->Unit(benchmark::kMillisecond);
}

void RegisterAll() {
  for (const Recipe& recipe : Recipes()) {
    Register(std::string("quantize/").append(recipe.name), MeasureQuantize, &recipe);
  }
  Register("dequantize/mxfp4", MeasureDequantize, "mx_torchao_floor");
  Register("dequantize/nvfp4", MeasureDequantize, "nv_torchao");
  for (const auto& [layout, columns] : {std::pair{"blocked_128x4", kSize / 16},
                                        {"blocked_128x4", kSize / 32},
                                        {"aiter_scale", kSize / 32},
                                        {"aiter_data_16x16", kSize / 2}}) {
    const std::string name = std::string(layout) + "/" + std::to_string(columns);
    Register("to/" + name, MeasureRelayout, layout, columns, false);
    Register("from/" + name, MeasureRelayout, layout, columns, true);
  }
}

}  // namespace
}  // namespace fpemu

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  fpemu::RegisterAll();
  benchmark::RunSpecifiedBenchmarks();
}
