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
  // For what no case can say. It changes the layer after `apply` has changed the case.
  std::function<void(ops::Layer&)> alter;
  std::optional<Finding> map;
};

// Changes what the stage of that name hands on.
void AfterStage(ops::Layer& layer, std::string_view stage,
                const std::function<void(const ops::Context&, ops::Lines&)>& change);
// Multiplies the result of each slot of each token by its factor.
void ScaleSlots(ops::Layer& layer, const std::vector<float>& factors);

// Applying one may give a case that does not resolve.
std::vector<Fault> FaultsOf(const Case& input, const ops::Layer& layer);

}  // namespace fpemu::layers
