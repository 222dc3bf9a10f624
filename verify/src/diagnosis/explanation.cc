#include "diagnosis/explanation.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "diagnosis/other_inputs.h"
#include "fpemu/formats/error.h"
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

// The ids of the causes, each with its operand.
std::set<std::pair<std::string, std::optional<std::string>>> Blamed(const Hypothesis& hypothesis) {
  std::set<std::pair<std::string, std::optional<std::string>>> blamed;
  for (const FaultRef& fault : hypothesis.faults) {
    for (const Cause& cause : fault->causes) blamed.emplace(cause.id, cause.operand);
  }
  return blamed;
}

// One fault in more operands than the output needs is the same fault, and so is another wording of
// the same map.
bool Differ(const Hypothesis& known, const Hypothesis& other) {
  const auto blamed = Blamed(other);
  for (const auto& [id, operand] : Blamed(known)) {
    if (!blamed.contains({id, operand}) &&
        (known.faults[0]->symmetric || !blamed.contains({id, std::nullopt})))
      return true;
  }
  const auto name_of = [](const auto& entry) { return entry.first; };
  const std::optional<Finding>& x = known.faults[0]->map;
  const std::optional<Finding>& y = other.faults[0]->map;
  return x && y && Blamed(other) == Blamed(known) && x->data != y->data &&
         std::ranges::equal(x->data, y->data, {}, name_of, name_of) &&
         other.Bits() < known.Bits() + rules::kSpareBits / 2;
}

std::string Proof(const Explanation& found, int64_t outputs, size_t causes) {
  const int64_t unknown = found.outcome.unknown;
  return fmt::format(
      "{} {} reproduces {}",
      found.region ? fmt::format(" It strikes only in {} of the output.", found.region->words) : "",
      causes > 1 ? "Together, that" : "That",
      unknown == 0
          ? fmt::format("all {} outputs.", Grouped(outputs))
          : fmt::format("{} of {} outputs; the others depend on bytes past the end of a tensor.",
                        Grouped(outputs - unknown), Grouped(outputs)));
}

// How many bits it takes to write down the e8m0 scales of an operand that has a single row. Such
// scales often take just two values. Infinite for any other operand.
double BitsInOneRowOfScales(const OperandModel& operand) {
  const Stored& scales = operand.stored_scales;
  if (operand.format.scale != kE8M0 || !scales.site() || scales.rows() > 1) return HUGE_VAL;
  const rules::Site& site = *scales.site();
  double bits = 0;
  for (int64_t batch = 0; batch < scales.batches(); ++batch) {
    std::map<uint32_t, double> counts;
    for (int64_t column = 0; column < scales.columns(); ++column) {
      uint32_t code = 0;
      scales.Load(site.Address({batch, 0, column}), code);
      ++counts[code];
    }
    for (const auto& [code, count] : counts) bits += count * std::log2(scales.columns() / count);
  }
  return bits;
}

// Whether the cause rests on scales that many other faults would turn into the same values.
bool RestsOnDullScales(const Model& base, const Cause& cause) {
  constexpr double kFewestBits = 4 * rules::kSpareBits;
  const double of_a = BitsInOneRowOfScales(*base.operands[0]);
  const double of_b = BitsInOneRowOfScales(*base.operands[1]);
  // Where all the scales are equal, any others in their place are a factor.
  if (cause.id == "power-of-two" || cause.id == "fused-scale") return std::min(of_a, of_b) == 0;
  const std::string tensor = cause.operand.value_or("");
  return tensor.starts_with("sf") && (tensor == "sfa" ? of_a : of_b) < kFewestBits;
}

// Why reproducing the output does not confirm the hypothesis; empty if it does.
std::string Doubt(const Model& base, const Explanation& found) {
  // A rule or a region is one of thousands, so a single output could agree by chance.
  constexpr int64_t kFreshForARule = 4;
  const Confirmation& outcome = found.outcome;
  const Hypothesis& hypothesis = found.hypothesis;
  for (const FaultRef& fault : hypothesis.faults) {
    if (!fault->doubt.empty()) return fault->doubt;
    if (std::ranges::all_of(fault->causes,
                            [&](const Cause& cause) { return RestsOnDullScales(base, cause); }))
      return " But one row of scales that vary so little fits many faults. Use more rows.";
  }
  if (found.doubtful) return " But it fits too loosely to rule out another fault.";
  if (!outcome.informative)
    return " But outputs that are all alike, zero or not finite prove little.";
  const bool chosen =
      found.region || (hypothesis.faults[0]->map && hypothesis.Bits() > Fault().bits);
  // A table of 16 values bends to whatever is wrong in a few outputs.
  constexpr int64_t kFreshForATable = 64;
  const int64_t needed =
      hypothesis.Ids().front() == "value-table" ? kFreshForATable : kFreshForARule;
  const bool tested = (chosen ? outcome.fresh_and_known >= needed : outcome.fresh >= 1) ||
                      (hypothesis.OnlyLosesPrecision() && outcome.fresh_bits >= 2);
  return tested ? "" : " But too few outputs were left over to confirm it with.";
}

