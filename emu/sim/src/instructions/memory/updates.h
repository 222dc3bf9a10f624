// What atomics and reductions make of a value in memory.
#pragma once

#include "instructions/scalar/lanewise.h"

namespace fpemu::sim {

// Takes the modifier that names the operation, such as .add.
int TakeUpdate(Decoder& d);
// The new value, from the old one and the operands.
Slowly UpdateOf(int mode, const Type& type, bool is_shared);

}  // namespace fpemu::sim
