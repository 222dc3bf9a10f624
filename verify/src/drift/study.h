#pragma once

#include "drift/sources.h"
#include "fpemu/verify/report.h"

namespace fpemu::drift {

// Fills in `report.study` under the report's arithmetic, if it is `wanted` or there are sources.
void StudyDrift(const Problem& problem, const Sources& sources, bool wanted, Report& report);

}  // namespace fpemu::drift
