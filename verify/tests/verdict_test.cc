// Correct kernels must pass whatever their order of addition, and small faults must not.
#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "fpemu/emu/generate.h"
#include "fpemu/emu/row_reader.h"
#include "fpemu/verify/verify.h"
#include "judge/rounding/partial_sums.h"
#include "testing.h"

namespace fpemu {
namespace {

constexpr int kM = 24;
constexpr int kN = 20;

struct Product {
  Product(const std::string& format, const std::string& profile, int64_t k, uint64_t seed = 0)
      : input(Generate(
            {1, kM, kN, k, profile, seed, false, Settings(Metadata{{"a_format", format}})})),
        a(k, kM),
        b(k, kN) {
    const Problem problem = Resolve(input);
    for (const auto& [operand, dense] : {std::pair(&problem.a, &a), {&problem.branches[0].b, &b}}) {
      const RowReader reader(*operand, {operand->format}, k);
      for (int64_t r = 0; r < dense->cols(); ++r) {
        std::ranges::transform(reader.Read(0, r), dense->col(r).begin(), [&](const Unpacked& x) {
          return ValueOf(x, reader.reading().fraction_bits());
        });
      }
    }
  }

  // One f32 addition for each product.
  Eigen::MatrixXf Sum(const std::vector<int>& order, bool truncates) const {
    Eigen::MatrixXf sums(kN, kM);
    for (int i = 0; i < kM * kN; ++i) {
      const float* x = a.col(i / kN).data();
      const float* y = b.col(i % kN).data();
      float sum = 0;
      for (const int k : order) {
        const double next = sum + double{x[k]} * y[k];
        sum = static_cast<float>(
            truncates ? std::bit_cast<double>(std::bit_cast<uint64_t>(next) >> 29 << 29) : next);
      }
      sums(i) = sum;
    }
    return sums;
  }

  std::vector<Eigen::MatrixXf> CorrectSums() const {
    std::vector<Eigen::MatrixXf> all = {b.transpose() * a};
    std::vector<int> order(a.rows());
    std::iota(order.rbegin(), order.rend(), 0);
    for (int round = 0; round < 2; ++round) {
      for (const bool truncates : {false, true}) all.push_back(Sum(order, truncates));
      std::shuffle(order.begin(), order.end(), std::mt19937(1));
    }
    return all;
  }

  Report Judge(const Eigen::MatrixXf& sums, const FloatFormat& format,
               Rounding rounding = Rounding::kNearestEven) const {
    const NewTensor out(DTypeOf(format), {kM, kN});
    const int bytes = out.tensor.item_bytes();
    for (int i = 0; i < kM * kN; ++i)
      StoreItem(out.data + i * bytes, bytes, Cast(format, sums(i), rounding));
    Case judged = input;
    judged.tensors["out"] = out.tensor;
    return Verify(judged, *MakeCpuEngine(), {.diagnose = false});
  }

