#include "fpemu/verify/verify.h"

#include "bad_input.h"
#include "bound.h"
#include "comparison.h"
#include "drift/study.h"
#include "fpemu/emu/like.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/names.h"
#include "search.h"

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
        "NaN or "
        "infinite by its inputs alone. {}",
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

}  // namespace

Report Verify(const Case& input, Engine& engine, const VerifyOptions& options) {
  if (input.settings.Has("like")) return Verify(ApplyLike(input), engine, options);
  const FloatEnvironment environment;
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
  report.arithmetic = found.best;
  report.also_match = found.also_match;
  report.bit_equal = report.outputs - found.misses;
  report.bound.name = bound.name();
  report.verdict = found.proven ? Verdict::kBitExact : Verdict::kRounding;
  if (!found.proven) {
    const bool emulated = found.misses > 0 && !(found.best.arithmetic == comparison.exact());
    const BoundResult result = found.misses == 0
                                   ? BoundResult{}
                                   : ApplyBound(comparison, bound, emulated ? kReproduced : 0);
    report.out_of_bound = result.out_of_bound;
    report.bound.hidden_fault = HiddenFault(comparison, bound);
    if (result.out_of_bound > 0) {
      report.verdict = Verdict::kWrong;
      report.drift.worst = result.worst;
    } else if (found.misses == 0) {
      report.warnings.push_back(
          fmt::format("{} reproduces every output, but too few tell it from a simpler arithmetic "
                      "to rule out chance. Declare it, "
                      "or check more outputs or f32 ones.",
                      Describe(found.best.arithmetic)));
    }
  }
  report.map = comparison.Map();
  StudyDrift(problem, sources, options.study_drift, report);
  return report;
}

}  // namespace fpemu
