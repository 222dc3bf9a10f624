#pragma once

#include "fpemu/verify/audit.h"

namespace fpemu::audit {

// For any operation but a plain product. The test sees a quantized result dequantized.
AuditReport AuditLayer(const Case& input, const Tolerance& tolerance, Engine& engine,
                       const Progress& progress);

}  // namespace fpemu::audit
