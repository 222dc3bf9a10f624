#include "diagnosis/explanation.h"

#include <fmt/format.h>

#include <algorithm>

#include "fpemu/formats/error.h"
#include "fpemu/formats/names.h"
#include "text.h"

namespace fpemu::diagnosis {
namespace {

// The settings under which the kernel would be right, if the case can be used with them.
std::optional<Settings> Redescribed(const Case& input, const Hypothesis& hypothesis) {
  Settings changes;
  try {
    for (const FaultRef& fault : hypothesis.faults) {
      if (fault->redescription.empty()) return std::nullopt;
      changes.Update(Settings(fault->redescription));
    }
    Resolve({input.tensors, Settings(input.settings).Update(changes)});
  } catch (const Error&) {
    return std::nullopt;
  }
  return changes;
}

}  // namespace

Diagnosis DiagnosisOf(const Case& input, int64_t outputs, const Explanation& found) {
  const Confirmation& outcome = found.outcome;
  const Hypothesis& hypothesis = found.hypothesis;
  const bool provable = std::ranges::all_of(hypothesis.faults, &Fault::provable);
  const bool tested =
      outcome.fresh >= 1 || (hypothesis.OnlyLosesPrecision() && outcome.fresh_bits >= 2);
  std::string doubt;
  for (const FaultRef& fault : hypothesis.faults) doubt += fault->doubt;
  const bool confirmed = !found.doubtful && outcome.informative && tested && doubt.empty();
  Diagnosis diagnosis;
  for (const FaultRef& fault : hypothesis.faults)
    std::ranges::copy(fault->causes, std::back_inserter(diagnosis.causes));
  std::string proof =
      fmt::format(" {} reproduces ", diagnosis.causes.size() > 1 ? "Together, that" : "That");
  proof +=
      outcome.unknown == 0
          ? fmt::format("all {} outputs.", Grouped(outputs))
          : fmt::format("{} of {} outputs; the others depend on bytes past the end of a tensor.",
                        Grouped(outputs - outcome.unknown), Grouped(outputs));
  if (!provable) proof.clear();
  if (provable && !confirmed)
    proof += !doubt.empty()   ? doubt
             : found.doubtful ? " But it fits too loosely to rule out another fault."
             : outcome.informative
                 ? " But no output was left over to confirm it with."
                 : " But outputs that are all alike, zero or not finite prove little.";
  if (!found.rivals.empty())
    proof += fmt::format(" These inputs cannot tell it from {}.", ListNames(found.rivals));
  diagnosis.causes.back().text += proof;
  const std::optional<Settings> changes = Redescribed(input, hypothesis);
  if (!found.doubtful && outcome.informative && hypothesis.OnlyLosesPrecision())
    diagnosis.loss = changes;
  for (Cause& cause : diagnosis.causes) {
    cause.confirmed = confirmed;
    cause.alternatives = found.rivals;
    if (outcome.unknown == 0) cause.settings = changes.value_or(Settings());
    if (cause.id.empty()) diagnosis.findings.push_back({"epilogue", cause.text, 0.0});
  }
  std::erase_if(diagnosis.causes, [](const Cause& cause) { return cause.id.empty(); });
  return diagnosis;
}

std::vector<Cause> Suspects(const Fault& fault, const Confirmation& outcome, int64_t bad) {
  const bool mends = 2 * outcome.mended > bad;
  // Any output is near one with a little less precision.
  if (fault.LosesPrecision() && !mends) return {};
  const int64_t left = outcome.failing + outcome.unknown;
  const std::string doubt =
      mends && left > bad
          ? fmt::format(
                " That reproduces {} of the {} bad outputs, but would spoil good ones: look "
                "for it only where the bad ones lie.",
                Grouped(outcome.mended), Grouped(bad))
          : fmt::format(" That comes nearest, but leaves {} outputs unexplained.", Grouped(left));
  std::vector<Cause> causes = fault.causes;
  for (Cause& cause : causes) cause.text += doubt;
  return causes;
}

}  // namespace fpemu::diagnosis
