#include "fpemu/verify/verify.h"

#include <algorithm>

#include "diagnosis/diagnose.h"
#include "drift/study.h"
#include "fpemu/emu/like.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/names.h"
#include "judge/bad_input.h"
#include "judge/bound.h"
#include "judge/comparison.h"
#include "judge/lost_bits.h"
#include "judge/runs.h"
#include "judge/search.h"
#include "text.h"

namespace fpemu {
namespace {

Report Heading(const Case& input, const Problem& problem, const Engine& engine) {
  Report report = {.device = engine.device(),
                   .batch = problem.batch,
                   .m = problem.m,
                   .n = problem.n,
                   .k = problem.k,
                   .a_format = std::string(problem.a.format.name),
                   .b_format = std::string(problem.branches.front().b.format.name),
                   .out_format = problem.out_format,
                   .outputs = problem.outputs()};
  std::vector<std::string> unused = UnusedTensors(input);
  constexpr size_t kMostShown = 6;
  const size_t count = unused.size();
  if (count > kMostShown) unused.resize(kMostShown - 1);
  for (std::string& name : unused) name = fmt::format("\"{}\"", name);
  if (count > kMostShown) unused.push_back(fmt::format("{} more", count - unused.size()));
  if (count > 0) {
    report.warnings.push_back(
        fmt::format("The case's {} went unused. To give one a role, add NAME=FILE:TENSOR.",
                    ListNames(unused, "and")));
  }
  return report;
}

void WeighInputs(const Comparison& comparison, Report& report) {
  const bool silent = comparison.telling() == 0 && comparison.inexact() == 0;
  const std::optional<Cause> bad =
      silent || comparison.matching_nans() > 0 ? FindBadInput(comparison.problem()) : std::nullopt;
  if (silent) {
    throw Inconclusive(fmt::format(
        "this case cannot tell a right kernel from a wrong one: each of its {} outputs is zero, "
        "NaN or infinite by its inputs alone. {}",
        report.outputs,
        bad ? bad->text
            : "Check that the inputs were filled and that the output's dtype can hold the result, "
              "or make inputs with `fpemu generate`."));
  }
  if (comparison.matching_nans() == 0) return;
  report.warnings.push_back(
      fmt::format("{} outputs are NaN, as they must be, and check nothing. {}",
                  comparison.matching_nans(), bad ? bad->text : "Their sums overflow."));
  if (bad) report.causes.push_back(*bad);
}

// f16 cannot hold every e8m0 scale. A kernel that widens to it unannounced answers for what is
// lost.
bool MayLoseScales(const Case& input, const Problem& problem, const Arithmetic& arithmetic) {
  return arithmetic.widen_to == kF16 && !input.settings.Has("widen_to") &&
         (problem.a.format.scale == kE8M0 || problem.branches.front().b.format.scale == kE8M0);
}

// For an output that no lossless arithmetic reproduces.
Verdict JudgeByBound(const Case& input, Comparison& comparison, const Bound& bound, Engine& engine,
                     const VerifyOptions& options, Report& report) {
  const Arithmetic& nearest = report.arithmetic.arithmetic;
  const bool emulated =
      nearest != comparison.exact() && !MayLoseScales(input, comparison.problem(), nearest);
  const BoundResult result = ApplyBound(comparison, bound, emulated ? kReproduced : 0);
  report.out_of_bound = result.out_of_bound;
  if (result.out_of_bound > 0) report.drift.worst = result.worst;
  // A handful of outputs could have few bits by chance.
  const bool widened = result.out_of_bound >= 8 && FindWidenedOutput(input, engine, report);
  if (widened || FindHalfAccumulator(input, comparison, report)) return Verdict::kLossy;
  const Diagnosis diagnosis = Diagnose(input, comparison, bound, result.out_of_bound,
                                       options.diagnose, engine, options.progress);
  report.causes.insert(report.causes.begin(), diagnosis.causes.begin(), diagnosis.causes.end());
  report.findings = diagnosis.findings;
  if (!diagnosis.loss) return result.out_of_bound > 0 ? Verdict::kWrong : Verdict::kRounding;
  const Case declared = {input.tensors, Settings(input.settings).Update(*diagnosis.loss)};
  const Arithmetic lossy = ArithmeticOf(declared);
  Comparison with_loss(comparison.problem(), lossy, engine, options.progress);
  Search(with_loss, declared.settings, lossy).CopyTo(report);
  return Verdict::kLossy;
}

void WarnOfWideBound(const Case& input, const Bound& bound, Report& report) {
  const double share = report.bound.hidden_fault / report.drift.rms_exact;
  if (!bound.has_short_sums() || !(share > 0.02)) return;
  report.warnings.push_back(fmt::format(
      "This pass proves little: an error of {} of a typical output would pass too, since the FP8 "
      "units of Ada and Hopper keep only 13 bits. {}",
      Percent(share),
      input.settings.Has("unit")
          ? "A right kernel on one of them is usually bit-exact, so add --require bit-exact."
          : "On any other card, declare its unit for a tight bound. On those, add --require "
            "bit-exact."));
}

Report VerifyRun(const Case& input, Engine& engine, const VerifyOptions& options) {
  const Problem problem = Resolve(input);
  if (!problem.out) FailMissingTensor(input, "out");
  const Sources sources(input, problem);
  const Arithmetic declared = ArithmeticOf(input);
  const Bound bound(problem, input.settings, declared);
  Report report = Heading(input, problem, engine);

  Comparison comparison(problem, declared, engine, options.progress);
  report.telling = comparison.telling();
  report.drift = comparison.drift();
  WeighInputs(comparison, report);

  const SearchResult found = Search(comparison, input.settings, declared);
  found.CopyTo(report);
  if (found.misses > 0 || (MayLoseScales(input, problem, found.best.arithmetic) &&
                           ApplyBound(comparison, bound, 0).out_of_bound > 0)) {
    report.verdict = JudgeByBound(input, comparison, bound, engine, options, report);
  } else if (found.proven) {
    report.verdict = Verdict::kBitExact;
  } else {
    report.verdict = Verdict::kRounding;
    report.warnings.push_back(
        fmt::format("{} reproduces every output, but too few tell it from a simpler arithmetic to "
                    "rule out chance. Declare it, or check more outputs or f32 ones.",
                    Describe(found.best.arithmetic)));
  }
  if (report.verdict != Verdict::kBitExact)
    report.bound = {bound.name(), HiddenFault(comparison, bound)};
  if (report.verdict == Verdict::kRounding && found.misses > 0)
    WarnOfWideBound(input, bound, report);
  if (report.verdict == Verdict::kWrong && std::ranges::none_of(report.causes, &Cause::confirmed)) {
    if (const auto warning = SuspectUnpackedData(problem)) report.warnings.push_back(*warning);
  }
  report.map = comparison.Map();
  StudyDrift(problem, sources, options.study_drift, report);
  return report;
}

}  // namespace

Report Verify(const Case& input, Engine& engine, const VerifyOptions& options) {
  if (input.settings.Has("like")) return Verify(ApplyLike(input), engine, options);
  const FloatEnvironment environment;
  return JudgeRuns(input, [&](const Case& run, bool diagnose) {
    VerifyOptions own = options;
    own.diagnose &= diagnose;
    return VerifyRun(run, engine, own);
  });
}

}  // namespace fpemu
