// The peer of the emulator's benchmarks.
#pragma once

#include <functional>

#include "fpemu/emu/problem.h"

namespace fpemu {

// Widens the operands to floats or doubles, and returns the work of multiplying them with OpenBLAS.
std::function<void()> BlasProducts(const Problem& problem, bool doubles);

}  // namespace fpemu
