#include "fpemu/verify/audit.h"

#include <algorithm>
#include <cmath>

#include "audit/layer_audit.h"
#include "audit/tolerance_test.h"
#include "diagnosis/fault.h"
#include "diagnosis/other_inputs.h"
#include "diagnosis/region.h"
#include "drift/sources.h"
#include "fpemu/emu/groups.h"
#include "fpemu/emu/like.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/ops/operation.h"

namespace fpemu {
namespace {

// The common faults of the catalogue, and typical instances of those that have a parameter.
diagnosis::Faults AuditedFaults(const diagnosis::Model& model) {
  diagnosis::Faults faults = diagnosis::Catalogue(model);
  std::erase_if(faults, [](const diagnosis::Fault& fault) { return !fault.common; });
  const Problem& problem = model.problem;
  const int64_t granules = (problem.k + diagnosis::kGranule - 1) / diagnosis::kGranule;
  for (const int64_t tail : {16, 64, 256}) {
    if (tail < problem.k)
      faults.push_back(
          diagnosis::KRangeFault(model, granules - tail / diagnosis::kGranule, granules, 0));
  }
  faults.push_back(diagnosis::PowerOfTwoFault(2));
  const auto add_loss = [&](const Metadata& steps) {
    faults.push_back(diagnosis::LossFault(problem, Settings(steps)));
  };
  if (problem.out_format != kF32) add_loss({{"out_rounding", "zero"}});
  if (problem.alpha) add_loss({{"alpha_dtype", "bf16"}});
  const std::string quarter = std::to_string((problem.k + 255) / 256 * 64);
  for (const char* format : {"bf16", "f16"}) {
    if (problem.k >= 256)
      add_loss({{"k_slice", quarter}, {"partial_dtype", format}, {"total_dtype", format}});
  }
  faults.push_back({{{.id = "unwritten",
                      .operand = "out",
                      .text = "The last row of the output is never written, and holds zeros."}},
                    diagnosis::kWriting,
                    [m = problem.m](diagnosis::Model& changed) {
                      changed.unwritten = [m](const Position& at) { return at.row == m - 1; };
                    }});
  return faults;
}

using audit::ToleranceTest;

class Auditor {
 public:
  Auditor(const Case& input, const Tolerance& tolerance, Engine& engine)
      : model_(input),
        faults_(AuditedFaults(model_)),
        tolerance_(tolerance),
        engine_(engine),
        right_{Emulate(model_.problem, {}, engine), model_.problem.out_placement} {}

  const diagnosis::Faults& faults() const { return faults_; }
  const diagnosis::Model& model() const { return model_; }
  const Problem& problem() const { return model_.problem; }

  // From now on the test expects the result of the sources. Returns their cosine with a right
  // kernel's output, or none if that output fails the test, which then cannot be of this kind.
  std::optional<double> Expect(const drift::Sources& sources) {
    if (const std::optional<std::string> missing = sources.Warning()) Fail("{}", *missing);
    unquantized_ = sources.Output(model_.problem, engine_);
    ToleranceTest test(tolerance_);
    for (const Window& window : diagnosis::RegionWindows(model_)) Compare(model_, window, test);
    if (test.Passes()) return test.cosine();
    if (tolerance_.cosine) {
      Fail(
          "a right kernel fails this test: its output has a cosine of {:.6g} with the product of "
          "the "
          "sources. Lower {}, or leave out the sources to compare with the quantized "
          "product.",
          test.cosine(), advice::Option("cosine"));
    }
    unquantized_.clear();
    return std::nullopt;
  }

  bool OutputIsFinite() const {
    const Tensor& out = right_.tensor;
    for (int64_t i = 0, bytes = out.item_bytes(), count = out.items(); i < count; ++i) {
      if (Unpack(model_.problem.out_format, LoadItem(out.data + i * bytes, bytes)).kind !=
          Kind::kFinite)
        return false;
    }
    return true;
  }

  // Most faults already fail in the last corner, where the ragged edges are too.
  ToleranceTest Run(const diagnosis::Fault& fault) const {
    diagnosis::Model faulty = model_;
    fault.apply(faulty);
    const auto last = [](int64_t size, int64_t count) {
      return Range{size - std::min(size, count), std::min(size, count)};
    };
    const Problem& whole = model_.problem;
    ToleranceTest corner(tolerance_);
    Compare(faulty,
            {last(whole.batch, 1), last(whole.m, whole.n < 32 ? 256 : 32), last(whole.n, 32)},
            corner);
    if (!corner.Passes(3)) return corner;
    ToleranceTest test(tolerance_);
    for (const Window& window : diagnosis::RegionWindows(faulty)) {
      if (tolerance_.cosine || test.Passes()) Compare(faulty, window, test);
    }
    return test;
  }

 private:
  void Compare(const diagnosis::Model& faulty, const Window& window, ToleranceTest& test) const {
    const Problem region = diagnosis::MakeRegion(faulty, window).problem;
    std::vector<uint32_t> codes(window.size());
    engine_.Run(region, faulty.arithmetic, WholeOutput(region), codes);
    const Problem& whole = model_.problem;
    const uint32_t* code = codes.data();
    for (int64_t line = 0; line < window.lines(); ++line) {
      for (Position at = window.LineStart(line); at.column < window.columns.end();
           ++at.column, ++code) {
        const double right = Decode(region.out_format, right_.At(at.batch, at.row, at.column));
        const int64_t i = (at.batch * whole.m + at.row) * whole.n + at.column;
        test.Add(faulty.unwritten && faulty.unwritten(at) ? 0 : Decode(region.out_format, *code),
                 right, unquantized_.empty() ? right : unquantized_[i]);
      }
    }
  }

