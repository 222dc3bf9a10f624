#pragma once

#include <optional>

#include "fpemu/verify/report.h"

namespace fpemu::judge {

// Locates the NaNs and infinities among the inputs, if there are any.
std::optional<Cause> FindBadInput(const Problem& problem);

// A warning if FP4 data looks as if it had one code to a byte.
std::optional<std::string> SuspectUnpackedData(const Problem& problem);

}  // namespace fpemu::judge
