// The drift study against the scalar reference, and the pieces of the HTML report.
#include <set>

#include "drift/patch.h"
#include "fpemu/emu/generate.h"
#include "fpemu/emu/reference.h"
#include "fpemu/emu/row_reader.h"
#include "fpemu/verify/html.h"
#include "fpemu/verify/verify.h"
#include "testing.h"

namespace fpemu {
namespace {

Case WithOutput(const GenerateOptions& options) {
  Case input = Generate(options);
  input.tensors["out"] = Emulate(Resolve(input), ArithmeticOf(input), *MakeCpuEngine());
  return input;
}

// The RMS distance of an arithmetic's sums from the true ones, over the start of K.
double ErrorAtDepth(const Problem& problem, const Arithmetic& arithmetic, int64_t depth) {
  const Plan plan = MakePlan(problem, arithmetic);
  const RowReader a(problem.a, plan.datapath.a, depth);
  const RowReader b(problem.branches[0].b, plan.datapath.b, depth);
  double squares = 0;
  for (int64_t i = 0; i < problem.outputs(); ++i) {
    const int64_t batch = i / problem.n / problem.m;
    const std::vector<Unpacked> x = a.Read(batch, i / problem.n % problem.m);
    const std::vector<Unpacked> y = b.Read(batch, i % problem.n);
    double error = ReferenceSum(plan.datapath, plan.path, x, y, 0);
    for (int64_t k = 0; k < depth; ++k) {
      error -= ValueOf(x[k], plan.datapath.a.fraction_bits()) *
               ValueOf(y[k], plan.datapath.b.fraction_bits());
    }
    squares += error * error;
  }
  return std::sqrt(squares / static_cast<double>(problem.outputs()));
}

TEST_CASE("the drift study has the scalar reference's errors and bits, for every unit") {
  const std::vector<Metadata> all = {
      {{"a_format", "nvfp4"}, {"sfa_layout", "blocked_128x4"}, {"unit", "blackwell"}},
      {{"a_format", "e4m3"}, {"b_layout", "transposed"}, {"unit", "hopper"}, {"k_slice", "128"}},
      {{"a_format", "bf16"}, {"batch_axis", "last"}, {"unit", "ampere"}},
      {{"a_format", "tf32"}, {"unit", "ampere"}},
      {{"a_format", "mxfp6_e3m2"}, {"b_format", "mxfp8_e5m2"}, {"unit", "sm120"}}};
  for (const Metadata& settings : all) {
    INFO(settings.at("a_format"));
    const Case input = WithOutput({2, 5, 7, 576, "outliers", 1, false, Settings(settings)});
    const Problem problem = Resolve(input);
    const Report report = Verify(input, *MakeCpuEngine(), {.study_drift = true});
    const DriftStudy study = report.study.value_or(DriftStudy());
    REQUIRE(study.sampled == 70);
    REQUIRE(study.depths == std::vector<int64_t>{64, 128, 256, 576});
    CHECK(study.units.size() > 2);
    CHECK(study.units[0].units[0] == settings.at("unit"));
    const std::vector<double> own = Values(input.tensors.at("out"));
    for (const UnitDrift& unit : study.units) {
      INFO(unit.units.back());
      Arithmetic arithmetic = ArithmeticOf(input);
      arithmetic.unit = &FindUnit(unit.units.back());
      for (size_t d = 0; d < study.depths.size(); ++d) {
        CHECK(std::abs(unit.growth[d] - ErrorAtDepth(problem, arithmetic, study.depths[d])) <=
              1e-13 * study.rms_sums[d]);
      }
      const std::vector<double> other =
          Values(Emulate(problem, arithmetic, *MakeReferenceEngine()));
      int64_t differing = 0;
      for (size_t i = 0; i < own.size(); ++i) differing += own[i] != other[i] ? 1 : 0;
      CHECK(unit.differing == differing);
    }
  }
}

TEST_CASE("the drift study runs only when asked, and says that it is a sample") {
  const Case input = WithOutput({1, 96, 128, 1024});
  CHECK(!Verify(input, *MakeCpuEngine()).study);
  const Report report = Verify(input, *MakeCpuEngine(), {.study_drift = true});
  CHECK_CONTAINS(ToText(report), "on a sample of");
  CHECK_CONTAINS(ToHtml(report), "on a sample of");
}

TEST_CASE("a sample holds no output twice, reaches all over, and keeps to its budget") {
  for (const Shape& sizes : {Shape{1, 4096, 4096, 7168}, Shape{8, 7168, 1, 16384},
                             Shape{5000, 1, 1, 2048}, Shape{3, 700, 900, 16}}) {
    const Problem problem = {sizes[0], sizes[1], sizes[2], sizes[3], {}, {Branch{}}};
    constexpr int64_t kProducts = 1 << 26;
    std::set<Position> seen;
    int64_t count = 0;
    for (const drift::Patch& patch : drift::SamplePatches(problem, kProducts)) {
      for (int64_t i = 0; i < patch.size(); ++i, ++count) seen.insert(patch.At(i));
    }
    CHECK(std::ssize(seen) == count);
    CHECK(count * problem.k <= kProducts);
    REQUIRE(count >= 256);
    const Position last = *seen.rbegin();
    CHECK(last.batch < problem.batch);
    CHECK((last.row < problem.m && last.row >= problem.m * 3 / 4));
    CHECK((last.column < problem.n && last.column >= problem.n * 3 / 4));
  }
}

TEST_CASE("a fragment is one element in which all of a report's text is escaped") {
  Report report = Verify(WithOutput({1, 8, 8, 64}), *MakeCpuEngine());
  const std::string hostile = "<x y=\"'&\xFF\x1B";
  report.device = report.bound.name = hostile;
  report.verdict = Verdict::kWrong;
  report.causes = {{hostile, hostile, true, hostile, hostile, {}, {hostile}}};
  report.findings = {{hostile, hostile, 0.5, {{hostile, {1.5}}}}};
  report.warnings = {hostile};
  const std::string html = ToHtmlFragment(report, hostile);
  CHECK(html.starts_with("<div class=\"fpemu"));
  CHECK(html.ends_with("</div>\n"));
  CHECK(html.find("<x") == std::string::npos);
  CHECK(html.find_first_of("\xFF\x1B") == std::string::npos);
  CHECK_CONTAINS(html, "&#60;x y=&#34;&#39;&#38;\uFFFD\\x1b");
  CHECK(html.find("Confirmed cause") < html.find("Error map"));
}

TEST_CASE("the busiest error map stays under a megabyte") {
  Report report = {.m = 4096, .n = 4096, .outputs = 1 << 24, .map = {16, 16, 256, 256}};
  for (int i = 0; i < 256 * 256; ++i)
    report.map.cells.push_back({256, i % 2 * 255 + 1, i % 4 / 2 * (i % 2 * 255 + 1)});
  CHECK(ToHtml(report).size() < 1'000'000);
}

TEST_CASE("commands are quoted for the shell") {
  CHECK(ShellCommand({"fpemu", "a=x.pt:w", "", "it's", "~/$x", "a\n'"}) ==
        R"(fpemu a=x.pt:w '' 'it'\''s' '~/$x' $'a\x0a\x27')");
}

}  // namespace
}  // namespace fpemu