  diagnosis::Model model_;
  diagnosis::Faults faults_;
  Tolerance tolerance_;
  Engine& engine_;
  Matrix right_;
  std::vector<float> unquantized_;  // empty if the test expects the right output
};

// Only what describes the tensors counts here: a right kernel is taken to give the exact sum.
Case WithoutArithmetic(const Case& input) {
  Case plain = {input.tensors, input.settings.WithoutArithmetic()};
  plain.settings.Set(key::kOutDtype, Resolve(input).out_format);
  // Raw codes of `acc` have the accumulator's format.
  if (const auto format = input.settings.Get(key::kAccDtype);
      format && input.tensors.contains("acc") && Info(input.tensors.at("acc").dtype).is_integer)
    plain.tensors.at("acc").dtype = DTypeOf(*format);
  return plain;
}

// A fault that the test misses in that group, it misses in the smaller ones too, as a rule.
Case LargestGroup(const Case& input) {
  return std::ranges::max(SplitGroups(input), {}, [](const Case& group) {
    return group.tensors.contains("a") ? group.tensors.at("a").items() : 0;
  });
}

}  // namespace

Tolerance ToleranceOf(std::optional<double> rtol, std::optional<double> atol,
                      std::optional<double> cosine) {
  const auto require_at_most = [](std::string_view name, double number, double most,
                                  std::string_view example) {
    if (!(number >= 0 && number <= most))
      Fail("{} takes a number such as {}, not {}", advice::Option(name), example, number);
  };
  require_at_most("rtol", rtol.value_or(0), MaxFinite(kF32), "0.01 or 1e-3");
  require_at_most("atol", atol.value_or(0), MaxFinite(kF32), "0.01 or 1e-3");
  require_at_most("cosine", cosine.value_or(0), 1, "0.999");
  if ((rtol || atol) == cosine.has_value()) {
    Fail("give the test's tolerance either as {} and {}, or as {}", advice::Option("rtol"),
         advice::Option("atol"), advice::Option("cosine"));
  }
  return {rtol.value_or(0), atol.value_or(0), cosine};
}

Case BetterInputs(const Case& input, const GenerateOptions& options) {
  if (input.settings.Has(key::kLike)) return BetterInputs(ApplyLike(input), options);
  if (IsGrouped(input)) return BetterInputs(LargestGroup(input), options);
  Case better = Generate(options);
  // Of the scales, only float ones are not generated.
  for (const char* name :
       {"alpha", "alpha1", "alpha2", "bias", "acc", "sfa", "sfb", "sfb1", "sfb2"}) {
    if (input.tensors.contains(name)) better.tensors.emplace(name, input.tensors.at(name));
  }
  return better;
}

AuditReport Audit(const Case& given, const Tolerance& tolerance, Engine& engine,
                  const Progress& progress) {
  if (given.settings.Has(key::kLike)) return Audit(ApplyLike(given), tolerance, engine, progress);
  const FloatEnvironment environment;
  if (IsGrouped(given)) return Audit(LargestGroup(given), tolerance, engine, progress);
  if (!ops::IsPlainProduct(given)) return audit::AuditLayer(given, tolerance, engine, progress);
  const Case input = WithoutArithmetic(given);
  Auditor auditor(input, tolerance, engine);
  AuditReport report = {tolerance, auditor.problem().outputs(), std::ssize(auditor.faults())};
  if (const drift::Sources sources(input, auditor.problem()); sources.given()) {
    report.has_sources = true;
    report.cosine_with_sources = auditor.Expect(sources);
  }
  for (size_t i = 0; i < auditor.faults().size(); ++i) {
    if (progress) progress("trying faults", static_cast<double>(i) / report.tried);
    const ToleranceTest test = auditor.Run(auditor.faults()[i]);
    if (!test.Passes()) continue;
    const Cause& cause = auditor.faults()[i].causes[0];
    report.unnoticed.push_back({cause.id, cause.operand, cause.text, test.changed, test.max_error});
  }
  int64_t most = 0;
  for (const std::string_view profile : {"gaussian", "faint", "outliers", "adversarial"}) {
    if (most == std::ssize(report.unnoticed)) break;
    const GenerateOptions options = diagnosis::LikeCase(auditor.model(), profile);
    const Auditor other(BetterInputs(input, options), tolerance, engine);
    if (!other.OutputIsFinite()) continue;
    int64_t exposed = 0;
    for (size_t i = 0; i < report.unnoticed.size(); ++i) {
      if (progress)
        progress("trying other inputs", static_cast<double>(i) / std::ssize(report.unnoticed));
      const auto same =
          std::ranges::find(other.faults(), report.unnoticed[i].text,
                            [](const diagnosis::Fault& fault) { return fault.causes[0].text; });
      if (same == other.faults().end() || other.Run(*same).Passes()) continue;
      report.unnoticed[i].exposed_by.emplace_back(profile);
      ++exposed;
    }
    if (exposed > most) report.better_inputs = options;
    most = std::max(most, exposed);
  }
  return report;
}

}  // namespace fpemu
