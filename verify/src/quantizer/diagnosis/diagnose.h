// Naming the fault of a quantizer. Every byte is visible, so three things are judged apart: where
// the scales lie, what their values are, and the codes.
#pragma once

#include <functional>

#include "fpemu/formats/recipe.h"
#include "fpemu/verify/report.h"

namespace fpemu::quantizer {

// What a kernel wrote, and what it should have quantized.
struct Subject {
  std::string codes_name;  // of the tensors
  std::string scales_name;
  Tensor x;  // may be a view, whose strides a kernel may then have ignored
  Tensor codes;
  Tensor scales;
  // What the case declares, and the settings that do so.
  const Recipe* recipe = nullptr;
  const Layout* data_layout = nullptr;
  const Layout* scale_layout = nullptr;
  std::string_view recipe_setting;
  std::string_view scale_layout_setting;
  bool has_global_scale = false;
  // The relative error to which `x` is known, if an operation has computed it.
  double slack = 0;
  std::vector<const Recipe*> candidates;  // whose formats and sizes suit the tensors
  // A recipe's result for `x` times `gain`, under the same global scale.
  std::function<Quantized(const Recipe& recipe, double gain)> quantize;
};

struct Diagnosis {
  const Recipe* closest = nullptr;
  // Null where the bytes single out none.
  const Layout* data_layout = nullptr;
  const Layout* scale_layout = nullptr;
  // The scales and the codes are wrong each in its own way, as they are for other values than `x`.
  bool both_wrong = false;
  // A cause is a mere factor, as one on the values before the quantizer would be.
  bool is_a_gain = false;
  std::vector<Cause> causes;
  std::vector<Finding> findings;
};

// Has no `closest` if no candidate can be held to the tensors.
Diagnosis Diagnose(const Subject& subject);

}  // namespace fpemu::quantizer
