// Whether codes were rounded at random: each to one of its two neighbours, and without bias.
#pragma once

#include <array>

#include "fpemu/verify/quantizer_check.h"

namespace fpemu::quantizer {

class StochasticTest {
 public:
  explicit StochasticTest(const FloatFormat& element) : element_(element) {}

  // `y` is the element after scaling, and before rounding.
  void Add(double y, uint32_t code);

  // For a report whose scales are right. Fails if the case declares stochastic rounding, but has
  // too few elements to show a bias.
  void Conclude(const Settings& settings, QuantizerReport& report) const;

 private:
  // Elements that lie about equally far between their neighbours.
  struct Bin {
    double surplus = 0;  // of roundings away from zero, over the expected number
    double variance = 0;
    double count = 0;
  };
  static constexpr size_t kPlaces = 4;

  // Empty if there is none.
  std::string Bias() const;

  FloatFormat element_;
  std::array<Bin, 2 * kPlaces> bins_ = {};  // positive elements, then negative ones
  int64_t strays_ = 0;                      // codes that are neither neighbour
  int64_t farther_ = 0;                     // codes that are the farther neighbour
};

}  // namespace fpemu::quantizer
