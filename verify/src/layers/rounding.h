// Whether the rows that no arithmetic reproduces are as near to the best one as an honest kernel's.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "fpemu/ops/coded.h"

namespace fpemu::layers {

// A piece, with the values of each stage under the best arithmetic, and the kernel's output.
struct Evidence {
  const ops::Context& context;
  const std::vector<ops::Lines>& trace;
  const ops::Coded& emulated;
  const ops::Coded& got;
};

struct Ruling {
  std::vector<bool> bad;  // by output of the piece
  std::string bound;      // as in "that of ..."
  std::string objection;  // what is wrong with the errors as a whole
  bool proves = true;     // the same test fails a gain of 2%
  bool lenient = false;   // it passed only with 16-bit steps anywhere inside its activation
  double hidden_fault = 0;

  bool passes() const { return objection.empty() && std::ranges::count(bad, true) == 0; }
};

// For a result that follows from its sums element by element.
Ruling JudgeElements(const Evidence& evidence);

// For the weighted sum of a MoE layer's experts.
Ruling JudgeExperts(const Evidence& evidence);

// The same outputs, stored again after a gain of 2% or, with a `sign` of -1, such a loss.
ops::Coded WithProvenGain(const Evidence& evidence, int sign = 1);

// A factor on some values that comes nearest to their errors, by weighted least squares.
class GainFit {
 public:
  void Add(double error, double value, double variance) {
    const double weight = value / variance;
    pull_ += error * weight;
    mass_ += value * weight;
    moments_[0] += error * error * weight * weight;
    moments_[1] += error * value * weight * weight;
    moments_[2] += value * value * weight * weight;
    ++count_;
  }

  double gain() const { return mass_ > 0 ? pull_ / mass_ : 0; }

  // Whether the gain exceeds `allowed` by more than the errors' own scatter explains.
  bool Exceeds(double allowed) const {
    constexpr double kDeviations = 6;
    constexpr int64_t kFewest = 24;
    const double g = gain();
    const double scatter = moments_[0] - 2 * g * moments_[1] + g * g * moments_[2];
    const double deviations = kDeviations * (1 + kFewest / static_cast<double>(count_ + 1));
    return count_ >= kFewest &&
           std::abs(g) > allowed + deviations * std::sqrt(std::max(scatter, 0.0)) / mass_;
  }

 private:
  double pull_ = 0;
  double mass_ = 0;
  double moments_[3] = {};
  int64_t count_ = 0;
};

// The distance from a code's value to the next larger one.
double StepAt(const FloatFormat& format, uint32_t code);

}  // namespace fpemu::layers
