// The part of an axis to which a fault is confined.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace fpemu::rules {

// The indices from `first` up to `end`, in every `period` if that is not 0.
struct Stretch {
  int64_t first = 0;
  int64_t end = INT64_MAX;
  int64_t period = 0;
  double bits = 0;  // its cost, as in rule.h

  bool whole() const { return first == 0 && end == INT64_MAX; }
  bool Has(int64_t index) const {
    if (period != 0) index %= period;
    return first <= index && index < end;
  }
  // In indices that are `factor` times as fine.
  Stretch Times(int64_t factor) const;
  // "rows 128-255" or "rows 16-23 modulo 24"
  std::string Words(std::string_view one, std::string_view many, int64_t size) const;
};

// The parts of an axis that a kernel is likely to treat apart, the cheapest first.
std::vector<Stretch> LikelyStretches(int64_t size);

// The stretch whose indices have the largest sum of `gains`, in bits, after its own cost.
Stretch BestStretch(std::span<const double> gains);

}  // namespace fpemu::rules
