// A unit, a path along K and an epilogue: with the inputs, they determine every output bit.
#pragma once

#include <optional>
#include <string>

#include "fpemu/emu/epilogue.h"
#include "fpemu/emu/path.h"
#include "fpemu/emu/problem.h"
#include "fpemu/emu/unit.h"

namespace fpemu {

struct Arithmetic {
  const Unit* unit = &Units().front();
  std::optional<FloatFormat> widen_to;
  FloatFormat accumulator = kF32;
  Path path;
  bool fused_epilogue = true;
  FloatFormat alpha_format = kF32;
  Rounding out_rounding = Rounding::kNearestEven;

  bool operator==(const Arithmetic&) const = default;
};

// What the case declares, with defaults for the rest.
Arithmetic ArithmeticOf(const Case& input);
// The settings that declare it: `unit`, `k_slice`, and whatever else is not the default.
Settings SettingsOf(const Arithmetic& arithmetic);

// An arithmetic applied to the formats of a problem: all that an engine needs besides the data.
struct Plan {
  Datapath datapath;
  Path path;
  Epilogue epilogue;
  Evidence evidence = Evidence::kDefinition;
  std::optional<FloatFormat> widened_to;
};

// None if the arithmetic cannot run the problem.
std::optional<Plan> TryPlan(const Problem& problem, const Arithmetic& arithmetic);
// Fails with the reason instead.
Plan MakePlan(const Problem& problem, const Arithmetic& arithmetic);

}  // namespace fpemu
