// Each approximate instruction of the card against fpemu's tables, on every f32.
#pragma once

#include <array>
#include <cstdint>

namespace fpemu::cuda {

inline constexpr std::array kApproximateInstructions = {
    "rcp.approx.ftz.f32", "rsqrt.approx.ftz.f32", "sqrt.approx.ftz.f32", "ex2.approx.ftz.f32",
    "lg2.approx.ftz.f32", "tanh.approx.f32",      "sin.approx.ftz.f32",  "cos.approx.ftz.f32"};

struct Sweep {
  unsigned long long compared = 0;  // the type that atomicAdd takes
  unsigned long long mismatches = 0;
  uint32_t first_mismatch = UINT32_MAX;  // the input's bits
};

// `instruction` is an index into kApproximateInstructions.
Sweep SweepInstruction(int instruction);

}  // namespace fpemu::cuda
