#pragma once

#include <algorithm>
#include <cmath>

#include "fpemu/verify/audit.h"

namespace fpemu::audit {

// What the test makes of pairs of outputs.
class ToleranceTest {
 public:
  explicit ToleranceTest(const Tolerance& tolerance) : tolerance_(tolerance) {}

  // The test holds `got` against `expected`, and a right kernel gives `right`.
  void Add(double got, double right, double expected) {
    const auto differs = [&](double other) {
      return got != other && !(std::isnan(got) && std::isnan(other));
    };
    if (differs(right)) {
      ++changed;
      max_error = std::max(max_error, std::abs(got - right));
    }
    if (differs(expected)) {
      equal_ = false;
      close_ &= std::isfinite(expected) &&
                std::abs(got - expected) <= tolerance_.atol + tolerance_.rtol * std::abs(expected);
    } else if (!std::isfinite(got)) {
      return;
    }
    products_ += got * expected;
    got_squares_ += got * got;
    expected_squares_ += expected * expected;
  }

  double cosine() const { return products_ / std::sqrt(got_squares_ * expected_squares_); }

  // A `margin` above 1 allows for a cosine that comes from a sample.
  bool Passes(double margin = 1) const {
    if (!tolerance_.cosine || equal_) return close_;
    return 1 - cosine() <= margin * (1 - *tolerance_.cosine);
  }

  int64_t changed = 0;
  double max_error = 0;

 private:
  Tolerance tolerance_;
  bool equal_ = true;
  bool close_ = true;
  double products_ = 0;
  double got_squares_ = 0;
  double expected_squares_ = 0;
};

}  // namespace fpemu::audit
