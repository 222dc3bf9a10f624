// Cases in the forms in which users have them, against a plain product in Eigen.
#include <Eigen/Core>
#include <algorithm>
#include <cmath>

#include "fpemu/emu/engine.h"
#include "fpemu/emu/generate.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/recipe.h"
#include "testing.h"

namespace fpemu {
namespace {

using Dense = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

// Of a case with linear layouts. Sums of Gaussian FP4 products are exact in doubles.
Dense Widened(const Case& input, const std::string& name) {
  Tensor data = input.tensors.at(name);
  if (data.dtype == DType::kU8) data.dtype = DType::kF4;
  std::vector<double> values = Values(data);
  if (input.tensors.contains("sf" + name)) {
    const std::vector<double> scales = Values(input.tensors.at("sf" + name));
    for (size_t i = 0; i < values.size(); ++i)
      values[i] *= scales[i / (values.size() / scales.size())];
  }
  return Eigen::Map<Dense>(values.data(), data.shape[0], std::ssize(values) / data.shape[0]);
}

Tensor Run(const Case& input) {
  return Emulate(Resolve(input), ArithmeticOf(input), *MakeCpuEngine());
}

bool Same(const Tensor& x, const Tensor& y) {
  return x.shape == y.shape && std::ranges::equal(Contiguous(x).bytes(), Contiguous(y).bytes());
}

void CheckOutputs(const Case& input, const FloatFormat& format,
                  const std::function<float(int64_t, int64_t)>& expected) {
  const Tensor out = Run(input);
  REQUIRE(out.dtype == DTypeOf(format));
  int wrong = 0;
  for (int64_t i = 0; i < out.items(); ++i) {
    wrong += LoadItem(out.data + i * out.item_bytes(), out.item_bytes()) !=
             Encode(format, expected(i / out.shape[1], i % out.shape[1]));
  }
  CHECK(wrong == 0);
}

Case Made(int64_t m, int64_t n, int64_t k, const Metadata& settings = {}, int64_t batch = 1) {
  return Generate({batch, m, n, k, "gaussian", 3, false, Settings(settings)});
}

Tensor Floats(const Shape& shape) {
  std::vector<float> values(ItemCount(shape));
  for (size_t i = 0; i < values.size(); ++i) values[i] = 0.37F * static_cast<float>(i % 11) - 1.3F;
  return CopyTensor(DType::kF32, shape, values);
}

TEST_CASE("alpha and bias and acc") {
  Case input = Made(5, 7, 80);
  const Dense sums = Widened(input, "a") * Widened(input, "b").transpose();
  input.tensors.insert({{"alpha", Floats({5, 1})}, {"bias", Floats({7})}, {"acc", Floats({5, 7})}});
  const std::vector<double> x = Values(Floats({35}));
  const auto sum = [&](int64_t r, int64_t c) {
    return static_cast<float>(sums(r, c) + x[r * 7 + c]);
  };
  CheckOutputs(input, kF32, [&](int64_t r, int64_t c) {
    return std::fma(static_cast<float>(x[r]), sum(r, c), static_cast<float>(x[c]));
  });
  input.settings.Set("epilogue", "separate").Set("out_dtype", "bfloat16");
  CheckOutputs(input, kBf16, [&](int64_t r, int64_t c) {
    return static_cast<float>(x[r]) * sum(r, c) + static_cast<float>(x[c]);
  });
}

TEST_CASE("the dual GEMM") {
  Case input = Generate({.m = 9, .n = 20, .k = 64, .dual = true});
  const Dense gate = Widened(input, "a") * Widened(input, "b1").transpose();
  const Dense up = Widened(input, "a") * Widened(input, "b2").transpose();
  const auto gated = [](float g, float slope, float u) {
    return g / (1 + static_cast<float>(std::exp(-double{slope * g}))) * u;
  };
  CheckOutputs(input, kF32, [&](int64_t r, int64_t c) { return gated(gate(r, c), 1, up(r, c)); });
  input.settings.Set("activation", "swiglu_oai");
  CheckOutputs(input, kF32, [&](int64_t r, int64_t c) {
    return gated(std::min<float>(gate(r, c), 7), 1.702F, std::clamp<float>(up(r, c), -7, 7) + 1);
  });
}

TEST_CASE("the software exponential is correctly rounded") {
  for (uint32_t bits = 0; bits < 0x43000000; bits += 997) {
    for (const float x : {std::bit_cast<float>(bits), -std::bit_cast<float>(bits)}) {
      if (Exp(x) != static_cast<float>(std::exp(static_cast<long double>(x)))) FAIL("x = ", x);
    }
  }
  CHECK(std::isnan(Exp(std::nanf(""))));
}

TEST_CASE("slices of K are rounded and added in order") {
  Case input =
      Generate({.m = 6,
                .n = 6,
                .k = 400,
                .profile = "outliers",
                .settings = Settings(Metadata{{"k_slice", "144"}, {"partial_dtype", "bf16"}})});
  const Dense a = Widened(input, "a");
  const Dense b = Widened(input, "b");
  CheckOutputs(input, kF32, [&](int64_t r, int64_t c) {
    float total = 0;
    for (const int first : {0, 144, 288}) {
      const int length = std::min(144, 400 - first);
      total += Decode(
          kBf16,
          Encode(kBf16, static_cast<float>(
                            a.row(r).segment(first, length).dot(b.row(c).segment(first, length)))));
    }
    return total;
  });
}

TEST_CASE("16-bit A against FP4 B and A quantized on the way") {
  Case input = Made(4, 32, 256, {{"a_format", "bf16"}, {"b_format", "mxfp4"}});
  const Dense sums = Widened(input, "a") * Widened(input, "b").transpose();
  CheckOutputs(input, kF32, [&](int64_t r, int64_t c) { return static_cast<float>(sums(r, c)); });

  const Quantized a = Quantize(input.tensors.at("a"), FindRecipe("mx_aiter_even"));
  Case quantized = {input.tensors, Settings(Metadata{{"a_format", "mxfp4"}})};
  quantized.tensors["a"] = a.codes;
  quantized.tensors["sfa"] = a.scales;
  // As aiter's Triton kernel views them: only the byte counts still say anything.
  input.settings = Settings(Metadata{{"a_recipe", "mx_aiter_even"},
                                     {"b_layout", "aiter_data_16x16"},
                                     {"sfb_layout", "aiter_scale"}});
  input.tensors["b"] = Reinterpret(ToLayout(input.tensors["b"], FindLayout("aiter_data_16x16")),
                                   DType::kU8, {2, 2048});
  input.tensors["sfb"] =
      Reinterpret(ToLayout(input.tensors["sfb"], FindLayout("aiter_scale")), DType::kU8, {8, 256});
  CHECK(Same(Run(input), Run(quantized)));
}

TEST_CASE("the GEMV leaderboard's tensors") {
  const Case plain = Made(130, 128, 96, {}, 3);
  const Tensor all = Run(plain);
  Tensor first_column = all;
  first_column.shape[2] = 1;
  for (const bool saved : {false, true}) {
    Case input = {{}, Settings(Metadata{{"batch_axis", "last"}, {"n", "1"}})};
    for (const auto& [name, tensor] : plain.tensors) {
      const Tensor view =
          name.starts_with("sf") ? ToSixDimensionalView(tensor) : Permute(tensor, {1, 2, 0});
      input.tensors[name] = saved ? Contiguous(view) : view;
    }
    CHECK(Same(Run(input), Permute(first_column, {1, 2, 0})));
  }
}

TEST_CASE("other forms of the same case") {
  const Case plain = Made(6, 10, 64, {{"a_format", "f16"}});
  Case input = {plain.tensors,
                Settings::FromMetadata({{"B-Layout", " Transposed "}, {"origin", "anything"}})};
  input.tensors["b"] = Contiguous(Permute(plain.tensors.at("b"), {1, 0}));
  CHECK(Same(Run(input), Run(plain)));
  // Raw codes, and values that were widened to be saved.
  input = plain;
  input.tensors["a"].dtype = DType::kI16;
  input.tensors["b"] = CopyTensor(DType::kF64, {10, 64}, Values(plain.tensors.at("b")));
  CHECK(Same(Run(input), Run(plain)));

  // FP4 in 32-bit words, and one B for every batch.
  const Case packed = Made(6, 10, 64);
  input = {packed.tensors};
  input.tensors["b"] = Reinterpret(packed.tensors.at("b"), DType::kI32, {10, 8});
  for (const char* name : {"a", "sfa"}) {
    const Tensor& tensor = packed.tensors.at(name);
    input.tensors[name] = Reinterpret(tensor, tensor.dtype, {2, 3, tensor.shape[1]});
  }
  CHECK(Same(Reinterpret(Run(input), DType::kF32, {6, 10}), Run(packed)));
}

TEST_CASE("windows cover each output once at any shape") {
  for (const Shape& shape : {Shape{1, 4793490, 1, 7168},
                             {1, 1, 9000001, 3},
                             {70000, 3, 5, 64},
                             {2, 5000, 7001, 100000}}) {
    const Problem problem = {shape[0], shape[1], shape[2], shape[3]};
    int64_t outputs = 0;
    for (const Window& window : Windows(problem)) {
      CHECK(window.size() < 5000000);
      outputs += window.size();
    }
    CHECK(outputs == problem.outputs());
  }
}

TEST_CASE("a case that does not fit says what would") {
  const auto message = [](Case input, const std::function<void(Case&)>& change) {
    input.settings = {};
    change(input);
    return testing::ErrorOf([&] { Run(input); });
  };
  const Case input = Made(6, 10, 128);
  const auto untouched = [](Case&) {};
  CHECK_CONTAINS(message(input, [](Case& c) { c.tensors.erase("sfb"); }),
                 "needs its block scales: add them as sfb=FILE");
  CHECK_CONTAINS(
      message(input, [](Case& c) { c.tensors["sfa"].dtype = c.tensors["sfb"].dtype = DType::kU8; }),
      "could be nvfp4 or mxfp4_block16");
  CHECK_CONTAINS(message(input, [](Case& c) { c.tensors["sfb"] = Made(6, 10, 64).tensors["sfb"]; }),
                 "is F8_E4M3 [10, 4], but nvfp4 with 10 rows and K = 128 needs [10, 8]");
  CHECK_CONTAINS(message(Made(6, 10, 128, {{"sfb_layout", "blocked_128x4"}}), untouched),
                 "It would fit with --sfb-layout blocked_128x4");
  CHECK_CONTAINS(
      message(Made(6, 10, 128, {{"a_format", "f16"}, {"b_layout", "transposed"}}), untouched),
      "--b-layout transposed");
  CHECK_CONTAINS(message(Made(6, 10, 128, {{"batch_axis", "last"}}, 3), untouched),
                 "--batch-axis last");
  CHECK_CONTAINS(message(input, [](Case& c) { c.tensors["out"] = Floats({6, 1}); }), "--n 1");
  CHECK_CONTAINS(message(input, [](Case& c) { c.tensors["bias"] = Floats({6}); }),
                 "the length N = 10");
  CHECK_CONTAINS(message(input,
                         [](Case& c) {
                           c.tensors["a"] = NewTensor(DType::kU8, {0, 64}).tensor;
                         }),
                 "at least one row");
  CHECK_CONTAINS(
      message(input, [](Case& c) { c.settings.Set("unit", "b200").Set("k_slice", "40"); }),
      "multiple of 16");
  CHECK_CONTAINS(message(Made(2, 2, 8, {{"a_format", "f32"}}),
                         [](Case& c) { c.settings.Set("unit", "h100"); }),
                 "--operand-dtype tf32");
  CHECK_CONTAINS(message(input,
                         [](Case& c) {
                           c.tensors["out"] = Floats({6, 10});
                           c.settings.Set("out_dtype", "bf16");
                         }),
                 "which bf16 does not have");
}

}  // namespace
}  // namespace fpemu
