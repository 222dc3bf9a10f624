// Tests across outputs: do a kernel's errors look like one more order of a family's sums?
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "judge/rounding/families.h"
#include "judge/rounding/observed.h"

namespace fpemu::judge {

// "Declare --unit and --k-slice, or check more outputs."
std::string DeclareTheSplitOr(std::string_view remedy);

// What a family's orders give on a specimen.
struct Measured {
  Measured(const Specimen& specimen, const Family& family);

  // For each order: the outputs' errors, the gain among them, and the errors without that gain. An
  // f32 family keeps its gain in the scatter, as its kernels may split K differently in each tile.
  std::vector<ByCell> errors;
  std::vector<double> gains;
  std::vector<ByCell> scatter;
  ByCell lean;  // the mean of the orders' errors
  // The rate that no honest sum should pass, around the gain and around the exact sum.
  double rate = 0;
  double whole_rate = 0;
};

// By cell, the rate that no honest sum of that cell should pass, around this gain.
ByCell OwnRates(const Specimen& specimen, const Family& family, int orders, double gain);

struct Resemblance {
  // From the least to the most alike: the first test that the errors failed.
  enum class Test : uint8_t { kSpread, kGain, kOffset, kPureGain, kLostProduct, kTooWide, kPassed };

  Test failed = Test::kPassed;
  std::string objection;  // a sentence
  double gain = 0;        // the centre of the bound
  double rate = 0;        // its width
  double level = 1;       // the share of the family's errors that the kernel may have
  double spread = 0;      // the kernel's errors as a share of those of a declared step
};

// The rate of f32 additions that round to nearest, where their errors cancel as chance has it.
struct Floor {
  Floor(const Problem& problem, const Settings& settings);

  double mean;
  double most;
};

Resemblance Compare(const Specimen& specimen, const Observed& observed, const Family& family,
                    const Measured& measured, const Floor& floor);

// Whether a cell errs beyond what many orders of that cell's own sums give. The cells were chosen
// as the worst of so many `outputs`.
bool HasOutlier(const Specimen& specimen, const Family& family, const Resemblance& resemblance,
                const Floor& floor, int64_t outputs);

// A sentence if the errors are those of one product of each sum being lost or doubled, and no
// honest order's are.
std::optional<std::string> FindLostProduct(const Specimen& specimen, const Observed& observed,
                                           const Measured& measured);

}  // namespace fpemu::judge
