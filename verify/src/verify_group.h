#pragma once

#include "diagnosis/stored.h"
#include "fpemu/verify/verify.h"
#include "judge/search.h"

namespace fpemu {

// Verify, for one group of a grouped GEMM. Its diagnosis also knows the other groups' tensors, and
// its search what they have shown.
Report VerifyGroup(const Case& input, const diagnosis::Siblings& siblings,
                   const judge::SearchOptions& search, Engine& engine,
                   const VerifyOptions& options);

}  // namespace fpemu
