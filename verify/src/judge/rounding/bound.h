// The values that one output may have, given how far an honest sum can be from the exact one.
// docs/verify.md says how that distance is measured.
#pragma once

#include <array>
#include <optional>

#include "judge/comparison.h"
#include "judge/rounding/partial_sums.h"

namespace fpemu::judge {

struct Interval {
  double low = 0;
  double high = 0;

  bool Contains(double value) const { return low <= value && value <= high; }
  bool Overlaps(const Interval& other) const { return low <= other.high && other.low <= high; }
};

struct Estimate {
  double value = 0;
  double error = 0;
};

// One for each branch. A single product uses only the first.
using PerBranch = std::array<double, 2>;

// The most that rounding to nearest changes a value, as a share of the value.
constexpr double HalfUlp(const FloatFormat& format) {
  return PowerOfTwo(-format.mantissa_bits - 1);
}

// The values that any form of the activation may give for a gate in this range.
Interval ActivationRange(const Activation& activation, const ActivationSteps& steps,
                         const Interval& gate);

// The size of the running total on the way to `sum`, which includes `acc`. Rounding errors grow
// with it, so every rate is a share of it.
double TypicalTotal(double sum, double acc, const PartialSums& partials);

// No f32 arithmetic has a higher rate: every one of k additions truncates, and the same way.
double WorstF32Rate(int64_t k);

class Bound {
 public:
  Bound(const Epilogue& epilogue, int64_t k);

  // A sum may lie `rate` typical totals from the exact sum times 1 + `gain`.
  Bound WithRate(double rate, double gain = 0) const;
  // The same bound before another epilogue, and wider for an emulation whose own parameters are
  // known only to the relative error `slack`.
  Bound With(const Epilogue& epilogue, double slack) const;

  const Epilogue& epilogue() const { return epilogue_; }
  double rate() const { return rate_; }

  double SumError(double typical_total) const;
  // The values that the output may have, given the exact sums and the error of each.
  Interval Outputs(const EpilogueInputs& exact, const PerBranch& errors) const;
  // Whether the output lies far outside those values. This is much cheaper, and false in any doubt.
  bool PlainlyExcludes(const EpilogueInputs& exact, double error, double got) const {
    const double product = exact.alpha * exact.sum * (1 + gain_);
    const double room =
        2 * std::abs(exact.alpha * error) + (k_ + 8) * 0x1p-23 * std::abs(exact.bias) +
        4 * HalfUlp(epilogue_.output) * (std::abs(product) + std::abs(exact.bias)) + smallest_;
    return is_linear_ && std::abs(got - product - exact.bias) > room && std::abs(got) < largest_;
  }
  // The output before its cast, for these sums. The epilogue's intermediates are not rounded: what
  // their rounding could change is part of the error.
  Estimate Smooth(const EpilogueInputs& inputs, const PerBranch& sums,
                  const PerBranch& errors = {}) const;

 private:
  Estimate Propagate(const EpilogueInputs& inputs, const PerBranch& sums, const PerBranch& errors,
                     bool rounds) const;

  Epilogue epilogue_;
  double k_;
  bool is_linear_;   // in the sum, with no rounding but the last
  double smallest_;  // of the output's format, with room for f32's own
  double largest_;
  double rate_ = 0;
  double gain_ = 0;
  double slack_ = 0;
};

struct BoundResult {
  int64_t out_of_bound = 0;
  std::vector<WorstOutput> worst;  // of those
};

// Marks the outputs that break the bound, and counts those of them that are not marked kIgnored.
// A finite output with any of the marks `excused` passes. With `total_per_root`, no running
// total is measured: each is taken to be that multiple of its rows' SpreadRoots.
BoundResult ApplyBound(Comparison& comparison, const Bound& bound, uint8_t excused,
                       std::optional<double> total_per_root);

// The largest change to one output that would pass, over a sample.
double HiddenFault(const Comparison& comparison, const Bound& bound);

}  // namespace fpemu::judge
