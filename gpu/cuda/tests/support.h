#pragma once

#include <string>

#include "fpemu/emu/generate.h"
#include "fpemu/gpu/cuda.h"
#include "runtime.h"
#include "testing.h"

namespace fpemu::cuda {

// If not, the test is skipped.
bool HasGpu(int capability = 80);

// `sizes` are L, M, N and K.
Case MakeCase(const Shape& sizes, const std::string& profile, const Metadata& settings,
              bool dual = false);
// Adds an F32 tensor of values with full significands.
void AddFloats(Case& input, const std::string& name, const Shape& shape, float size = 1);

// Empty if all bits are equal; else how many outputs differ, and the first of them.
std::string Difference(const Tensor& got, const Tensor& expected);

// Memory for the output, filled so that an unwritten one shows.
std::shared_ptr<uint8_t> PoisonedOutput(const Problem& problem);

}  // namespace fpemu::cuda