void AddRivals(const Model& base, const judge::Bound& bound, const Explanation& found,
               Diagnosis& diagnosis) {
  const auto own = Blamed(found.hypothesis);
  Cause& last = diagnosis.causes.back();
  std::vector<std::string> ids;
  bool other_operand = false;
  for (const Hypothesis& rival : found.rivals) {
    for (const FaultRef& fault : rival.faults) {
      if (std::ranges::count(found.hypothesis.faults, fault) > 0) continue;
      if (fault->map) diagnosis.findings.push_back(*fault->map);
      for (const Cause& cause : fault->causes) {
        const bool same_id = std::ranges::count(found.hypothesis.Ids(), cause.id) > 0;
        if (cause.id.empty() || (own.contains({cause.id, cause.operand}) && !fault->map)) continue;
        other_operand |= same_id && !own.contains({cause.id, cause.operand});
        if (!same_id && std::ranges::count(ids, cause.id) == 0) ids.push_back(cause.id);
        last.text += fmt::format(" These inputs cannot tell it from {}: {}",
                                 same_id ? "this" : cause.id, cause.text);
        if (last.fix.find(cause.fix) == std::string::npos)
          last.fix += fmt::format(" For {}: {}", cause.id, cause.fix);
      }
    }
  }
  const bool symmetric = found.hypothesis.faults[0]->symmetric;
  if (symmetric && !other_operand)
    last.text += " No product can tell that from the inverse order in the other operand.";
  if (diagnosis.causes.size() == 1 && (symmetric || other_operand)) last.operand.reset();
  for (Cause& cause : diagnosis.causes) {
    for (const std::string& id : ids) {
      if (std::ranges::count(cause.alternatives, id) == 0) cause.alternatives.push_back(id);
    }
  }
  if (found.rivals.empty() || (symmetric && ids.empty())) return;
  const TellingInput telling = FindTellingInput(base, bound, found.hypothesis, found.rivals);
  last.telling = telling;
  last.fix += fmt::format(
      " Inputs of the profile {} at MxNxK = {}x{}x{}{} {} tell them apart; fpemu.fuzz runs those "
      "by itself.",
      telling.profile, telling.m, telling.n, telling.k,
      base.input->tensors.contains("alpha") ? ", with an alpha such as 0.37," : "",
      telling.tried ? "would" : "may");
}

}  // namespace

bool Explanation::IsRivalledBy(const Hypothesis& other) const {
  constexpr size_t kMostRivals = 3;
  return rivals.size() < kMostRivals && Differ(hypothesis, other) &&
         std::ranges::all_of(rivals, [&](const Hypothesis& rival) { return Differ(rival, other); });
}

Diagnosis DiagnosisOf(const Model& base, const judge::Bound& bound, const Explanation& found) {
  const Confirmation& outcome = found.outcome;
  const Hypothesis& hypothesis = found.hypothesis;
  const std::string doubt = Doubt(base, found);
  Diagnosis diagnosis;
  for (const FaultRef& fault : hypothesis.faults) {
    std::ranges::copy(fault->causes, std::back_inserter(diagnosis.causes));
    if (fault->map) diagnosis.findings.push_back(*fault->map);
  }
  if (std::ranges::all_of(hypothesis.faults, &Fault::provable))
    diagnosis.causes.back().text +=
        Proof(found, base.problem.outputs(), diagnosis.causes.size()) + doubt;
  AddRivals(base, bound, found, diagnosis);
  const std::optional<Settings> changes =
      found.region ? std::nullopt : Redescribed(*base.input, hypothesis);
  if (!found.doubtful && outcome.informative && hypothesis.OnlyLosesPrecision())
    diagnosis.loss = changes;
  for (Cause& cause : diagnosis.causes) {
    cause.confirmed = doubt.empty();
    if (outcome.unknown == 0) cause.settings = changes.value_or(Settings());
    if (cause.id.empty()) diagnosis.findings.push_back({"epilogue", cause.text, 0.0});
  }
  std::erase_if(diagnosis.causes, [](const Cause& cause) { return cause.id.empty(); });
  return diagnosis;
}

void AddPartialFault(const Fault& fault, const Confirmation& outcome, int64_t bad,
                     Diagnosis& diagnosis) {
  // A fault that only comes nearer than the others is not singled out, and naming it would mislead.
  const bool says_something = outcome.informative || fault.aspects == kWriting;
  if (2 * outcome.mended <= bad || !says_something) return;
  for (Cause cause : fault.causes) {
    cause.text += fmt::format(
        " That reproduces {} of the {} bad outputs, but leaves {} outputs unexplained.",
        Grouped(outcome.mended), Grouped(bad), Grouped(outcome.failing + outcome.unknown));
    diagnosis.causes.push_back(cause);
  }
}

}  // namespace fpemu::diagnosis
