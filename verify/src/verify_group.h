#pragma once

#include "diagnosis/stored.h"
#include "fpemu/verify/verify.h"

namespace fpemu {

// Verify, for one group of a grouped GEMM. Its diagnosis also knows the other groups' tensors.
Report VerifyGroup(const Case& input, const diagnosis::Siblings& siblings, Engine& engine,
                   const VerifyOptions& options);

}  // namespace fpemu
