// The instruction sets that the CPU kernels are built for. Which one runs never changes a bit.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace fpemu {

// Those of this build, best first, by Highway's names in lower case.
std::vector<std::string> SimdTargets();

// The best that this processor has and that the limit allows.
std::string SimdTargetInUse();

// Keeps the whole process off any better target. Call it before other threads use fpemu.
void LimitSimdTarget(std::string_view name);

}  // namespace fpemu
