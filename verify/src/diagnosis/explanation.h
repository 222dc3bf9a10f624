// Putting into words what the search found.
#pragma once

#include "diagnosis/confirm.h"
#include "diagnosis/diagnose.h"
#include "diagnosis/hypothesis.h"

namespace fpemu::diagnosis {

struct Explanation {
  Hypothesis hypothesis;
  Confirmation outcome;
  bool doubtful = false;
  std::vector<std::string> rivals;  // the ids of other faults that also reproduce the output
};

Diagnosis DiagnosisOf(const Case& input, int64_t outputs, const Explanation& found);
// The causes of a fault that explains only a part of `bad` outputs.
std::vector<Cause> Suspects(const Fault& fault, const Confirmation& outcome, int64_t bad);

}  // namespace fpemu::diagnosis
