// Outputs and inputs for a case of any operation.
#pragma once

#include "fpemu/emu/generate.h"
#include "fpemu/ops/operation.h"

namespace fpemu::ops {

struct Emulation {
  TensorMap outputs;      // see ComputeOutputs
  Arithmetic arithmetic;  // of its products
  Evidence evidence = Evidence::kDefinition;
  std::optional<Settings> steps;  // the rest of the arithmetic, unless the case is a plain product
};

// The bits that the case's arithmetic gives.
Emulation Emulate(const Case& input, Engine& engine, const Progress& progress = {});

// As fpemu::Generate, for the operation that the setting `op` names, and with the settings checked
// against each other. The sizes m, n and k are M, H and I for a MoE layer. The result of a gate, an
// RMSNorm or a quantizer is m x n.
Case Generate(const GenerateOptions& options);

}  // namespace fpemu::ops
