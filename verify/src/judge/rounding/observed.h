// A kernel's errors on a specimen. The output's cast hides each error inside an interval, so a fit
// counts only the excess: how far a prediction lies outside the interval. A cast then never looks
// like an error of the sum, not even where many exact sums lie on ties.
#pragma once

#include <vector>

#include "judge/rounding/specimen.h"

namespace fpemu::judge {

// One number for each cell, in the cell's scales.
using ByCell = std::vector<double>;

// How far each output moves for a unit of gain: on all sums, or on those of a dual GEMM's second
// branch alone. The second is all zeros for a single product.
ByCell PerGain(const Specimen& specimen);
ByCell PerGainOfUp(const Specimen& specimen);
// x + factor * y
ByCell Plus(ByCell x, double factor, const ByCell& y);
// The factor on `direction` that comes nearest to `values`, by least squares.
double Projection(const ByCell& values, const ByCell& direction);
double MeanSize(const ByCell& values);

struct FittedFactor {
  double best = 0;
  Interval range;  // the factors that the cells do not rule out
};

class Observed {
 public:
  // The kernel's outputs, times `factor` and cast again.
  explicit Observed(const Specimen& specimen, double factor = 1);
  // What a kernel with these errors would have written.
  Observed(const Specimen& specimen, const ByCell& errors);

  // The same with `factor` times `errors` taken away.
  Observed Less(double factor, const ByCell& errors) const;
  // The same without the cell whose excess is largest, so that a fault there has no say in a fit.
  Observed WithoutWorst() const;
  // How many cells have an excess.
  int64_t Misses() const;
  // The same, once the best multiple of `direction` is taken away.
  int64_t MissesAfter(const ByCell& direction) const;
  // By cell, the least error that the output can have.
  ByCell Excess() const;
  // By cell, the largest size that the error can have.
  ByCell Extent() const;
  // How many cells should have an excess, if the kernel's errors were `factor` times `errors`. A
  // cast hides an error unless the error carries the output over to the next value.
  double ExpectedMisses(double factor, const ByCell& errors) const;
  // The multiple of `direction` that leaves the least excess.
  double BestFactor(const ByCell& direction) const;
  FittedFactor Fit(const ByCell& direction) const;

 private:
  void Add(const Specimen& specimen, const Cell& cell, double output);
  double ExcessAt(size_t cell, double prediction) const;

  std::vector<Interval> errors_;
};

}  // namespace fpemu::judge
