// Which Highway targets the kernels are built for. Include it before any Highway header.
#pragma once

#define HWY_WANT_AVX3_DL  // for VNNI

// The kernels size their tiles at compile time, which rules out scalable vectors. SSSE3 has no
// rounding instruction.
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
