// Naming the fault behind a layer's output.
#pragma once

#include "layers/hearing.h"

namespace fpemu::layers {

// Makes the layer that is judged from a case, which may be one part of the case's operation.
using Resolver = std::function<ops::Layer(const Case&)>;

// Adds causes and findings to the hearing's report. A loss of precision makes its verdict `lossy`,
// and a confirmed fault overturns a pass that was only `lenient`.
void Diagnose(const Case& input, const Resolver& resolve, Hearing& hearing, Engine& engine,
              const Progress& progress);

}  // namespace fpemu::layers
