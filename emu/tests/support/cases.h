// The cases and comparisons that the tests of every engine share.
#pragma once

#include <functional>
#include <initializer_list>
#include <random>
#include <string>

#include "fpemu/emu/engine.h"
#include "fpemu/emu/generate.h"

namespace fpemu {

// `sizes` are L, M, N and K.
Case MakeCase(const Shape& sizes, const std::string& profile, const Metadata& settings,
              bool dual = false);
// Adds an F32 tensor of values with full significands.
void AddFloats(Case& input, const std::string& name, const Shape& shape, float size = 1);

// Empty if all bits are equal; else how many outputs differ, and the first of them.
std::string Difference(const Tensor& got, const Tensor& expected);

// With exponents from `lowest` to `highest`.
Tensor RandomFloats(const Shape& shape, int lowest, int highest, std::mt19937& random);
// A ragged problem with a random path and epilogue.
Case RandomCase(const Settings& settings, std::string_view profile, std::mt19937& random);
// Random FP4 codes in which every other group cancels, under scale codes from `scale_of`.
Case WithScales(int64_t m, const char* format, int64_t k,
                const std::function<int(int64_t block)>& scale_of);

// Makes one element in each row of an operand infinite, of either sign.
void AddInfinities(Case& input, const std::string& name, std::mt19937& random);
// Gives e8m0 scales codes from all over [lowest, highest].
void SpreadScales(Case& input, const std::string& name, int lowest, int highest,
                  std::mt19937& random);

// Checks that the engines reproduce every file of matrix-units/NAME among the test vectors.
void CheckVectors(const std::string& name, std::initializer_list<Engine*> engines);

}  // namespace fpemu
