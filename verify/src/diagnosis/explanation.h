// Putting into words what the search found.
#pragma once

#include "diagnosis/confirm.h"
#include "diagnosis/diagnose.h"
#include "diagnosis/hypothesis.h"

namespace fpemu::diagnosis {

// The part of the output in which a fault strikes.
struct Confinement {
  std::string words;  // such as "rows 128-255"
  double bits = 0;    // its cost, as in rules/rule.h
};

struct Explanation {
  Hypothesis hypothesis;
  Confirmation outcome;
  std::optional<Confinement> region;
  bool doubtful = false;
  std::vector<Hypothesis> rivals;  // others that reproduce the output too

  double Bits() const { return hypothesis.Bits() + (region ? region->bits : 0); }
  // Whether `other` would send the kernel's author somewhere else than this and its rivals do.
  bool IsRivalledBy(const Hypothesis& other) const;
};

Diagnosis DiagnosisOf(const Model& base, const judge::Bound& bound, const Explanation& found);
// For a fault that explains only a part of the `bad` outputs.
void AddPartialFault(const Fault& fault, const Confirmation& outcome, int64_t bad,
                     Diagnosis& diagnosis);

}  // namespace fpemu::diagnosis
