#pragma once

#include "fpemu/gpu/selftest.h"

namespace fpemu::cuda {

SelfTestReport RunSelfTest(int index, const SelfTestOptions& options, const Progress& progress);

}  // namespace fpemu::cuda
