// Nothing that the libraries return may depend on the caller's rounding mode or on flushing to
// zero.
#include <bit>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <fstream>
#include <limits>
#include <sstream>

#include "fpemu/emu/generate.h"
#include "fpemu/emu/scalars.h"
#include "fpemu/formats/checkpoint/conversion.h"
#include "fpemu/formats/checkpoint/inspection.h"
#include "fpemu/formats/files.h"
#include "fpemu/verify/audit.h"
#include "fpemu/verify/checkpoint_drift.h"
#include "fpemu/verify/html.h"
#include "fpemu/verify/quantizer_check.h"
#include "fpemu/verify/verify.h"
#include "testing.h"

namespace fpemu {
namespace {

bool Flushes() {
  const volatile float tiny = std::numeric_limits<float>::denorm_min();
  const volatile float twice = tiny + tiny;
  return std::bit_cast<uint32_t>(float{twice}) == 0;
}

// On this thread and on OpenMP's, as a library that shares them would leave it.
void SetEnvironment(int rounding, bool flush) {
  const auto set = [&] {
    std::fenv_t environment;
    std::fesetenv(FE_DFL_ENV);
    std::fesetround(rounding);
    std::fegetenv(&environment);
#if defined(__x86_64__)
    environment.__mxcsr |= flush ? 0x8040 : 0;
#elif defined(__aarch64__)
    environment.__fpcr |= flush ? 1 << 24 : 0;
#endif
    std::fesetenv(&environment);
  };
#pragma omp parallel
  set();
  set();  // Clang's runtime has put back what this thread had

  REQUIRE(Flushes() == flush);
}

using Results = std::map<std::string, std::string>;

void CheckEveryEnvironment(const std::function<void(Results&)>& work) {
  Results expected;
  work(expected);
  for (const int rounding : {FE_TONEAREST, FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO}) {
    const bool flush = rounding == FE_TONEAREST || rounding == FE_UPWARD;
    Results results;
    SetEnvironment(rounding, flush);
    const std::string error = testing::ErrorOf([&] { work(results); });
    const bool restored = std::fegetround() == rounding && Flushes() == flush;
    SetEnvironment(FE_TONEAREST, false);
    CHECK(error == "");
    CHECK(restored);
    for (const auto& result : expected) {
      const bool same = results[result.first] == result.second;
      CHECK_MESSAGE(same, result.first, " with rounding ", rounding, ", flush ", flush);
    }
  }
}

std::string Bytes(const Tensor& tensor) { return {tensor.bytes().begin(), tensor.bytes().end()}; }

// Rows of Gaussian values, from the top of f32 down into its subnormals, or all very small.
Tensor Floats(bool tiny) {
  constexpr int64_t kRows = 272;
  const Tensor x = Generate({.m = kRows, .k = 256, .settings = Settings().Set("a_format", "f32")})
                       .tensors.at("a");
  std::vector<float> values(x.items());
  std::memcpy(values.data(), x.data, x.byte_count());
  for (int i = 0; i < std::ssize(values); ++i)
    values[i] = std::ldexp(values[i], tiny ? -118 - i / 256 / 8 : 120 - i / 256);
  return CopyTensor(DType::kF32, x.shape, values);
}

TEST_CASE("generating and emulating under any floating-point environment") {
  CheckEveryEnvironment([](Results& results) {
    for (const char* format : {"nvfp4", "mxfp4", "bf16", "e5m2"}) {
      for (const Profile& profile : Profiles()) {
        const Case input = Generate({.m = 5,
                                     .n = 70,
                                     .k = 128,
                                     .profile = std::string(profile.name),
                                     .dual = profile.name != "adversarial",
                                     .settings = Settings().Set("a_format", format)});
        const std::string about = fmt::format("{} {} ", format, profile.name);
        for (const auto& [name, tensor] : input.tensors) results[about + name] = Bytes(tensor);
        for (const char* unit : {"exact", "fp32", "hopper", "blackwell"}) {
          Case declared = input;
          declared.settings.Set("unit", unit).Set("k_slice", "64");
          if (profile.name != "adversarial") declared.settings.Set("activation_slope", "1.702");
          for (const auto make : {MakeCpuEngine, MakeReferenceEngine})
            results[about + unit] +=
                Bytes(Emulate(Resolve(declared), ArithmeticOf(declared), *make()));
        }
      }
    }
  });
}

TEST_CASE("an alpha given as text under any floating-point environment") {
  CheckEveryEnvironment([](Results& results) {
    for (const char* text : {"0.3", "0.7", "1e-40"}) {
      TensorFile file;
      file.metadata["alpha"] = text;
      TakeScalarsFromMetadata(file);
      results[text] = Bytes(file.tensors.at("alpha"));
    }
  });
}

TEST_CASE("quantizing under any floating-point environment") {
  const Tensor inputs[] = {Floats(false), Floats(true)};
  CheckEveryEnvironment([&](Results& results) {
    for (const Tensor& x : inputs) {
      results["amax"] += std::to_string(std::bit_cast<uint32_t>(FiniteAmax(x)));
      for (const Recipe& recipe : Recipes()) {
        const Quantized q = Quantize(x, recipe);
        std::string& result = results[std::string(recipe.name)];
        result += Bytes(q.codes) + Bytes(q.scales) + Bytes(Dequantize(q));
        if (q.global) result += std::to_string(std::bit_cast<uint32_t>(q.global->Multiplier()));
      }
    }
  });
}

TEST_CASE("checkpoints under any floating-point environment") {
  const testing::ScratchFolder folder;
  WriteTensors(folder / "floats", {{{"a.weight", Floats(false)}, {"b.weight", Floats(true)}}, {}});
  CheckEveryEnvironment([&](Results& results) {
    const Checkpoint floats = OpenCheckpoint(folder / "floats");
    const auto keep = [&](const std::string& name, const Outcome& outcome) {
      std::stringstream bytes;
      bytes << std::ifstream(folder / name).rdbuf();
      results[name] = bytes.str() + outcome.done;
      return OpenCheckpoint(folder / name);
    };
    const Checkpoint first =
        keep("first.safetensors",
             QuantizeCheckpoint(floats, folder / "first.safetensors",
                                {.convention = &FindConvention("modelopt"),
                                 .recipe = &FindRecipe(FindConvention("modelopt").nvfp4_recipe)}));
    const Checkpoint second =
        keep("second.safetensors",
             ConvertCheckpoint(first, folder / "second.safetensors",
                               {.convention = &FindConvention("compressed-tensors")}));
    keep("third.safetensors",
         DequantizeCheckpoint(second, folder / "third.safetensors", DType::kBf16));
    results["inspection"] = InspectionJson(second, Inspect(second));
    const CheckpointDrift drift = CompareCheckpoints(floats, second);
    results["drift"] = ToJson(drift) + ToText(drift) + ToHtml(drift);
    results["recipes"] = ToJson(MeasureRecipes(floats, ChooseRecipes({})));
  });
}

TEST_CASE("reports under any floating-point environment") {
  const Case right = Generate({.m = 24, .n = 40, .k = 256, .profile = "outliers"});
  Case wrong = right;
  wrong.tensors["alpha"] = CopyTensor(DType::kF32, {}, std::vector{0.3F});
  wrong.tensors["out"] = Emulate(Resolve(right), ArithmeticOf(right), *MakeCpuEngine());
  const Quantized q = Quantize(Floats(true), FindRecipe("mx_aiter_even"));
  const Case quantizer = {{{"x", Floats(true)}, {"x_codes", q.codes}, {"x_scale", q.scales}}, {}};
  CheckEveryEnvironment([&](Results& results) {
    const Report report = Verify(wrong, *MakeCpuEngine(), {.study_drift = true});
    results["json"] = ToJson(report);
    results["text"] = ToText(report);
    results["html"] = ToHtml(report);
    const AuditReport audit = Audit(right, {.rtol = 0.1, .atol = 30}, *MakeCpuEngine());
    results["audit"] = ToJson(audit) + ToText(audit);
    const QuantizerReport checked = CheckQuantizer(quantizer);
    results["quantizer"] = ToJson(checked) + ToText(checked);
  });
}

}  // namespace
}  // namespace fpemu
