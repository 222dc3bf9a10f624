#pragma once

#include "fpemu/emu/engine.h"
#include "fpemu/formats/error.h"
#include "fpemu/verify/report.h"

namespace fpemu {

// There is no verdict: the inputs and settings leave so much room that a wrong output could pass.
class Inconclusive : public Error {
 public:
  using Error::Error;
};

struct VerifyOptions {
  bool diagnose = true;      // look for the cause of a `wrong` verdict
  bool study_drift = false;  // fill in Report::study even if the case has no sources
  Progress progress;
  // For tensors on a device: leave `map` and `also_match` empty until Complete is called. They take
  // longer than the verdict. The tensors may change or go away before that call.
  bool defer = false;
};

// Judges the case's tensor `out`. Fails if the case cannot be used, or cannot tell anything.
Report Verify(const Case& input, Engine& engine, const VerifyOptions& options = {});

}  // namespace fpemu
