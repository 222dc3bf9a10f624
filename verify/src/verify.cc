#include "fpemu/verify/verify.h"

#include <algorithm>

#include "bad_input.h"
#include "bound.h"
#include "comparison.h"
#include "diagnosis/diagnose.h"
#include "drift/study.h"
#include "fpemu/emu/like.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/names.h"
#include "narrow_split.h"
#include "runs.h"
#include "search.h"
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

void Adopt(const SearchResult& found, Report& report) {
  report.arithmetic = found.best;
  report.also_match = found.also_match;
  report.bit_equal = report.outputs - found.misses;
}

// A matrix unit's own f16 accumulator is a loss that only its exact bits reveal.
bool FindHalfAccumulator(const Case& input, Comparison& comparison, Report& report) {
  constexpr int64_t kLeastTelling = 8;
  Case half = input;
  half.settings.Set("acc_dtype", "f16")
      .Set("k_slice", input.settings.Get("k_slice").value_or("none"));
  const Arithmetic arithmetic = ArithmeticOf(half);
  if (input.settings.Has("acc_dtype") || ArithmeticOf(input).accumulator == kF16 ||
      comparison.inexact() < kLeastTelling || !TryPlan(comparison.problem(), arithmetic)) {
    return false;
  }
  const std::optional<SearchResult> found = SearchForMatch(comparison, half.settings, arithmetic);
  if (!found || !found->proven || found->best.arithmetic.unit == &Units().front()) return false;
  Adopt(*found, report);
  report.causes.push_back(
      {.id = "narrow-partials",
       .confirmed = true,
       .text = fmt::format("The matrix unit accumulates in f16. That reproduces all {} outputs.",
                           Grouped(report.outputs)),
       .fix = "Use the instruction's f32 accumulator.",
       .flags = "--acc-dtype f16"});
  return true;
}

// The output may be right in 16 bits, and merely have been widened to be saved.
bool FindWidenedOutput(const Case& input, Engine& engine, Report& report) {
  if (report.out_format != kF32 || input.settings.Has("out_dtype")) return false;
  for (const FloatFormat& format : {kBf16, kF16}) {
    const auto has = [&](const WorstOutput& x) {
      return Decode(format, Encode(format, x.got)) == x.got;
    };
    if (!std::ranges::all_of(report.drift.worst, has)) continue;
    Report narrow;
    try {
      narrow = Verify({input.tensors, Settings(input.settings).Set("out_dtype", format.name)},
                      engine, {.diagnose = false});
    } catch (const Error&) {
      continue;  // some other output has more bits
    }
    if (!narrow.Passes()) continue;
    report.causes.push_back({.id = "output-rounding",
                             .operand = "out",
                             .confirmed = true,
                             .text = fmt::format("The output is f32, but was rounded to {0} on the "
                                                 "way. As {0}, all {1} outputs are right.",
                                                 format.name, Grouped(report.outputs)),
                             .fix = "Write the f32 sums without a 16-bit step.",
                             .flags = fmt::format("--out-dtype {}", format.name)});
    if (!input.tensors.contains("alpha")) report.causes.back().alternatives = {"narrow-partials"};
    return true;
  }
  return false;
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
  if (const auto split = FindNarrowSplit(input, comparison, engine, options.progress)) {
    Adopt(split->found, report);
    report.causes.insert(report.causes.begin(), split->cause);
    return Verdict::kLossy;
  }
  const Diagnosis diagnosis = Diagnose(input, comparison, bound, result.out_of_bound,
                                       options.diagnose, engine, options.progress);
  report.causes.insert(report.causes.begin(), diagnosis.causes.begin(), diagnosis.causes.end());
  report.findings = diagnosis.findings;
  if (!diagnosis.loss) return result.out_of_bound > 0 ? Verdict::kWrong : Verdict::kRounding;
  const Case declared = {input.tensors, Settings(input.settings).Update(*diagnosis.loss)};
  const Arithmetic lossy = ArithmeticOf(declared);
  Comparison with_loss(comparison.problem(), lossy, engine, options.progress);
  Adopt(Search(with_loss, declared.settings, lossy), report);
  return Verdict::kLossy;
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
  Adopt(found, report);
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
