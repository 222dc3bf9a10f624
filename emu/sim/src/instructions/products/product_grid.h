// A warp's mma.sync instructions, which are computed together.
#pragma once

#include "instructions/products/fragments.h"

namespace fpemu::sim {

// One mma.sync, of 16 x 8 outputs.
struct WarpProduct {
  MmaForm form;
  std::array<Fragment, 2> sides;
  RegisterSums in;
  RegisterSums out;
};

// The instruction, which leaves its arithmetic to the warp's Deferred.
Operation Defer(Decoder& d, const WarpProduct& product);

}  // namespace fpemu::sim
