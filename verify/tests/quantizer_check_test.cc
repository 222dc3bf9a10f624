#include "fpemu/verify/quantizer_check.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "fpemu/formats/files.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/recipe.h"
#include "testing.h"

namespace fpemu {
namespace {

using testing::ErrorOf;

Tensor Source(const Shape& shape) {
  std::mt19937 random(3);
  std::normal_distribution<double> normal;
  std::vector<uint16_t> codes(ItemCount(shape));
  for (uint16_t& code : codes) code = Encode(kBf16, normal(random));
  return CopyTensor(DType::kBf16, shape, codes);
}

Case CaseFor(const Tensor& x, const Quantized& quantized) {
  Case input{{{"x", x}, {"x_codes", quantized.codes}, {"x_scale", quantized.scales}}};
  if (const auto& global = quantized.global) {
    input.tensors[std::string("x") + GlobalSuffix(global->form)] =
        CopyTensor(DType::kF32, {}, std::vector{global->stored});
  }
  return input;
}

bool Has(const std::vector<std::string>& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

template <typename Change>
void ChangeBytes(Tensor& tensor, const Change& change) {
  std::vector<uint8_t> bytes(tensor.bytes().begin(), tensor.bytes().end());
  change(bytes);
  tensor = CopyTensor(tensor.dtype, tensor.shape, bytes);
}

TEST_CASE("NaN scales fail in the padding along K, which kernels read, and nowhere else") {
  // 5 or 3 scales to a row, so that every tiled layout pads them.
  for (const char* recipe : {"nv_modelopt", "mx_aiter_even"}) {
    const int64_t columns = recipe[0] == 'n' ? 5 : 3;
    const Tensor x = Source({2, 130, columns * FindRecipe(recipe).format.block});
    const Quantized plain = Quantize(x, FindRecipe(recipe));
    const auto check = [&](const char* name, int64_t row, int64_t column, uint8_t byte) {
      const Placement placement = Place(FindLayout(name), 130, columns);
      Quantized quantized = plain;
      quantized.scales = ToLayout(plain.scales, FindLayout(name));
      ChangeBytes(quantized.scales,
                  [&](auto& bytes) { bytes[placement.Offset(1, row, column)] = byte; });
      return CheckQuantizer(CaseFor(x, quantized));
    };
    for (const char* layout : {"blocked_128x4", "flashinfer_8x4"}) {
      const QuantizerReport report = check(layout, 129, columns, 0xFF);
      CHECK((report.verdict == Verdict::kWrong && report.nan_padding == 1));
      CHECK(Has(report.recipes, recipe));
      CHECK_CONTAINS(ToText(report), "padding along K");
      CHECK(check(layout, 129, columns, 0x38).Passes());
      CHECK(check(layout, 130, 0, 0xFF).Passes());
    }
    CHECK(check("aiter_scale", 129, columns, 0xFF).Passes());  // aiter leaves it undefined
  }
}

TEST_CASE("every recipe and layout of a quantizer is named, and one changed code is found") {
  const Tensor x = Source({128, 256});
  size_t turn = 0;
  for (const Recipe& recipe : Recipes()) {
    while (Layouts()[turn % Layouts().size()].use == LayoutUse::kFloatScales) ++turn;
    const Layout& layout = Layouts()[turn++ % Layouts().size()];
    INFO(recipe.name, " ", layout.name);
    const bool of_data = layout.use == LayoutUse::kData;
    const auto check = [&](Quantized quantized) {
      Tensor& moved = of_data ? quantized.codes : quantized.scales;
      moved = ToLayout(moved, layout);
      return CheckQuantizer(CaseFor(x, quantized));
    };
    Quantized quantized = Quantize(x, recipe);
    const QuantizerReport right = check(quantized);
    CHECK(right.verdict == Verdict::kBitExact);
    CHECK(Has(right.recipes, recipe.name));
    CHECK(right.recipes.size() <= 4);
    CHECK(Has(of_data ? right.data_layouts : right.scale_layouts, layout.name));

    ChangeBytes(quantized.codes,
                [&](auto& bytes) { bytes[37 * quantized.codes.shape[1] + 1] ^= 4; });
    const QuantizerReport wrong = check(quantized);
    CHECK((wrong.verdict == Verdict::kWrong && wrong.recipes.empty()));
    REQUIRE(wrong.examples.size() == 1);
    CHECK((wrong.examples[0].row == 37 && wrong.examples[0].block == 0));
    CHECK_CONTAINS(ToText(wrong), "row 37, block 0");
  }
}

TEST_CASE("the libraries' own bytes pass the quantizer check, open cases included") {
  const auto folder = testing::Vectors("recipes");
  if (!folder) return;
  for (const auto& entry : std::filesystem::directory_iterator(*folder)) {
    if (entry.path().extension() != ".safetensors" || entry.path().stem() == "allzero_bf16")
      continue;
    const TensorMap file = ReadTensors(entry.path()).tensors;
    for (const Recipe& recipe : Recipes()) {
      const std::string name(recipe.name);
      if (!file.contains(name + ".codes")) continue;
      INFO(entry.path().stem().string(), " ", name);
      Case input{{{"x", file.at("x")},
                  {"x_codes", file.at(name + ".codes")},
                  {"x_scale", file.at(name + ".scales")}},
                 Settings({{"a_recipe", name}})};
      if (!recipe.nv.hadamard) input.tensors["x_amax"] = file.at("tensor_amax");
      const int64_t blocks = input.tensors["x_scale"].items();
      const auto masks = file.find(name + ".check");
      const int64_t defined =
          masks == file.end() ? blocks : std::ranges::count(masks->second.bytes(), 2);
      if (defined == 0) continue;
      const QuantizerReport report = CheckQuantizer(input);
      CHECK(report.recipes == std::vector{name});
      CHECK(report.open_blocks <= blocks - defined);
    }
  }
}

TEST_CASE("approximate reciprocals are reproduced, and near-ties get no allowance") {
  const Tensor x = Source({64, 512});
  // Under this global scale, many bf16 elements land exactly on a tie.
  Recipe kernel = FindAnyRecipe("nv_vllm_kernel");
  Case input = CaseFor(x, Quantize(x, kernel, {.global = 384}));
  int unlike_the_reference = 0;
  for (int amax = 5; amax < 16; ++amax) {
    const QuantizerReport report = CheckQuantizer(CaseFor(x, Quantize(x, kernel, {.amax = amax})));
    CHECK(report.verdict == Verdict::kBitExact);
    unlike_the_reference += Has(report.recipes, "nv_vllm_kernel") ? 1 : 0;
  }
  CHECK(unlike_the_reference > 0);
  input.settings.Set("a_recipe", "nv_ct");
  CHECK(CheckQuantizer(input).verdict == Verdict::kWrong);

  kernel.nv.factor.evaluate = [](const Terms& terms) {
    return std::nextafter(terms.g / terms.s, INFINITY) * (1 + 0x1p-23F);
  };
  CHECK(CheckQuantizer(CaseFor(x, Quantize(x, kernel, {.global = 384}))).verdict ==
        Verdict::kWrong);

  kernel.nv.factor.evaluate = [](const Terms& terms) { return terms.g / terms.s * 1.004F; };
  CHECK(CheckQuantizer(CaseFor(x, Quantize(x, kernel, {.global = 384}))).verdict ==
        Verdict::kWrong);
  // MXFP4's elements are scaled exactly, so no kernel has an excuse for another tie rule.
  Recipe ties = FindRecipe("mx_torchao_ceil");
  ties.element.tie = Rounding::kNearestAway;
  CHECK(CheckQuantizer(CaseFor(x, Quantize(x, ties))).verdict == Verdict::kWrong);
}

TEST_CASE("scales as kernels hold them: padded with any number, as int32, or as the 6-D view") {
  const Tensor x = Source({2, 70, 96});
  const Quantized quantized = Quantize(x, FindRecipe("nv_torchao_single"));
  const Layout& blocked = FindLayout("blocked_128x4");
  Tensor tall = ToLayout(Reinterpret(quantized.scales, DType::kU8, {140, 6}), blocked);
  ChangeBytes(tall, [](auto& bytes) { std::ranges::replace(bytes, 0, 0x7E); });
  const NewTensor padded(DType::kU8, {256, 8});
  for (int i = 0; i < 140 * 6; ++i) padded.data[i / 6 * 8 + i % 6] = quantized.scales.data[i];
  for (const auto& [scales, name] :
       {std::pair{Reinterpret(tall, DType::kI32, {256, 2}), "blocked_128x4"},
        {Contiguous(ToSixDimensionalView(quantized.scales)), "blocked_128x4"},
        {padded.tensor, "linear, padded"}}) {
    const QuantizerReport report =
        CheckQuantizer({{{"x", x}, {"x_codes", quantized.codes}, {"x_scale", scales}}});
    CHECK((report.Passes() && Has(report.scale_layouts, name)));
  }
}

TEST_CASE("the quantizer check names common slips, and refuses what it cannot judge") {
  const Tensor x = Source({8, 128});
  Quantized swapped = Quantize(x, FindRecipe("mx_aiter_even"));
  ChangeBytes(swapped.codes, [](auto& bytes) {
    for (uint8_t& byte : bytes) byte = byte << 4 | byte >> 4;
  });
  CHECK_CONTAINS(ToText(CheckQuantizer(CaseFor(x, swapped))), "nibbles are swapped");
  Recipe zeros = FindRecipe("mx_aiter_even");
  zeros.element.sign = SignRule::kNoNegativeZero;
  CHECK_CONTAINS(ToJson(CheckQuantizer(CaseFor(x, Quantize(x, zeros)))), "signs of zeros");
  Case input = CaseFor(x, Quantize(x, FindRecipe("nv_te"), {.amax = 11}));
  input.tensors.erase("x_amax");
  CHECK_CONTAINS(ToText(CheckQuantizer(input)), "supply it as x_global_scale");

  const Tensor large = Source({128, 256});
  Case shifted = CaseFor(large, Quantize(large, FindRecipe("nv_te"), {.amax = 7}));
  shifted.tensors.erase("x_amax");
  CHECK(CheckQuantizer(shifted).scale_layouts == std::vector<std::string>{"linear"});

  const auto error = [&] { return ErrorOf([&] { CheckQuantizer(input); }); };
  input.settings.Set("activation", "silu");
  CHECK_CONTAINS(error(), "activation");
  input.settings = {};
  input.tensors["x"] = Source({8, 64});
  CHECK_CONTAINS(error(), "no recipe and layout turns");
  input.tensors["x"] = NewTensor(DType::kF32, {8, 128}).tensor;
  CHECK_CONTAINS(error(), "tells nothing");
  input.tensors.erase("x");
  CHECK_CONTAINS(error(), "x=FILE");
}

}  // namespace
}  // namespace fpemu
