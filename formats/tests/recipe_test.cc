#include "fpemu/formats/recipe.h"

#include <fmt/core.h>
#include <omp.h>

#include "fpemu/formats/block_quantizer.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/ggml_blocks.h"
#include "fpemu/formats/safetensors.h"
#include "helpers.h"

namespace fpemu {
namespace {

using testing::ErrorOf;

// Counts the blocks that differ. `check` has 2 where codes and scale count, 1 for the scale alone.
int WrongBlocks(const Quantized& ours, const TensorMap& file, const std::string& name) {
  const auto check = file.find(name + ".check");
  const auto values = file.find(name + ".values");
  const bool by_values = values != file.end();
  const Tensor mine = by_values ? Dequantize(ours, DType::kBf16) : ours.codes;
  const Tensor& theirs = by_values ? values->second : file.at(name + ".codes");
  REQUIRE(mine.shape == theirs.shape);
  const int64_t bytes = mine.byte_count() / ours.scales.items();
  int wrong = 0;
  for (int64_t i = 0; i < ours.scales.items(); ++i) {
    const int level = check == file.end() ? 2 : check->second.data[i];
    const bool scale = by_values || ours.scales.data[i] == file.at(name + ".scales").data[i];
    const bool codes = std::memcmp(mine.data + i * bytes, theirs.data + i * bytes, bytes) == 0;
    wrong += (level >= 1 && !scale) || (level == 2 && !codes);
  }
  return wrong;
}

TEST_CASE("every recipe gives its library's bytes") {
  const auto folder = testing::Vectors("recipes");
  if (!folder) return;
  std::map<std::string_view, int> compared;
  for (const auto& entry : std::filesystem::directory_iterator(*folder)) {
    if (entry.path().extension() != ".safetensors") continue;
    const TensorMap file = ReadSafetensors(entry.path()).tensors;
    for (const Recipe& recipe : Recipes()) {
      const std::string name(recipe.name);
      if (!file.contains(name + ".codes") && !file.contains(name + ".values")) continue;
      INFO(entry.path().filename().string(), " ", name);
      ++compared[recipe.name];
      QuantizeOptions options;
      if (!recipe.nv.hadamard) options.amax = Values(file.at("tensor_amax"))[0];
      OnEveryTarget(
          [&] { CHECK(WrongBlocks(Quantize(file.at("x"), recipe, options), file, name) == 0); });
      const Quantized ours = Quantize(file.at("x"), recipe, options);
      for (const char* suffix : {".global", ".amax"}) {
        if (file.contains(name + suffix)) {
          CHECK(ours.global->stored == Values(file.at(name + suffix))[0]);
        }
      }
      if (recipe.nv.hadamard) {
        CHECK(SameBytes(HadamardTransform(file.at("x")), file.at(name + ".transformed")));
      }
      if (file.contains(name + ".raw"))
        CHECK(SameBytes(ToGgmlBlocks(ours), file.at(name + ".raw")));
    }
  }
  CHECK(compared.size() == 29);
}

// Blocks of random bits, of ties under many scales, of zeros, and of ordinary numbers.
Tensor Adversarial(DType dtype, const Shape& shape, bool wide_range) {
  std::mt19937 random(7);
  std::vector<double> values = Values(Gaussian(DType::kF32, shape));
  const FloatFormat& format = *Info(dtype).format;
  for (size_t first = 0; first < values.size(); first += 32) {
    const unsigned kind = random() % 6;
    const int exponent = static_cast<int>(wide_range ? random() % 290 - 155 : random() % 24 - 20);
    for (size_t i = first; i < first + 32; ++i) {
      const double tie = (static_cast<int>(random() % 97) - 48) / 8.0;
      if (kind == 0 && wide_range) values[i] = Decode(format, random());
      if (kind == 1) values[i] = std::ldexp(tie, exponent);
      if (kind == 2) values[i] = std::ldexp(values[i], exponent);
      if (kind == 3) values[i] = i % 3 == 0 ? std::ldexp(tie, exponent) : tie * 0;
      if (kind == 4)
        values[i] = i % 16 == 0 ? 6 : Decode(format, Encode(format, tie) + random() % 3 - 1);
      if (kind == 4 && tie == 0) values[i] = -Decode(format, 1);
    }
  }
  return FloatTensor(dtype, shape, values);
}

// One code to a byte, then the scales, by the scalar definition alone.
std::vector<uint8_t> ByDefinition(const Tensor& x, const Recipe& recipe) {
  const FloatEnvironment environment;
  const std::vector<double> wide = Values(x);
  const std::vector<float> values(wide.begin(), wide.end());
  float amax = 0;
  for (const float v : values) amax = std::isfinite(v) ? std::max(amax, std::abs(v)) : amax;
  const BlockQuantizer quantizer(recipe, *Info(x.dtype).format, amax);
  const int64_t block = recipe.format.block;
  const int64_t columns = x.shape[1];
  std::vector<uint8_t> bytes(values.size());
  for (int64_t first = 0; first < std::ssize(values); first += block) {
    const int64_t top = first / columns / recipe.nv.tile_rows * recipe.nv.tile_rows;
    std::vector<float> tile;
    for (int64_t row = top; row < std::min(top + recipe.nv.tile_rows, x.shape[0]); ++row) {
      std::copy_n(&values[row * columns + first % columns], block, std::back_inserter(tile));
    }
    const uint8_t scale = quantizer.Quantize(std::span(values).subspan(first, block),
                                             LargestMagnitude(tile), &bytes[first]);
    bytes.push_back(scale);
  }
  return bytes;
}

std::vector<uint8_t> Unpacked(const Quantized& quantized) {
  std::vector<uint8_t> bytes;
  for (const uint8_t item : quantized.codes.bytes()) {
    if (quantized.format.element == kE2M1) {
      bytes.insert(bytes.end(), {uint8_t(item & 15), uint8_t(item >> 4)});
    } else {
      bytes.push_back(item);
    }
  }
  std::ranges::copy(quantized.scales.bytes(), std::back_inserter(bytes));
  return bytes;
}

TEST_CASE("every SIMD target and thread count gives the bits of the scalar definition") {
  const int threads = omp_get_max_threads();
  for (const DType dtype : {DType::kBf16, DType::kF16, DType::kF32}) {
    for (const bool wide_range : {false, true}) {
      const Tensor x = Adversarial(dtype, {75, 928}, wide_range);
      for (const Recipe& recipe : Recipes()) {
        if (recipe.nv.hadamard) continue;
        INFO(recipe.name, " ", Info(dtype).name, " ", wide_range);
        const std::vector<uint8_t> expected = ByDefinition(x, recipe);
        int run = 0;
        OnEveryTarget([&] {
          omp_set_num_threads(1 + run++ % 3);
          CHECK((Unpacked(Quantize(x, recipe)) == expected));
        });
      }
    }
  }
  omp_set_num_threads(threads);
}

TEST_CASE("the caller's rounding mode changes nothing") {
  const Tensor x = Gaussian(DType::kF32, {64, 64});
  for (const Recipe& recipe : Recipes()) {
    const Quantized expected = Quantize(x, recipe);
    const Tensor values = Dequantize(expected);
    const FloatEnvironment upward(FE_UPWARD);
    const Quantized ours = Quantize(x, recipe);
    CHECK((Unpacked(ours) == Unpacked(expected)));
    CHECK(SameBytes(Dequantize(ours), values));
  }
}

TEST_CASE("one block, worked out by hand") {
  const Tensor x = FloatTensor(DType::kF32, {32}, {7, -5, 2.5, 0.75, -0.125, -0.0, 3.5, 1});
  const auto hex = [&](const char* recipe) {
    const std::vector<uint8_t> bytes = Unpacked(Quantize(x, FindRecipe(recipe)));
    std::string text = fmt::format("{:02X} ", bytes[32]);
    for (int i = 0; i < 8; ++i) text += fmt::format("{:X}", bytes[i]);
    return text;
  };
  CHECK(hex("mx_torchao_floor") == "7F 7E428862");
  CHECK(hex("mx_ggml") == "7F 7E410052");
  CHECK(hex("mx_aiter_even") == "80 6C218841");
  CHECK(hex("mx_aiter_away") == "80 6D318841");
  CHECK(hex("nv_torchao_single") == "39 7E418852");
}

TEST_CASE("the open cases have the documented answers") {
  for (const Recipe& recipe : Recipes()) {
    if (recipe.nv.hadamard) continue;
    INFO(recipe.name);
    const Quantized zeros = Quantize(NewTensor(DType::kBf16, {2, 32}).tensor, recipe);
    CHECK(std::ranges::count(Values(Dequantize(zeros)), 0.0) == 64);

    std::vector<double> values(96, 1.5);
    values[0] = NAN;
    values[32] = -INFINITY;
    const Quantized special = Quantize(FloatTensor(DType::kF32, {96}, values), recipe);
    const std::vector<double> back = Values(Dequantize(special));
    CHECK(special.nonfinite_blocks == 2);
    CHECK(special.scales.data[0] == NanCode(recipe.format.scale));
    CHECK(special.codes.data[1] == 0);
    CHECK(std::isnan(back[32]) == (recipe.format.scale == kE8M0));
    CHECK(back[95] == doctest::Approx(1.5).epsilon(0.02));
  }
}

TEST_CASE("dequantizing equals code times scale on every target") {
  for (const BlockFormat& format : kBlockFormats) {
    if (!format.scaled()) continue;
    const Shape shape = {3, 37, 3 * format.block};
    const Quantized q{format, RandomBytes(DType::kU8, CodesShape(format, shape)),
                      RandomBytes(DType::kU8, ScalesShape(format, shape), 2),
                      GlobalScale{.form = GlobalForm::kDivisor, .per_matrix = {3, 0.7F, 11}}};
    const std::vector<uint8_t> codes = Unpacked(q);
    std::vector<double> expected(ItemCount(shape));
    for (size_t i = 0; i < expected.size(); ++i) {
      const auto scale = static_cast<float>(Decode(format.scale, q.scales.data[i / format.block]));
      expected[i] = static_cast<float>(Decode(format.element, codes[i])) *
                    (scale / q.global->per_matrix[i * 3 / expected.size()]);
    }
    for (const DType dtype : {DType::kF32, DType::kBf16, DType::kF16}) {
      INFO(format.name, " ", Info(dtype).name);
      OnEveryTarget(
          [&] { CHECK(SameBytes(Dequantize(q, dtype), FloatTensor(dtype, shape, expected))); });
    }
  }
}

TEST_CASE("ggml's blocks pair elements half a block apart, and lose nothing") {
  for (const BlockFormat& format : {kMxfp4, kNvfp4}) {
    const Shape shape = {300, 128};
    const Quantized q{format, RandomBytes(DType::kU8, CodesShape(format, shape)),
                      RandomBytes(DType::kU8, ScalesShape(format, shape), 2)};
    const std::vector<uint8_t> codes = Unpacked(q);
    OnEveryTarget([&] {
      const Tensor stream = ToGgmlBlocks(q);
      CHECK(stream.data[0] == q.scales.data[0]);
      CHECK(stream.data[format == kNvfp4 ? 7 : 4] == (codes[3] | codes[3 + format.block / 2] << 4));
      CHECK((Unpacked(FromGgmlBlocks(stream, format)) == codes));
    });
  }
}

TEST_CASE("what cannot be quantized is refused with the reason") {
  const Recipe& recipe = FindRecipe("NV-TE");
  const Tensor x = Gaussian(DType::kF32, {3, 16});
  CHECK_CONTAINS(ErrorOf([&] { Quantize(Permute(x, {1, 0}), recipe); }), "multiple of 16");
  CHECK_CONTAINS(ErrorOf([&] { Quantize(RandomBytes(DType::kU8, {32}), recipe); }), "not U8 [32]");
  CHECK_CONTAINS(ErrorOf([&] { Quantize(x, recipe, {.amax = -1}); }), "not negative");
  CHECK_CONTAINS(ErrorOf([&] { Quantize(x, FindRecipe("nv_te_rht")); }), "16 rows");
  CHECK_CONTAINS(ErrorOf([] { FindRecipe("nv_modelop"); }), "Did you mean nv_modelopt?");
}

}  // namespace
}  // namespace fpemu
