#include <fmt/format.h>

#include <algorithm>

#include "drift/wording.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/names.h"
#include "fpemu/verify/check.h"
#include "fpemu/verify/report.h"
#include "text.h"

namespace fpemu {
namespace {

constexpr std::string_view kVerdicts[] = {"bit-exact", "rounding", "lossy", "wrong"};

std::string Line(std::string_view label, const std::string& content) {
  return fmt::format("  {:<11} {}\n", label, Printable(content));
}

std::string DriftLine(const Report& report) {
  const Drift& drift = report.drift;
  return fmt::format(
      "{} have {} bits; error up to {:.3g} ({} ulp), RMS {:.3g}, bias {:+.3g}, on "
      "outputs of RMS {:.3g}",
      Percent(static_cast<double>(drift.equal) / report.outputs),
      report.layer ? "that arithmetic's" : "the exact sum's", drift.max_error,
      Grouped(drift.max_ulps), drift.rms_error, drift.bias, drift.rms_exact);
}

std::string WorstLine(const Report& report, const WorstOutput& output) {
  const int digits = CeilDiv(CodeBits(report.out_format), 4);
  return fmt::format("[{}{}, {}] is {:.9g} (0x{:0{}X}), exact {:.9g} (0x{:0{}X})",
                     report.batch > 1 ? fmt::format("{}, ", output.at.batch) : "", output.at.row,
                     output.at.column, output.got, output.got_bits, digits, output.exact,
                     output.exact_bits, digits);
}

}  // namespace

std::string Headline(const Report& report) {
  const std::string outputs = Grouped(report.outputs);
  switch (report.verdict) {
    case Verdict::kBitExact:
      return fmt::format("all {} outputs are reproduced in every bit", outputs);
    case Verdict::kRounding:
      return fmt::format("all {} outputs are within the bound for a correct kernel", outputs);
    case Verdict::kLossy:
      return "the right sum, but with precision thrown away that the case does not declare";
    case Verdict::kWrong:
      break;
  }
  if (!report.bound.objection.empty()) return report.bound.objection;
  return fmt::format("{} of {} outputs ({}) break the bound for a correct kernel",
                     Grouped(report.out_of_bound), outputs,
                     Percent(static_cast<double>(report.out_of_bound) / report.outputs));
}

std::string ArithmeticLine(const Report& report) {
  const Match& match = report.arithmetic;
  std::string line = Describe(match.arithmetic);
  if (match.evidence != Evidence::kDefinition)
    line += fmt::format(" (evidence: {})", Explain(match.evidence));
  if (const std::optional<LayerInfo>& layer = report.layer)
    line = (layer->multiplies ? line + "; " : "") + advice::Options(layer->steps.values());
  if (report.bit_equal < report.outputs)
    return fmt::format("nearest is {}, with {} outputs equal", line, Grouped(report.bit_equal));
  std::vector<std::string> others;
  for (const Match& other : report.also_match) {
    const std::string name(other.arithmetic.unit->name);
    if (name != match.arithmetic.unit->name && std::ranges::count(others, name) == 0)
      others.push_back(name);
  }
  if (others.size() > 6)
    return fmt::format("{}; {} other units agree on a sample", line, others.size());
  return others.empty() ? line
                        : fmt::format("{}; on a sample also {}", line, ListNames(others, "and"));
}

std::string BoundLine(const Report& report) {
  if (report.verdict != Verdict::kRounding) return report.bound.name;
  return fmt::format("{}; a fault of up to {:.2g} ({} of a typical output) could hide",
                     report.bound.name, report.bound.hidden_fault,
                     Percent(report.bound.hidden_fault / report.drift.rms_exact));
}

std::string CauseLines(const std::vector<Cause>& causes, const std::vector<Finding>& findings) {
  std::string text;
  const auto line = [&](std::string_view label, const std::string& content) {
    text += Line(label, content);
  };
  for (const Cause& cause : causes) {
    if (cause.id == "bad-input") continue;  // a warning says the same
    line(cause.confirmed ? "cause" : "suspect",
         fmt::format("{}{}: {}", cause.id,
                     cause.stage.empty() ? "" : ", in the stage \"" + cause.stage + "\"",
                     cause.text));
    line("fix", cause.fix);
    if (!cause.settings.values().empty())
      line("", fmt::format("If the kernel is meant to work this way, add {}",
                           advice::Options(cause.settings.values())));
  }
  for (const Finding& finding : findings) line("finding", finding.text);
  return text;
}

std::string_view Name(Verdict verdict) { return kVerdicts[static_cast<int>(verdict)]; }

Verdict ParseVerdict(std::string_view name) {
  for (const Verdict verdict : {Verdict::kBitExact, Verdict::kRounding, Verdict::kLossy}) {
    if (CanonicalName(name) == CanonicalName(Name(verdict))) return verdict;
  }
  FailUnknownName("verdict to require", name, {std::begin(kVerdicts), std::end(kVerdicts) - 1});
}

std::string Describe(const Arithmetic& arithmetic) {
  const Path& path = arithmetic.path;
  std::string text(arithmetic.unit->name);
  if (arithmetic.widen_to) text += fmt::format(" on {} operands", arithmetic.widen_to->name);
  const Preparation& preparation = arithmetic.preparation;
  if (preparation.folds_alpha) text += ", alpha in the operands";
  if (preparation.operand_format.value_or(kF32) != kF32) {
    text +=
        fmt::format(", operands {} to {}",
                    preparation.operand_rounding == Rounding::kTowardZero ? "truncated" : "rounded",
                    preparation.operand_format.value().name);
    if (preparation.operand_rounding == Rounding::kNearestAway) text += " with ties away";
  }
  if (preparation.adds_acc_last) text += ", acc added last";
  if (arithmetic.accumulator != kF32)
    text += fmt::format(", {} accumulator", arithmetic.accumulator.name);
  if (path.k_slice != 0) text += fmt::format(", K in slices of {}", path.k_slice);
  if (path.k_ways != 0) text += fmt::format(" dealt to {} accumulators", path.k_ways);
  if (path.k_width != 0) text += fmt::format(", k_width {}", path.k_width);
  if (path.k_residue != 0) text += fmt::format(", residue of {} first", path.k_residue);
  if (preparation.scales_in_unit) text += ", scales in the unit";
  if (arithmetic.scale_order != ScaleOrder::kProduct)
    text +=
        arithmetic.scale_order == ScaleOrder::kAFirst ? ", A's scale first" : ", B's scale first";
  if (arithmetic.activation_form != ActivationForm{})
    text += fmt::format(", activation in the form {}", arithmetic.activation_form.name);
  if (arithmetic.scales_slices) text += ", each times alpha";
  const Intermediates& intermediates = arithmetic.intermediates;
  for (const auto& [words, format] : {std::pair("sums stored", path.partial),
                                      {"added up", path.total},
                                      {"sum", intermediates.sum},
                                      {"alpha", arithmetic.alpha_format},
                                      {"product", intermediates.product},
                                      {"gate", intermediates.gate},
                                      {"up", intermediates.up},
                                      {"sigmoid", intermediates.sigmoid},
                                      {"activation", intermediates.activation}}) {
    if (format != kF32) text += fmt::format(", {} in {}", words, format.name);
  }
  if (!arithmetic.fused_epilogue) text += ", multiplying and adding separately";
  if (arithmetic.out_rounding == Rounding::kTowardZero) text += ", output truncated";
  return text;
}

std::string ToText(const Report& report) {
  const FloatEnvironment environment;
  std::string text = fmt::format("{}: {}\n", Name(report.verdict), Headline(report));
  const auto line = [&](std::string_view label, const std::string& content) {
    text += Line(label, content);
  };
  text += CauseLines(report.causes, report.findings);
  if (report.verdict != Verdict::kWrong || report.layer) line("arithmetic", ArithmeticLine(report));
  if (report.verdict == Verdict::kRounding || report.verdict == Verdict::kWrong)
    line("bound", BoundLine(report));
  line("drift", DriftLine(report));
  for (size_t i = 0; report.layer && i < report.layer->stages.size(); ++i) {
    const StageDrift& stage = report.layer->stages[i];
    line(i == 0 ? "stages" : "",
         fmt::format("{} adds an error of {}", stage.stage, Percent(stage.share)));
  }
  for (const auto& [label, content] : drift::StudyLines(report)) line(label, content);
  const size_t shown = std::min<size_t>(report.drift.worst.size(), report.Passes() ? 1 : 3);
  for (size_t i = 0; i < shown; ++i)
    line(i == 0 ? "worst" : "", WorstLine(report, report.drift.worst[i]));
  if (report.telling < report.outputs * 0.9) {
    line("warning",
         fmt::format("Only {} outputs tell anything; the others are zero, NaN or infinite.",
                     Grouped(report.telling)));
  }
  for (const std::string& warning : report.warnings) line("warning", warning);
  return text;
}

std::string ToText(const Result& result) {
  if (result.parts.size() == 1 && !result.worst().group)
    return std::visit([](const auto& report) { return ToText(report); }, result.worst().report);
  std::string text = fmt::format("{}: {} of {} {}\n", Name(result.verdict()),
                                 std::ranges::count(result.parts, result.verdict(), &Part::verdict),
                                 result.parts.size(), result.worst().group ? "groups" : "parts");
  for (const Part& part : result.parts) {
    const auto& group = std::get<Report>(part.report);
    text += part.group ? fmt::format("{} ({}x{}x{}) is ", part.name, group.m, group.n, group.k)
                       : part.name + " is ";
    const bool brief = group.verdict == Verdict::kBitExact && group.warnings.empty();
    text +=
        brief ? fmt::format("bit-exact: {}\n", group.layer ? ArithmeticLine(group)
                                                           : Describe(group.arithmetic.arithmetic))
              : ToText(group);
  }
  return text;
}

}  // namespace fpemu
