// A unit, a path along K and an epilogue: with the inputs, they determine every output bit.
#pragma once

#include <optional>
#include <string>

#include "fpemu/emu/epilogue.h"
#include "fpemu/emu/path.h"
#include "fpemu/emu/problem.h"
#include "fpemu/emu/promotion.h"
#include "fpemu/emu/unit.h"

namespace fpemu {

// What a kernel does to its inputs before the matrix unit sees them.
struct Preparation {
  // Each element of A and B, times its block scale, is rounded to this.
  std::optional<FloatFormat> operand_format;
  Rounding operand_rounding = Rounding::kNearestEven;
  // Alpha is multiplied into the operands before that rounding, as dequantizing does. A takes
  // `a_multiplier` and alpha's change from row to row, and B takes the rest.
  bool folds_alpha = false;
  std::optional<float> a_multiplier;
  FloatFormat share_format = kF32;  // to which each operand's share of alpha is rounded
  // The unit starts from zero, and alpha * acc joins the bias.
  bool adds_acc_last = false;
  bool scales_in_unit = false;  // float scales along K become MX scales

  bool operator==(const Preparation&) const = default;
};

struct Arithmetic {
  const Unit* unit = &Units().front();
  std::optional<FloatFormat> widen_to;
  FloatFormat accumulator = kF32;
  Path path;
  bool fused_epilogue = true;
  FloatFormat alpha_format = kF32;
  Rounding out_rounding = Rounding::kNearestEven;
  // These are the steps of host_steps.h.
  Preparation preparation;
  bool scales_slices = false;  // alpha multiplies each partial sum before the sum is stored
  Intermediates intermediates;
  ScaleOrder scale_order = ScaleOrder::kProduct;  // never kUnit, which is a preparation
  ActivationForm activation_form = ActivationForms().front();

  bool operator==(const Arithmetic&) const = default;
};

// What the case declares, with defaults for the rest.
Arithmetic ArithmeticOf(const Settings& settings);
inline Arithmetic ArithmeticOf(const Case& input) { return ArithmeticOf(input.settings); }
// The settings that declare an arithmetic: `unit`, `k_slice`, and whatever else is not the default.
Settings SettingsOf(const Arithmetic& arithmetic);

// An arithmetic applied to the formats of a problem: all that an engine needs besides the data.
struct Plan {
  Datapath datapath;
  Path path;
  Epilogue epilogue;
  Evidence evidence = Evidence::kDefinition;
  std::optional<FloatFormat> widened_to;
  bool scales_slices = false;  // as in Arithmetic: the sums then include their alphas
  Promotion promotion = {};
};

Epilogue EpilogueOf(const Problem& problem, const Arithmetic& arithmetic);
// None if the arithmetic cannot run the problem.
std::optional<Plan> TryPlan(const Problem& problem, const Arithmetic& arithmetic);
// As TryPlan, but fails with the reason if the arithmetic cannot run the problem.
Plan MakePlan(const Problem& problem, const Arithmetic& arithmetic);

}  // namespace fpemu
