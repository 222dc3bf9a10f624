// The instructions that rest on the card's tables (fpemu/formats/approximate.h).
#pragma once

#include "decoder.h"

namespace fpemu::sim {

Operation DecodeApproximation(Decoder& d, const Type& type, bool flushes);
// The two factors of div.full and div.approx (ptx/lower.cc).
Operation FactorOfQuotient(Decoder& d);

}  // namespace fpemu::sim
