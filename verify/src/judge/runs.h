// Several outputs of the same inputs, which is what shows a race.
#pragma once

#include <functional>
#include <string>

#include "fpemu/verify/report.h"

namespace fpemu::judge {

// "out2", "out_2" or "out.2".
bool IsFurtherRun(const std::string& name);

// The report on the worst of the case's runs, with what their differences say. `judge` gets a case
// with a single `out`, and whether to look for its cause.
Report JudgeRuns(const Case& input, const std::function<Report(const Case&, bool diagnose)>& judge);

}  // namespace fpemu::judge
