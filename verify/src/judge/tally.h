// Statistics of the errors of some outputs, which add up to a report's Drift.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "fpemu/verify/report.h"

namespace fpemu::judge {

inline constexpr size_t kWorstKept = 8;
inline constexpr int kBuckets = 34;

inline double Badness(double got, double exact) {
  const double error = std::abs(got - exact);
  return std::isnan(error) ? std::numeric_limits<double>::infinity() : error;
}

// Keeps the few outputs with the largest errors, NaN and infinity first.
inline void KeepWorst(std::vector<WorstOutput>& worst, const WorstOutput& output) {
  const auto key = [](const WorstOutput& x) { return std::pair(-Badness(x.got, x.exact), x.at); };
  worst.insert(std::ranges::upper_bound(worst, key(output), {}, key), output);
  if (worst.size() > kWorstKept) worst.pop_back();
}

// 0, 1, 2, 3 to 4, 5 to 8, and so on.
constexpr int BucketOf(int64_t ulps) { return ulps == 0 ? 0 : 1 + BitWidth(ulps - 1); }

struct OutputTally {
  int64_t equal = 0;
  int64_t telling = 0;
  int64_t matching_nans = 0;
  int64_t finite = 0;
  int64_t max_ulps = 0;
  double max_error = 0;
  double errors = 0;
  double squared_errors = 0;
  double squared_exact = 0;
  std::array<int64_t, kBuckets> counts = {};
  std::array<int64_t, kBuckets> toward_zero = {};
  std::vector<WorstOutput> worst;

  void Add(const OutputTally& other) {
    equal += other.equal;
    telling += other.telling;
    matching_nans += other.matching_nans;
    finite += other.finite;
    max_ulps = std::max(max_ulps, other.max_ulps);
    max_error = std::max(max_error, other.max_error);
    errors += other.errors;
    squared_errors += other.squared_errors;
    squared_exact += other.squared_exact;
    for (int i = 0; i < kBuckets; ++i) {
      counts[i] += other.counts[i];
      toward_zero[i] += other.toward_zero[i];
    }
    for (const WorstOutput& output : other.worst) KeepWorst(worst, output);
  }

  Drift ToDrift() const {
    const auto count = static_cast<double>(std::max<int64_t>(finite, 1));
    Drift drift = {max_error,
                   std::sqrt(squared_errors / count),
                   errors / count,
                   std::sqrt(squared_exact / count),
                   max_ulps,
                   equal,
                   {},
                   worst};
    for (int i = 0; i <= BucketOf(max_ulps); ++i) {
      const int64_t most = i == 0 ? 0 : int64_t{1} << (i - 1);
      drift.histogram.push_back({i < 2 ? most : most / 2 + 1, most, counts[i], toward_zero[i]});
    }
    return drift;
  }
};

}  // namespace fpemu::judge
