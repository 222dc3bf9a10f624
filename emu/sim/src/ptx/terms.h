// The parts of PTX that stand both inside and outside functions.
#pragma once

#include "ptx/syntax.h"
#include "ptx/tokens.h"

namespace fpemu::sim {

inline constexpr int64_t kMostCount = 1 << 24;

// Operands with commas between them.
std::vector<Term> ParseTerms(Tokens& in, int depth = 0);
// What follows the state space: ".align 4 .b8 name[8] = {1, 2}".
Variable ParseVariable(Tokens& in, Variable::Space space);
// "(.param .b32 a, .param .b64 b)", or none if no bracket comes next.
std::vector<Variable> ParseParameters(Tokens& in);

}  // namespace fpemu::sim
