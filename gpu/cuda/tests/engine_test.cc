#include "engine/engine.h"

#include "fpemu/formats/error.h"
#include "kernels/schedule.h"
#include "operands.h"
#include "support.h"

namespace fpemu::cuda {
namespace {

void CheckEngine(const Case& input) {
  const Problem problem = Resolve(input);
  const Arithmetic arithmetic = ArithmeticOf(input);
  if (!TryPlan(problem, arithmetic)) return;
  const std::string difference = Difference(Emulate(problem, arithmetic, *MakeEngine("cuda")),
                                            Emulate(problem, arithmetic, *MakeCpuEngine()));
  CHECK_MESSAGE(difference.empty(), arithmetic.unit->name, " on ", problem.a.format.name, ": ",
                difference);
}

// The path that Hopper would take.
Fp4Path PathOf(const Case& input) {
  const Problem problem = Upload(Resolve(input));
  Scratch scratch(nullptr);
  const auto range = [&](const Operand& operand, int64_t rows) {
    Fp4Range result;
    auto* measured = scratch.Take<Fp4Range>(1);
    Check(cudaMemset(measured, 0, sizeof result), "testing");
    const RawOperand raw = RawOf(operand, {0, problem.batch}, {0, rows}, problem.k);
    WidenFp4(RowsOf({&raw, 1}, operand.format, scratch).front(), operand.format, raw.codes.batches,
             raw.codes.rows, static_cast<int>(problem.k), measured, scratch);
    Check(cudaMemcpy(&result, measured, sizeof result, cudaMemcpyDeviceToHost), "testing");
    return result;
  };
  return ChooseFp4Path(range(problem.a, problem.m), range(problem.branches[0].b, problem.n), 90);
}

TEST_CASE("the engine has the CPU's bits for every unit and format") {
  if (!HasGpu(75)) return;
  for (const BlockFormat& format : kBlockFormats) {
    for (const char* profile : {"outliers", "adversarial", "specials"}) {
      Case input = MakeCase({2, 19, 37, format.scaled() ? 160 : 77}, profile,
                            {{"a_format", std::string(format.name)}});
      for (const Unit& unit : Units()) {
        for (const char* accumulator : {"f32", "f16"}) {
          input.settings.Set("unit", unit.name).Set("acc_dtype", accumulator);
          CheckEngine(input);
        }
      }
    }
  }
}

TEST_CASE("the engine names its card's unit") {
  if (!HasGpu(75)) return;
  CHECK(MakeEngine("cuda")->card() == UnitOfCapability(CurrentCard().capability));
}

TEST_CASE("the engine follows every path and epilogue") {
  if (!HasGpu(75)) return;
  const std::vector<Metadata> variants = {
      {{"k_slice", "96"}},
      {{"k_slice", "32"}, {"k_ways", "3"}, {"k_width", "8"}, {"widen_to", "f16"}},
      {{"k_slice", "64"}, {"partial_dtype", "bf16"}, {"total_dtype", "f16"}},
      {{"k_slice", "80"}, {"k_residue", "32"}, {"widen_to", "bf16"}},
      {{"partial_dtype", "f16"}},
      {{"epilogue", "separate"}, {"alpha_dtype", "bf16"}, {"out_dtype", "f16"}},
      {{"out_rounding", "zero"}, {"out_dtype", "bf16"}, {"activation", "swiglu_oai"}},
      {{"batch_axis", "last"}},
      {{"sfa_layout", "aiter_scale"}, {"sfb_layout", "blocked_128x4"}, {"b_layout", "transposed"}}};
  for (const Metadata& variant : variants) {
    for (const char* unit : {"exact", "ampere", "blackwell", "b300", "rdna4"}) {
      for (const bool dual : {false, true}) {
        Metadata own = variant;
        if (!dual) own.erase("activation");
        Case input = MakeCase({2, 21, 35, 320}, "outliers", own, dual);
        input.settings.Set("unit", unit);
        AddFloats(input, "alpha", {});
        AddFloats(input, "bias", {35});
        if (dual) AddFloats(input, "alpha1", {}, 0.01F);
        CheckEngine(input);
        if (dual) continue;
        AddFloats(input, "acc", Resolve(input).out_shape, 100);
        CheckEngine(input);
      }
    }
  }
}

TEST_CASE("each path to Blackwell's FP4 bits is taken, and is right") {
  if (!HasGpu()) return;
  const std::vector<std::tuple<std::string, std::string, Fp4Path>> cases = {
      {"nvfp4", "gaussian", Fp4Path::kStepwise},
      {"nvfp4", "positive", Fp4Path::kStepwise},
      {"mxfp4", "gaussian", Fp4Path::kStepwise},
      {"nvfp4", "outliers", Fp4Path::kAligned},
      {"nvfp4", "adversarial", Fp4Path::kAligned},
      {"mxfp4", "adversarial", Fp4Path::kAligned},
      {"mxfp4_block16", "adversarial", Fp4Path::kAligned},
      {"nvfp4", "specials", Fp4Path::kScalar},
      {"mxfp4", "specials", Fp4Path::kScalar}};
  for (const auto& [format, profile, path] : cases) {
    const std::string name = fmt::format("{} {}", format, profile);
    CAPTURE(name);
    const Case input = MakeCase({2, 150, 141, format == "nvfp4" ? 4112 : 2080}, profile,
                                {{"a_format", format}, {"unit", "blackwell"}});
    CHECK(PathOf(input) == path);
    CheckEngine(input);
  }
}

TEST_CASE("the FP4 paths are right on both sides of their conditions") {
  if (!HasGpu()) return;
  // Scales of two sizes: within a step, or with a whole step of each.
  for (const int run : {1, 2}) {
    for (const int low : {86, 87, 110, 127, 150, 166}) {
      for (int gap = 0; gap < 20; ++gap) {
        Case input = MakeCase({1, 40, 40, 256}, gap % 2 == 0 ? "positive" : "gaussian",
                              {{"a_format", "mxfp4"}, {"unit", "blackwell"}});
        std::vector<uint8_t> scales(40 * 8);
        for (size_t i = 0; i < scales.size(); ++i) scales[i] = low + (i / run % 3 == 1 ? gap : 0);
        input.tensors["sfa"] = input.tensors["sfb"] = CopyTensor(DType::kE8M0, {40, 8}, scales);
        CheckEngine(input);
      }
    }
  }
}

TEST_CASE("the engine computes any window, and works on device memory") {
  if (!HasGpu(75)) return;
  for (const char* unit : {"blackwell", "hopper"}) {
    for (const char* profile : {"gaussian", "outliers"}) {
      Case input =
          MakeCase({3, 200, 300, 192}, profile, {{"unit", unit}, {"sfb_layout", "blocked_128x4"}});
      AddFloats(input, "alpha", {3, 200, 300});
      const Problem problem = Resolve(input);
      const Arithmetic arithmetic = ArithmeticOf(input);
      for (const Window& window :
           {Window{{1, 2}, {37, 101}, {131, 150}}, Window{{2, 1}, {199, 1}, {5, 1}}}) {
        std::vector<uint32_t> got(window.size());
        std::vector<uint32_t> expected(window.size());
        MakeEngine("cuda")->Run(problem, arithmetic, window, got);
        MakeCpuEngine()->Run(problem, arithmetic, window, expected);
        CHECK(got == expected);
      }
      const auto out = PoisonedOutput(problem);
      const Problem on_device = Upload(problem);
      LaunchEmulation(on_device, arithmetic, out.get(), nullptr);
      CHECK(Difference(Download(problem, out.get(), nullptr),
                       Emulate(problem, arithmetic, *MakeCpuEngine())) == "");
    }
  }
}

}  // namespace
}  // namespace fpemu::cuda
