#pragma once

#include "fpemu/emu/problem.h"

namespace fpemu::cases {

// Fails on a setting or tensor that fpemu defines, but that the case's operation has no place for.
// Leaving it out would check the kernel against another operation than the user described.
void RefuseWhatWouldBeIgnored(const Case& input);
// Fails if a product's case also has a quantizer's `x_codes`, unless those are one of its operands.
// This check is separate because it has to compare data.
void RefuseAQuantizersCodes(const Case& input);

}  // namespace fpemu::cases
