// The error that a correct kernel may have, whatever its order of additions. docs/verify.md gives
// the derivation and its assumptions.
#pragma once

#include <array>
#include <string>

#include "judge/comparison.h"
#include "judge/partial_sums.h"

namespace fpemu {

struct Interval {
  double low = 0;
  double high = 0;

  bool Contains(double value) const { return low <= value && value <= high; }
};

class Bound {
 public:
  // For the declared unit or, if `settings` name none, for the loosest that can run the formats.
  Bound(const Problem& problem, const Settings& settings, const Arithmetic& declared);

  const std::string& name() const { return name_; }
  // It allows for a unit whose sums keep far fewer bits than f32, so the signs of errors count.
  bool has_short_sums() const { return has_short_sums_; }

  // The most by which a sum may miss the exact one, `sum`, which includes `acc`.
  double SumError(double sum, double acc, const PartialSums& partials) const;
  // Whether a partial sum could leave the accumulator's range.
  bool MayOverflow(double acc, const PartialSums& partials) const;
  // The values that the output may have, given the exact sums and the error of each.
  Interval Outputs(const EpilogueInputs& exact, const std::array<double, 2>& errors) const;
  // The same bound before another epilogue, and wider by `slack` for an emulation whose own
  // parameters are known only to that relative error.
  Bound With(const Epilogue& epilogue, double slack) const;

 private:
  // Errors as shares of the typical partial sum.
  struct Rate {
    double sums = 0;      // from rounding the accumulator
    double products = 0;  // from cutting products onto its grid
  };

  std::string name_;
  Rate rate_;
  bool has_short_sums_ = false;
  double underflow_ = 0;
  double largest_sum_ = 0;
  double slack_ = 0;
  Epilogue epilogue_;
};

struct BoundResult {
  int64_t out_of_bound = 0;
  std::vector<WorstOutput> worst;  // of those
};

// Marks the outputs that break the bound. Those that have any of the marks `excused` pass.
BoundResult ApplyBound(Comparison& comparison, const Bound& bound, uint8_t excused);

// The largest change to one output that would pass, over a sample.
double HiddenFault(const Comparison& comparison, const Bound& bound);

}  // namespace fpemu
