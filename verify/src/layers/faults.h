// The faults that people ship in whole operations. Each is the same tensors, read as another case.
#pragma once

#include <functional>
#include <vector>

#include "fpemu/ops/layer.h"
#include "fpemu/verify/report.h"

namespace fpemu::layers {

struct Fault {
  Cause cause;
  std::function<void(Case&)> apply;
  bool common = true;  // audits try it
  bool loses_precision = false;
};

// Applying one may give a case that does not resolve.
std::vector<Fault> FaultsOf(const Case& input, const ops::Layer& layer);

}  // namespace fpemu::layers
