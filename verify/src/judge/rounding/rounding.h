// Whether an output that no arithmetic reproduces is as near to an honest one as another order of
// the same sums would be, output by output and on average.
#pragma once

#include <optional>
#include <string>

#include "judge/rounding/families.h"

namespace fpemu::judge {

struct Judgement {
  enum class Outcome : uint8_t { kHonest, kUndecided, kDishonest };

  Outcome outcome = Outcome::kDishonest;
  // The bound that every output keeps, or that the outputs marked kOutOfBound break.
  Bound bound;
  std::string bound_name;
  BoundResult broken;
  // kUndecided: what to declare or change. kDishonest: what is wrong, if no single output is.
  std::string reason;

  // Of the family that the output resembles.
  Family::Kind kind = Family::Kind::kNearest;
  double spread = 0;       // the output's errors as a share of a kDeclared family's
  double widest_rate = 0;  // of all the families that were measured

  bool keeps_f32() const { return Family{kind}.keeps_f32(); }
};

struct RoundingOptions {
  // The arithmetic whose outputs are marked kReproduced, if that excuses them.
  std::optional<Arithmetic> nearest;
  double slack = 0;  // the relative error of figures that were fitted to the output
};

// The share of every output that a pass rules out.
inline constexpr double kProvenGain = 0.02;

// Outputs that are marked kIgnored have no say. Unless the outcome is kHonest, some outputs are
// left marked kOutOfBound.
Judgement JudgeRounding(Comparison& comparison, const Settings& settings,
                        const Arithmetic& declared, const RoundingOptions& options);

// The specimen on which that is judged: most of it lies around the outputs that `nearest` misses.
Specimen SpecimenOf(const Comparison& comparison, const RoundingOptions& options, int64_t outputs);

// Whether the outputs are simply the right ones for sums that are off by a factor.
bool FactorExplains(const Specimen& specimen);

}  // namespace fpemu::judge
