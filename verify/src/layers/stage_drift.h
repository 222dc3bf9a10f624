#pragma once

#include "fpemu/ops/layer.h"
#include "fpemu/verify/report.h"

namespace fpemu::layers {

// Each stage under `arithmetic`, against the same stage with exact sums and no 16-bit step on the
// same input. A quantizer, and the last cast, count against their input.
std::vector<StageDrift> StudyStages(const ops::Layer& layer, const Settings& arithmetic,
                                    Engine& engine);

}  // namespace fpemu::layers
