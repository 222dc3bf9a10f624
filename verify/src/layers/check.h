#pragma once

#include "fpemu/verify/check.h"

namespace fpemu::layers {

// The parts of a case that is neither grouped, nor a plain product, nor a quantizer's.
std::vector<Part> CheckLayer(const Case& input, Engine& engine, const VerifyOptions& options);

}  // namespace fpemu::layers
