#pragma once

#include <optional>

#include "fpemu/verify/report.h"

namespace fpemu {

// Locates the NaNs and infinities among the inputs, if there are any.
std::optional<Cause> FindBadInput(const Problem& problem);

}  // namespace fpemu
