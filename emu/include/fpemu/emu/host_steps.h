// The steps that some kernels take around the matrix unit: rounding the operands, promoting or
// scaling each slice, and all but the plainest epilogues. The host takes them for every engine that
// does not take them itself.
#pragma once

#include <memory>
#include <vector>

#include "fpemu/emu/engine.h"

namespace fpemu {

bool HasHostSteps(const Problem& problem, const Arithmetic& arithmetic);

// The problem as the matrix unit sees it, with the preparation already applied. Run the result
// under an arithmetic that has no preparation.
Problem Prepared(const Problem& problem, const Preparation& preparation);

// Whether alpha is a factor for each row of A times a factor for each row of B.
bool CanFoldAlpha(const Problem& problem);

// The MX format with these elements; the format itself if it has block scales, or MX has none.
BlockFormat MxFormatOf(const BlockFormat& format);

// Whether the problem has float scales along K that a matrix unit could take as MX scales.
bool CanScaleInUnit(const Problem& problem);

// One branch's sums before the epilogue. Where alpha takes part in them, it is divided out again.
std::vector<double> BareSums(const Problem& problem, size_t branch, Arithmetic arithmetic,
                             Engine& engine);

// Every output of a problem whose output is f32, such as one from SumsOnly.
std::vector<float> RunSums(const Problem& product, const Arithmetic& arithmetic, Engine& engine);

// An engine that covers those steps, and leaves the sums to `inner`.
std::unique_ptr<Engine> WithHostSteps(std::unique_ptr<Engine> inner);

}  // namespace fpemu
