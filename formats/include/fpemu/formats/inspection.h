// What a file or checkpoint holds, and what is wrong with it.
#pragma once

#include <string>
#include <vector>

#include "fpemu/formats/checkpoint.h"

namespace fpemu {

struct Defect {
  // One of nan-scale, negative-scale, saturated-scale, bad-global-scale, inverted-global-scale,
  // fused-scale, broken-weight and config-mismatch.
  std::string id;
  std::string text;
};

// Reads every scale.
std::vector<Defect> Inspect(const Checkpoint& checkpoint, const Progress& progress = {});

std::string InspectionText(const Checkpoint& checkpoint, const std::vector<Defect>& defects);
std::string InspectionJson(const Checkpoint& checkpoint, const std::vector<Defect>& defects);

}  // namespace fpemu
