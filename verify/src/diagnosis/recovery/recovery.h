// Recovers what a kernel really read from its bad outputs, and gives that as faults with a rule.
#pragma once

#include "diagnosis/findings/findings.h"
#include "diagnosis/hypothesis.h"
#include "diagnosis/recovery/witnesses.h"

namespace fpemu::diagnosis {

// Searches are limited by a count of their work, never by a clock, so that a report does not depend
// on the machine. The unit is about a nanosecond of one core.
inline constexpr int64_t kMillisecond = 1'000'000;

enum class AlongK : uint8_t { kAll, kSomePart };

// The slips (rules/rule.h), in any lookup, that reproduce the witnesses. Where `work` does not
// reach for all of them, the likeliest are tried. `tensor` leaves out the lookups of others.
Faults SiftSlips(const Witnesses& witnesses, AlongK along_k, int64_t work,
                 const std::optional<std::string>& tensor = std::nullopt);
// The same for given rules of one lookup.
Faults SiftRules(const Witnesses& witnesses, const Lookup& lookup, const rules::Rules& rules,
                 AlongK along_k, int64_t work);
// Those of `faults` that reproduce the witnesses once they are confined to a part of K.
Faults ConfineAlongK(const Witnesses& witnesses, const std::vector<FaultRef>& faults, int64_t work);

// Rules that no list of slips holds. Each function marks the outputs that it uses in the scene.
// Where each bad row was read from.
rules::Rules RecoverRows(const Scene& scene, const Lookup& lookup);
// Which position along K each position was read from, if that is the same in all rows. For FP4 data
// the result is an order of elements, which may split bytes.
void RecoverPositions(const Scene& scene, const Lookup& lookup, rules::Rules& rules,
                      Faults& faults);
// Both, for every lookup.
Faults Recover(const Scene& scene, const Witnesses& witnesses);

// The scales that the kernel used in one row of an operand, by least squares.
struct UsedScales {
  int64_t row = 0;
  Eigen::ArrayXd values;
  Eigen::ArrayXd errors;  // their standard errors
  double residual = 1;

  bool Allows(int64_t block, double value) const;
};
// For those of `rows` that have enough outputs in the scene, and a fit.
std::vector<UsedScales> SolveScales(const Scene& scene, size_t operand,
                                    const std::vector<int64_t>& rows);

// Solves for the scales that the kernel used, and finds where they lie in memory.
struct ScaleTrace {
  Fault fault;
  // For where the fault cannot be emulated, as every output has some scale outside the tensor.
  Diagnosis diagnosis;
};
std::optional<ScaleTrace> TraceScales(const Scene& scene, const Lookup& lookup);

// Where every output depends on bytes outside the dump, nothing can be reproduced. This adds, as a
// suspect, the slip that accounts for the error of the other bytes.
void AddNearestRule(const Scene& scene, const Witnesses& witnesses, Diagnosis& diagnosis);

// Right values that were stored in wrong places.
std::optional<Diagnosis> TraceOutputs(const Scene& scene);

}  // namespace fpemu::diagnosis
