// What a file or checkpoint holds, and what is wrong with it.
#pragma once

#include <string>
#include <vector>

#include "fpemu/formats/checkpoint.h"

namespace fpemu {

// Reads every scale and every float.
std::vector<Defect> Inspect(const Checkpoint& checkpoint, const Progress& progress = {});

// What Inspect cannot judge, in words.
std::vector<std::string> NotChecked(const Checkpoint& checkpoint);

std::string InspectionText(const Checkpoint& checkpoint, const std::vector<Defect>& defects);
std::string InspectionJson(const Checkpoint& checkpoint, const std::vector<Defect>& defects);

}  // namespace fpemu
