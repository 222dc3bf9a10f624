// The catalogue of known kernel bugs, or faults. A fault is an edit to a Model (model.h). Each
// family of faults has a file in faults/.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "diagnosis/model.h"
#include "fpemu/verify/report.h"
#include "judge/comparison.h"

namespace fpemu::diagnosis {

class Grid;
struct Prediction;

// What a fault changes. Two faults that change the same thing are not tried together.
enum Aspect : uint32_t {
  kCodesOfA = 1,
  kCodesOfB = 2,
  kScalesOfA = 4,
  kScalesOfB = 8,
  kPairing = 1 << 4,
  kBranches = 1 << 5,
  kElementValues = 1 << 6,
  kScaleValues = 1 << 7,
  kScaleIndex = 1 << 8,
  kGain = 1 << 9,
  kDepth = 1 << 11,
  kOverrun = 1 << 12,
  kActivation = 1 << 13,
  kAlphaPrecision = 1 << 10,
  kPrecision = 1 << 14,
  kWriting = 1 << 15,
  kAddends = 1 << 16,
};

// The cost of a fault with many fitted numbers, which therefore goes after every simple one.
inline constexpr double kFittedBits = 24;

struct Fault {
  // One cause for each operand that the fault affects. A cause with no id is reported as a finding.
  std::vector<Cause> causes;
  uint32_t aspects = 0;  // faults are applied in this order
  std::function<void(Model&)> apply;
  bool common = false;     // audits try this fault
  bool provable = true;    // reproducing the output is enough to confirm the fault
  Metadata redescription;  // the settings under which the kernel would be right
  std::string doubt;       // if set, why reproducing this output does not confirm the fault
  double bits = 8;  // its cost, as in rules/rule.h: of the faults that fit, the cheapest leads

  bool symmetric = false;  // the inverse order in the other operand would give the same products
  std::optional<Finding> map;  // a sample of the items that a rule moves

  // For a fault that is a rule: gives a copy of it its map, or its doubt (recovery/moves.h).
  std::function<void(const Model&, std::span<const Position> bad, Fault&)> add_map;

  bool is_rule() const { return static_cast<bool>(add_map); }
  bool LosesPrecision() const { return (aspects & ~(kPrecision | kAlphaPrecision)) == 0; }
};

using Faults = std::vector<Fault>;
using Alpha = float EpilogueInputs::*;

// The operands that one fault may strike together: A, B, both, or one branch.
struct Target {
  std::vector<size_t> operands;
  std::string title;  // "A", "B", "B1", "A and B"

  // The aspects of this target's data or scales, given the aspect for A. For the target B,
  // Aspects(kScalesOfA) is kScalesOfB.
  uint32_t Aspects(Aspect of_a) const;
};

std::vector<Target> Targets(const Model& model);
// Of the targets A, B and both, the ones whose scales the kernel reads from memory.
std::vector<Target> ScaledTargets(const Model& model);
// A copy of `cause` for A and a copy for B, where the target includes them, with "{}" in the text
// replaced by the operand's title. `prefix` is "sf" if the scales are at fault, and otherwise "".
std::vector<Cause> ForOperands(const Model& model, const Target& target, const std::string& prefix,
                               const Cause& cause);

// Both faults as one.
Fault Together(const Fault& first, const Fault& second);

// Faults that can be listed without seeing an output, simplest first within each family.
Faults Catalogue(const Model& model);
void AddLayoutFaults(const Model& model, Faults& faults);
void AddOrderFaults(const Model& model, Faults& faults);
void AddDecodeFaults(const Model& model, Faults& faults);
void AddOtherRecipes(const Model& model, Faults& faults);
void AddFloatScaleFaults(const Model& model, Faults& faults);
void AddAlphaFaults(const Model& model, Faults& faults);
void AddSiblingAlphas(const Siblings& siblings, Faults& faults);
void AddBranchGains(Faults& faults);
void AddGateFaults(const Model& model, Faults& faults);
void AddOverrunFaults(const Model& model, Faults& faults);
void AddShardFaults(const Model& model, Faults& faults);
void AddScaleIndexFaults(const Model& model, Faults& faults);

// The Fit functions add faults that have a parameter, such as a factor or a range of K. They fit it
// to a sample of outputs (grid.h), on top of whatever faults `model` already has.
struct Fitting {
  const Grid& grid;
  const Model& model;
  const Prediction& prediction;
};

void FitGain(const Fitting& fitting, Faults& faults);
void FitFusedScales(const Fitting& fitting, Faults& faults);
void FitKRange(const Fitting& fitting, Faults& faults);
// Unlike the search for rules, this also works beside a second fault.
void FitScaleShift(const Fitting& fitting, Faults& faults);
// No rule for whole scales describes these.
void FitHalfBlockShift(const Fitting& fitting, Faults& faults);
void FitValueTable(const Fitting& fitting, Faults& faults);
void FitScaleValues(const Fitting& fitting, Faults& faults);
void FitPrecision(const Fitting& fitting, Faults& faults);

// Faults that show in the outputs as a whole.
void AddUnwritten(const judge::Comparison& comparison, Faults& faults);
// A kernel that quantizes A, though the case does not say so. The errors' size picks the recipes.
void AddUndeclaredRecipes(const Drift& drift, const Model& model, Faults& faults);

// Single faults with given parameters, for the fits and for audits.
Fault PowerOfTwoFault(double gain);
Fault FusedScaleFault(const std::string& operand, const std::string& text,
                      const std::function<void(const Position&, EpilogueInputs&)>& change);
// The simplest fault that multiplies the outputs by `gain`, to within the relative `error`: a power
// of two, else an alpha rounded to 16 bits, else a wrong global scale.
Fault GainFault(const Model& model, double gain, double error);
// The products from k = first * kGranule up to end * kGranule count `weight` times: 0 if the kernel
// skips them, and 2 if it adds them twice.
Fault KRangeFault(const Model& model, int64_t first, int64_t end, float weight);
// Why products that count more than once prove no fault of the K loop; empty if they do.
std::string DoubtOfWeights(const Model& model);
// A loss of precision, given as the settings that would declare it.
Fault LossFault(const Problem& problem, const Settings& steps);

}  // namespace fpemu::diagnosis
