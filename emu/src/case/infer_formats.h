#pragma once

#include <utility>

#include "case/fit.h"

namespace fpemu::cases {

// The one pair of formats under which the dtypes and shapes of the case fit, with the sizes that
// follow. Fails if there are several, or none; it then names the settings that would help.
std::pair<Formats, Sizes> InferFormats(const Case& input);

}  // namespace fpemu::cases