  Case input;
  Eigen::MatrixXf a;
  Eigen::MatrixXf b;
};

TEST_CASE("correct kernels pass in any order") {
  for (const char* format : {"nvfp4", "mxfp4"}) {
    for (const char* profile : {"gaussian", "positive", "outliers"}) {
      for (const int k : {64, 1024, 16384}) {
        const Product product(format, profile, k);
        for (const Eigen::MatrixXf& sums : product.CorrectSums()) {
          for (const FloatFormat& out : {kF32, kF16, kBf16}) {
            const Report report = product.Judge(sums, out);
            CHECK_MESSAGE(report.Passes(), format, " ", profile, " ", k, " ", ToText(report));
          }
        }
      }
    }
  }
}

TEST_CASE("correct kernels pass on 16-bit data and on widely spread scales") {
  for (const auto& inputs : {std::pair<std::string, std::string>("f16", "positive"),
                             {"bf16", "gaussian"},
                             {"e4m3", "outliers"},
                             {"nvfp4", "adversarial"},
                             {"mxfp4", "adversarial"},
                             {"bf16", "adversarial"}}) {
    const Product product(inputs.first, inputs.second, 2048);
    for (const Eigen::MatrixXf& sums : product.CorrectSums()) {
      const Report report = product.Judge(sums, kF32);
      CHECK_MESSAGE(report.Passes(), inputs.first, " ", inputs.second, " ", ToText(report));
    }
  }
}

TEST_CASE("small faults fail at a K of 8192") {
  for (const char* format : {"nvfp4", "mxfp4"}) {
    for (const char* profile : {"gaussian", "positive", "outliers"}) {
      INFO(std::string(format), " ", std::string(profile));
      const Product product(format, profile, 8192);
      for (const Eigen::MatrixXf& sums : product.CorrectSums()) {
        for (const FloatFormat& out : {kF16, kBf16})
          CHECK(Name(product.Judge(sums, out, Rounding::kTowardZero).verdict) == "lossy");
      }
      const Eigen::MatrixXf sums = product.b.transpose() * product.a;
      const Eigen::MatrixXf lost =
          sums - product.b.middleRows(4000, 16).transpose() * product.a.middleRows(4000, 16);
      for (const FloatFormat& out : {kF32, kF16, kBf16})
        CHECK(Name(product.Judge(lost, out).verdict) == "wrong");
      Eigen::MatrixXf nudged = sums;
      for (const int i : {3, 77, 200, 311, 479}) nudged(i) += 0.003F * sums.cwiseAbs().maxCoeff();
      const Report report = product.Judge(nudged, kF32);
      CHECK(Name(report.verdict) == "wrong");
      CHECK(report.out_of_bound == 5);
    }
  }
}

Report JudgeEmulated(Case input, const Metadata& kernel) {
  const Case run = {input.tensors, Settings(input.settings).Update(Settings(kernel))};
  input.tensors["out"] = Emulate(Resolve(run), ArithmeticOf(run), *MakeCpuEngine());
  return Verify(input, *MakeCpuEngine());
}

TEST_CASE("the search finds the unit and the path") {
  const auto found = [](const char* format, const char* profile, const Metadata& kernel) {
    const Report report = JudgeEmulated(
        Generate({2, 12, 20, 1536, profile, 1, false, Settings(Metadata{{"a_format", format}})}),
        kernel);
    return std::string(Name(report.verdict)) + ": " + Describe(report.arithmetic.arithmetic);
  };
  CHECK(found("nvfp4", "outliers", {{"unit", "sm120"}}) == "bit-exact: blackwell");
  CHECK(found("nvfp4", "adversarial", {{"unit", "b200"}, {"k_slice", "320"}}) ==
        "bit-exact: blackwell, K in slices of 320");
  CHECK(found("mxfp4", "adversarial", {{"unit", "blackwell_mxf8f6f4"}}) ==
        "bit-exact: blackwell_mxf8f6f4");
  CHECK(found("mxfp4", "gaussian", {{"unit", "blackwell"}}) == "bit-exact: exact");
  CHECK(found("f16", "gaussian", {{"unit", "mi300x"}}) == "bit-exact: cdna3");
  CHECK(found("bf16", "gaussian", {{"unit", "fp32"}, {"k_slice", "32"}, {"k_ways", "4"}}) ==
        "bit-exact: fp32, K in slices of 32 dealt to 4 accumulators");
  CHECK(found("e4m3", "gaussian", {{"unit", "l4"}}) == "bit-exact: ada");
  CHECK(found("e5m2", "outliers", {{"unit", "hopper_mma"}}) == "bit-exact: hopper_mma");
  CHECK(found("f16", "gaussian", {{"unit", "hopper"}, {"acc_dtype", "f16"}}) ==
        "lossy: hopper, f16 accumulator");
  CHECK(
      found("bf16", "gaussian", {{"unit", "hopper"}, {"k_slice", "384"}, {"partial_dtype", "bf16"}})
          .starts_with("lossy: "));
}

TEST_CASE("16-bit partial sums are found on a split of K in multiples of 8") {
  for (const auto& [m, n, k, slice] : {std::array{2, 17, 8805, 736}, {8, 24, 7171, 1800}}) {
    Case input = Generate({1, m, n, k, "gaussian", 1, false,
                           Settings(Metadata{{"a_format", "bf16"}, {"out_dtype", "bf16"}})});
    Case kernel = input;
    kernel.settings.Set("unit", "hopper")
        .Set("k_slice", std::to_string(slice))
        .Set("partial_dtype", "bf16");
    input.tensors["out"] = Emulate(Resolve(kernel), ArithmeticOf(kernel), *MakeCpuEngine());
    const Report report = Verify(input, *MakeCpuEngine());
    CHECK(Name(report.verdict) == "lossy");
    CHECK(report.arithmetic.arithmetic.path.k_slice == slice);
    CHECK(report.causes.at(0).confirmed);
    CHECK_CONTAINS(report.causes.at(0).fix, "allow_bf16_reduced_precision_reduction");
  }
}

TEST_CASE("the quick limit on partial sums is never below their measured size") {
  for (const char* format : {"nvfp4", "mxfp4", "bf16", "e4m3"}) {
    for (const char* profile : {"gaussian", "positive", "outliers", "faint", "adversarial"}) {
      const Product product(format, profile, 480);
      const Problem problem = Resolve(product.input);
      const RowReader reader(problem.a, {problem.a.format}, problem.k);
      for (int i = 0; i < kM * 4; ++i) {
        const judge::ScaledRow x(reader, 0, i % kM);
        const judge::ScaledRow y(reader, 0, i / kM);
        const judge::PartialSums measured = judge::MeasurePartialSums(x, y);
        const judge::PartialSums limit = judge::LargestPartialSums(x, y);
        CHECK((std::abs(measured.sum) <= limit.sum && measured.spread <= limit.spread &&
               measured.walk <= limit.walk));
      }
    }
  }
}

TEST_CASE("a 16-bit output that was saved as f32") {
  const Product product("nvfp4", "gaussian", 256);
  const Eigen::MatrixXf sums = product.b.transpose() * product.a;
  const Report report =
      product.Judge(sums.unaryExpr([](float x) { return RoundTo(kBf16, x); }), kF32);
  CHECK(Name(report.verdict) == "lossy");
  CHECK(report.causes.at(0).settings.Get(key::kOutDtype) == kBf16);
}

TEST_CASE("scales that are lost on widening to f16 must be declared") {
  Case input = Generate(
      {1, 24, 24, 256, "adversarial", 0, false, Settings(Metadata{{"a_format", "mxfp4"}})});
  const Metadata kernel = {{"unit", "hopper"}, {"widen_to", "f16"}};
  CHECK(Name(JudgeEmulated(input, kernel).verdict) == "wrong");
  input.settings.Set("widen_to", "f16");
  CHECK(Name(JudgeEmulated(input, kernel).verdict) == "bit-exact");
}

TEST_CASE("one output is too few to name a unit that was not declared") {
  Case input =
      Generate({1, 1, 1, 2048, "gaussian", 0, false, Settings(Metadata{{"a_format", "f16"}})});
  CHECK(Name(JudgeEmulated(input, {{"unit", "hopper"}}).verdict) == "rounding");
  input.settings.Set("unit", "hopper");
  CHECK(Name(JudgeEmulated(input, {}).verdict) == "bit-exact");
}

TEST_CASE("NaNs pass only where the inputs explain them") {
  Product product("nvfp4", "gaussian", 64);
  Eigen::MatrixXf sums = product.b.transpose() * product.a;
  sums.row(3).setConstant(-std::nanf("1"));
  CHECK(product.Judge(sums, kBf16).out_of_bound == kM);

  Tensor& scales = product.input.tensors["sfb"];
  std::vector<uint8_t> bytes(scales.bytes().begin(), scales.bytes().end());
  bytes[3 * 4 + 2] = 0xFF;
  scales = CopyTensor(scales.dtype, scales.shape, bytes);
  const Report report = product.Judge(sums, kBf16);
  CHECK(report.Passes());
  CHECK(report.telling == kM * (kN - 1));
  CHECK_CONTAINS(report.warnings.at(0), "\"sfb\" holds 1 (first 0xff at row 3, column 2)");

  scales = NewTensor(scales.dtype, scales.shape).tensor;
  CHECK_CONTAINS(testing::ErrorOf([&] { product.Judge(Eigen::MatrixXf::Zero(kN, kM), kF32); }),
                 "cannot tell a right kernel from a wrong one");
}

}  // namespace
}  // namespace fpemu
