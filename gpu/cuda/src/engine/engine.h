#pragma once

#include <memory>

#include "fpemu/emu/engine.h"
#include "launch.h"

namespace fpemu::cuda {

std::unique_ptr<Engine> MakeCudaEngine(int index);

// The ways to algorithm G's bits, fastest first.
enum class Fp4Path : uint8_t {
  kStepwise,  // a tensor core sums a whole step exactly, and alignment cuts nothing
  kAligned,   // tensor cores sum the groups, which are then aligned and cut
  kScalar,
};

Fp4Path ChooseFp4Path(const Fp4Range& a, const Fp4Range& b, int capability);

}  // namespace fpemu::cuda
