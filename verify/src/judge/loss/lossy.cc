#include "judge/loss/lossy.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "fpemu/formats/error.h"
#include "fpemu/formats/names.h"
#include "fpemu/formats/parallel.h"
#include "text.h"

namespace fpemu::judge {
namespace {

// Whether whole rows or columns, or a good part of all outputs, are zero where they should not be.
bool HasLostLines(const Comparison& comparison) {
  constexpr int64_t kShortestLine = 8;
  const Problem& problem = comparison.problem();
  std::vector<int64_t> in_row(problem.batch * problem.m);
  std::vector<int64_t> in_column(problem.batch * problem.n);
  const auto for_each_zero = [&](int64_t line, const auto& visit) {
    const OutputLine out(problem, {line / problem.m, line % problem.m});
    const std::span<const uint8_t> marks = comparison.marks().subspan(line * problem.n, problem.n);
    const uint32_t magnitude = SignBit(problem.out_format) - 1;
    for (int64_t c = 0; c < problem.n; ++c) {
      if ((marks[c] & kOutOfBound) != 0 && (out[c] & magnitude) == 0) visit(c);
    }
  };
  ParallelRuns(std::ssize(in_row), 1 + (1 << 15) / problem.n,
               [&](int64_t first, int64_t end, int /*thread*/) {
                 for (int64_t line = first; line < end; ++line)
                   for_each_zero(line, [&](int64_t /*column*/) { ++in_row[line]; });
               });
  int64_t zeros = 0;
  for (int64_t line = 0; line < std::ssize(in_row); ++line) {
    zeros += in_row[line];
    if (in_row[line] > 0)
      for_each_zero(line, [&](int64_t c) { ++in_column[line / problem.m * problem.n + c]; });
  }
  const auto mostly = [](const std::vector<int64_t>& counts, int64_t length) {
    return length >= kShortestLine && 4 * std::ranges::max(counts) >= 3 * length;
  };
  if (5 * zeros > comparison.telling()) return true;
  // Where rows repeat, one small sum that cancels to zero fills a whole column.
  const Drift& drift = comparison.drift();
  return mostly(in_row, problem.n) ||
         (mostly(in_column, problem.m) && 16 * drift.max_error > drift.rms_exact);
}

// An overflow or an underflow can be reproduced, but it is no longer the right result.
bool IsRuined(const Comparison& comparison) {
  const Drift& drift = comparison.drift();
  const double nearly_too_large = 0.9 * MaxFinite(comparison.problem().out_format);
  const bool overflows = std::ranges::any_of(drift.worst, [&](const WorstOutput& x) {
    return !std::isfinite(x.got) && std::abs(x.exact) < nearly_too_large;
  });
  return overflows || !(drift.rms_error < 0.9 * drift.rms_exact) || HasLostLines(comparison);
}

Case With(const Case& input, const Settings& steps) {
  return {input.tensors, Settings(input.settings).Update(steps)};
}

// An f32 output whose values all have 16 bits, perhaps after another loss.
std::optional<FoundLoss> FindWidenedOutput(Hearing& plain, Engine& engine,
                                           const Progress& progress) {
  constexpr int64_t kTellingOutputs = 8;
  if (plain.problem().out_format != kF32) return std::nullopt;
  for (const FloatFormat& format : {kBf16, kF16}) {
    const auto all_fit = [&](double WorstOutput::*value) {
      return std::ranges::all_of(plain.comparison().drift().worst, [&](const WorstOutput& x) {
        return Decode(format, Encode(format, x.*value)) == x.*value;
      });
    };
    // A step that the case declares may give the right outputs 16 bits too.
    if (!all_fit(&WorstOutput::got) || all_fit(&WorstOutput::exact)) continue;
    FoundLoss found = {{Settings().Set(key::kOutDtype, format), Loss::Proof::kReproduced}};
    try {
      found.hearing = Hearing::Of(With(plain.input(), found.loss.steps), engine, progress);
    } catch (const Error&) {
      continue;  // some other output has more bits
    }
    if (found.hearing->outcome() != Hearing::Outcome::kBitExact) {
      if (std::optional<FoundLoss> more = FindLoss(*found.hearing, engine, progress)) {
        // A 16-bit total needs no further cast to give 16-bit outputs.
        std::optional<FoundLoss> alone = TryLoss(plain, more->loss, engine, progress);
        if (alone && alone->hearing->outcome() == Hearing::Outcome::kBitExact) return alone;
        more->loss.steps.Update(found.loss.steps);
        return more;
      }
    }
    if (!found.hearing->passes()) continue;
    // A handful of outputs could have few bits by chance.
    const int64_t telling = plain.comparison().DistinctInexact(kTellingOutputs);
    if (telling == kTellingOutputs) found.loss.evidence = HUGE_VAL;
    if (telling == kTellingOutputs || !plain.passes()) return found;
  }
  return std::nullopt;
}

// One cause beats two. Unless the steps together give every bit, a step that the output passes
// without was only standing in for the order of the sums.
FoundLoss WithFewestSteps(Hearing& plain, FoundLoss found, Engine& engine,
                          const Progress& progress) {
  const Problem problem = Resolve(plain.input());
  const size_t causes = CausesOfLoss(problem, found.loss.steps).size();
  if (causes < 2 || found.hearing->outcome() == Hearing::Outcome::kBitExact) return found;
  for (const auto& [name, value] : found.loss.steps.values()) {
    Loss fewer = found.loss;
    fewer.steps = {};
    for (const auto& [other, text] : found.loss.steps.values()) {
      if (other != name) fewer.steps.Set(other, text);
    }
    if (!name.ends_with("_dtype") || fewer.steps.Has(key::kAlphaIn) ||
        CausesOfLoss(problem, fewer.steps).size() != causes - 1) {
      continue;
    }
    std::optional<FoundLoss> simpler = TryLoss(plain, fewer, engine, progress);
    if (simpler && simpler->hearing->passes()) return std::move(*simpler);
  }
  return found;
}

}  // namespace

bool FoundLoss::IsAllowedBy(const Settings& settings) const {
  const std::vector<std::string> allowed =
      settings.Get(key::kAllowedSteps).value_or(std::vector<std::string>());
  const FloatFormat& output = hearing->problem().out_format;
  return std::ranges::all_of(loss.steps.values(), [&](const auto& step) {
    const std::string& name = step.first;
    if (name != "out_rounding" && !name.ends_with("_dtype")) return true;  // it loses nothing
    if (std::ranges::count(settings.values(), step) > 0) return true;
    // tf32 is how f32 is narrowed, and how f16 is where a kernel keeps its values in range.
    const bool own_format = step.second == output.name ||
                            (step.second == "tf32" && (output != kBf16 || name == "operand_dtype"));
    return own_format && std::ranges::count(allowed, name) > 0;
  });
}

std::vector<Cause> FoundLoss::Causes() const {
  std::vector<Cause> causes = CausesOfLoss(Resolve(hearing->input()), loss.steps);
  const std::string outputs = Grouped(hearing->problem().outputs());
  const std::string_view subject = causes.size() > 1 ? "Together, that" : "That";
  std::string& text = causes.back().text;
  if (loss.proof == Loss::Proof::kPlausible) {
    text += " The errors have that size, but these outputs cannot show its pattern.";
  } else if (loss.proof == Loss::Proof::kPattern) {
    text += fmt::format(" The errors have that pattern, and all {} outputs are within its bound.",
                        outputs);
  } else if (loss.proof == Loss::Proof::kNear) {
    text += fmt::format(" {} comes nearest, but reproduces only {} of the {} outputs.", subject,
                        Grouped(hearing->problem().outputs() - hearing->found().misses), outputs);
  } else {
    text +=
        fmt::format(" {} reproduces all {} outputs{}.{}", subject, outputs,
                    hearing->found().misses == 0 ? "" : ", but for the order of the sums",
                    loss.BeyondChance() ? "" : " But too few of them differ to rule out chance.");
  }
  if (loss.BeyondChance() && !loss.beats_a_factor)
    text += " The sums are so alike that a small factor would look the same.";
  if (!loss.alternatives.empty())
    text += fmt::format(" These outputs cannot tell it from {}.", ListNames(loss.alternatives));
  for (Cause& cause : causes) {
    cause.alternatives.insert(cause.alternatives.end(), loss.alternatives.begin(),
                              loss.alternatives.end());
    cause.confirmed = loss.is_proven() && loss.BeyondChance() && loss.beats_a_factor;
    cause.settings = loss.steps;
  }
  return causes;
}

std::optional<FoundLoss> TryLoss(Hearing& plain, const Loss& loss, Engine& engine,
                                 const Progress& progress) {
  if (IsRuined(plain.comparison())) return std::nullopt;
  // Chance must not fail an output that passes, nor excuse one by a far-fetched split of K.
  if (loss.proof != Loss::Proof::kPlausible && !loss.BeyondChance() &&
      (plain.passes() || !loss.usual))
    return std::nullopt;
  // Nor must a step that does no better than a factor, which is how a 13-bit sum leans.
  if (plain.passes() && !plain.passes_in_f32() && !loss.beats_a_factor) return std::nullopt;
  const Case declared = With(plain.input(), loss.steps);
  if (!TryPlan(Resolve(declared), ArithmeticOf(declared))) return std::nullopt;
  const bool by_size = loss.proof == Loss::Proof::kPlausible || loss.proof == Loss::Proof::kPattern;
  // A loss is judged by its size only after every split of K has failed to reproduce the output.
  FoundLoss found = {loss, Hearing::Of(declared, engine, progress, {.brief = by_size})};
  const Hearing& hearing = *found.hearing;
  // An output that is off by the whole proven gain stays wrong, whatever step could hide that much.
  const Drift& drift = plain.comparison().drift();
  const bool left_open = by_size && hearing.outcome() == Hearing::Outcome::kUndecided &&
                         drift.rms_error < 0.75 * kProvenGain * drift.rms_exact;
  if (!hearing.passes() && !left_open) return std::nullopt;
  if (loss.proof == Loss::Proof::kNone || loss.proof == Loss::Proof::kReproduced) {
    // In f32, a sum in an unknown order has other bits, so the step must leave f32's errors only.
    // In 16 bits, such a sum changes few outputs, and a small fault can look much like a step.
    const int64_t misses = hearing.found().misses;
    const bool reproduces =
        20 * misses <= plain.found().misses ||
        (hearing.problem().out_format == kF32 && hearing.passes_in_f32() && !plain.passes_in_f32());
    if (!reproduces && plain.passes()) return std::nullopt;
    const bool comes_near = 4 * misses <= plain.found().misses || hearing.passes_in_f32();
    if (!comes_near && loss.proof == Loss::Proof::kNone) return std::nullopt;
    found.loss.proof = reproduces ? Loss::Proof::kReproduced : Loss::Proof::kNear;
  }
  // A bound that merely covers the errors has not explained them.
  constexpr double kLeastSpread = 0.25;
  const std::optional<Judgement>& judgement = hearing.judgement();
  if (by_size && judgement && judgement->spread < kLeastSpread) {
    if (loss.proof == Loss::Proof::kPlausible) return std::nullopt;
    found.loss.proof = Loss::Proof::kPlausible;
  }
  return found;
}

std::optional<FoundLoss> FindLoss(Hearing& plain, Engine& engine, const Progress& progress) {
  constexpr int64_t kOutputsToReproduce = 256;
  constexpr int64_t kOutputsForAPattern = 2048;
  const std::optional<Judgement>& judgement = plain.judgement();
  if (!judgement || (plain.passes() && judgement->kind == Family::Kind::kNearest) ||
      IsRuined(plain.comparison())) {
    return std::nullopt;
  }
  if (progress) progress("looking for lost precision", 0);
  if (std::optional<FoundLoss> found = FindWidenedOutput(plain, engine, progress)) return found;
  const Settings& settings = plain.input().settings;
  const auto first_of = [&](const std::vector<Loss>& losses) -> std::optional<FoundLoss> {
    for (const Loss& loss : losses) {
      if (std::optional<FoundLoss> found = TryLoss(plain, loss, engine, progress)) return found;
    }
    return std::nullopt;
  };
  const auto specimen = [&](int64_t outputs) {
    return SpecimenOf(plain.comparison(), plain.options(), outputs);
  };
  if (auto found =
          first_of(ProposeLosses(specimen(kOutputsToReproduce), settings, LossScope::kAll))) {
    found = WithFewestSteps(plain, std::move(*found), engine, progress);
    // A step that changes few outputs shows only once the larger ones are declared.
    std::optional<FoundLoss> more = FindLoss(*found->hearing, engine, progress);
    if (!more) return found;
    more->loss.steps = Settings(found->loss.steps).Update(more->loss.steps);
    return more;
  }
  if (plain.passes()) return std::nullopt;
  return first_of(SuspectLosses(specimen(kOutputsForAPattern), settings));
}

}  // namespace fpemu::judge
