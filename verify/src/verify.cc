#include "fpemu/verify/verify.h"

#include <algorithm>
#include <cmath>

#include "diagnosis/diagnose.h"
#include "drift/study.h"
#include "fpemu/emu/like.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/names.h"
#include "judge/bad_input.h"
#include "judge/loss/lossy.h"
#include "judge/runs.h"
#include "text.h"
#include "verify_group.h"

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
    report.warnings.push_back(fmt::format("The case's {} went unused. To give one a role, add {}.",
                                          ListNames(unused, "and"),
                                          advice::Tensor("NAME", "TENSOR")));
  }
  return report;
}

[[noreturn]] void FailWithNoVerdict(const std::string& reason) {
  throw Inconclusive("this case cannot tell a right kernel from a wrong one: " + reason);
}

// One output of one case, from its hearing to its report.
class Verifier {
 public:
  Verifier(const Case& input, const diagnosis::Siblings& siblings,
           const judge::SearchOptions& search, Engine& engine, const VerifyOptions& options)
      : input_(input),
        siblings_(siblings),
        engine_(engine),
        options_(options),
        problem_(Resolve(input)),
        sources_(input, problem_),
        report_(Heading(input, problem_, engine)),
        hearing_(judge::Hearing::Of(input, problem_, engine, options.progress, search)) {}

  Report Run() {
    std::optional<judge::FoundLoss> loss = judge::FindLoss(*hearing_, engine_, options_.progress);
    if (loss && loss->hearing->passes() && loss->IsAllowedBy(input_.settings)) {
      hearing_ = std::move(loss->hearing);
      loss.reset();
    }
    const bool unproven = loss && !loss->loss.is_proven();
    if (unproven && hearing_->outcome() == judge::Hearing::Outcome::kUndecided) loss.reset();
    if (hearing_->outcome() == judge::Hearing::Outcome::kFailed &&
        (unproven || (!loss && options_.diagnose)))
      LookForFault(loss);
    if (loss) {
      ConcludeLossy(*loss);
    } else {
      Conclude();
    }
    ShowOutput();
    ShowArithmetic(loss ? *loss->hearing : *hearing_);
    return std::move(report_);
  }

 private:
  // A fault that reproduces the output wins over a loss that is only plausible. Two losses together
  // are found as a pair of faults.
  void LookForFault(std::optional<judge::FoundLoss>& loss) {
    const diagnosis::Diagnosis diagnosis =
        diagnosis::Diagnose(input_, siblings_, hearing_->comparison(),
                            hearing_->judgement().value().widest_rate, engine_, options_.progress);
    const bool confirmed = std::ranges::any_of(diagnosis.causes, &Cause::confirmed);
    if (diagnosis.loss && (confirmed || !loss)) {
      using enum judge::Loss::Proof;
      const judge::Loss both = {*diagnosis.loss, confirmed ? kReproduced : kNear, HUGE_VAL};
      if (std::optional<judge::FoundLoss> found =
              judge::TryLoss(*hearing_, both, engine_, options_.progress)) {
        loss = std::move(found);
        return;
      }
    }
    if (confirmed) loss.reset();
    if (loss) return;
    report_.causes = diagnosis.causes;
    report_.findings = diagnosis.findings;
  }

  void ConcludeLossy(const judge::FoundLoss& loss) {
    const Drift& drift = hearing_->comparison().drift();
    const bool large = std::abs(drift.bias) > judge::kProvenGain / 2 * drift.rms_exact;
    if (!loss.hearing->passes() || (large && !loss.loss.BeyondChance())) {
      FailWithNoVerdict(fmt::format(
          "the outputs are off by {}, which {} would explain, but too few of them "
          "differ to tell that "
          "from a fault. Use inputs that vary.",
          Percent(drift.rms_error / drift.rms_exact), advice::Options(loss.loss.steps.values())));
    }
    report_.verdict = Verdict::kLossy;
    report_.causes = loss.Causes();
  }

  void Conclude() {
    using enum judge::Hearing::Outcome;
    const judge::Hearing::Outcome outcome = hearing_->outcome();
    if (outcome == kUndecided) FailWithNoVerdict(hearing_->reason());
    report_.verdict = outcome == kBitExact   ? Verdict::kBitExact
                      : outcome == kRounding ? Verdict::kRounding
                                             : Verdict::kWrong;
    if (outcome == kRounding && hearing_->found().misses == 0) {
      report_.warnings.push_back(fmt::format(
          "{} reproduces every output, but too few tell it from a simpler arithmetic to "
          "rule out chance. Declare it, or check more outputs or f32 ones.",
          Describe(hearing_->found().best.arithmetic)));
    }
    if (outcome != kFailed || std::ranges::any_of(report_.causes, &Cause::confirmed)) return;
    if (const auto warning = judge::SuspectUnpackedData(problem_))
      report_.warnings.push_back(*warning);
  }

  void ShowOutput() {
    const judge::Comparison& comparison = hearing_->comparison();
    report_.telling = comparison.telling();
    report_.drift = comparison.drift();
    if (const std::optional<judge::Judgement>& judgement = hearing_->judgement();
        judgement && report_.verdict != Verdict::kBitExact) {
      report_.out_of_bound = judgement->broken.out_of_bound;
      if (report_.out_of_bound > 0) report_.drift.worst = judgement->broken.worst;
      report_.bound = {judgement->bound_name, judge::HiddenFault(comparison, judgement->bound)};
      if (report_.verdict == Verdict::kWrong) report_.bound.objection = judgement->reason;
    }
    if (comparison.matching_nans() == 0) return;
    const std::optional<Cause> bad = judge::FindBadInput(problem_);
    report_.warnings.insert(
        report_.warnings.begin(),
        fmt::format("{} outputs are NaN, as they must be, and check nothing. {}",
                    comparison.matching_nans(), bad ? bad->text : "Their sums overflow."));
    if (bad) report_.causes.push_back(*bad);
  }

  void ShowArithmetic(const judge::Hearing& hearing) {
    report_.arithmetic = hearing.found().best;
    report_.bit_equal = report_.outputs - hearing.found().misses;
    // The search and the study see the problem after its preparation.
    drift::StudyDrift(hearing.problem(), sources_, options_.study_drift, report_);
    report_.arithmetic.arithmetic.preparation = hearing.preparation();
    report_.deferred = [map = hearing_->comparison().Map(),
                        others = hearing.found().also_match](Report& report) {
      report.map = map();
      report.also_match = others();
      for (Match& match : report.also_match)
        match.arithmetic.preparation = report.arithmetic.arithmetic.preparation;
    };
    if (!options_.defer || hearing.comparison().resident() == nullptr) report_.Complete();
  }

  const Case& input_;
  const diagnosis::Siblings& siblings_;
  Engine& engine_;
  const VerifyOptions& options_;
  Problem problem_;
  drift::Sources sources_;
  Report report_;
  std::unique_ptr<judge::Hearing> hearing_;
};

}  // namespace

Report Verify(const Case& input, Engine& engine, const VerifyOptions& options) {
  return VerifyGroup(input.settings.Has(key::kLike) ? ApplyLike(input) : input, {}, {}, engine,
                     options);
}

Report VerifyGroup(const Case& input, const diagnosis::Siblings& siblings,
                   const judge::SearchOptions& search, Engine& engine,
                   const VerifyOptions& options) {
  const FloatEnvironment environment;
  return judge::JudgeRuns(input, [&](const Case& run, bool diagnose) {
    VerifyOptions own = options;
    own.diagnose &= diagnose;
    return Verifier(run, siblings, search, engine, own).Run();
  });
}

}  // namespace fpemu
