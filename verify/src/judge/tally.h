// Statistics of the errors of some outputs, which add up to a report's Drift.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "fpemu/emu/grade.h"
#include "fpemu/verify/report.h"

namespace fpemu::judge {

// Keeps the few outputs with the largest errors, NaN and infinity first.
inline void KeepWorst(std::vector<WorstOutput>& worst, const WorstOutput& output) {
  const auto key = [](const WorstOutput& x) { return std::pair(-Badness(x.got, x.exact), x.at); };
  worst.insert(std::ranges::upper_bound(worst, key(output), {}, key), output);
  if (std::ssize(worst) > kWorstKept) worst.pop_back();
}

struct OutputTally : GradeSums {
  UlpCounts ulps;
  std::vector<WorstOutput> worst;

  void Add(const Grade& grade) {
    GradeSums::Add(grade);
    if (!grade.finite) return;
    ++ulps.all[BucketOf(grade.ulps)];
    ulps.toward_zero[BucketOf(grade.ulps)] += grade.toward_zero ? 1 : 0;
  }

  void Add(const OutputTally& other) {
    GradeSums::Add(other);
    for (int i = 0; i < kUlpBuckets; ++i) {
      ulps.all[i] += other.ulps.all[i];
      ulps.toward_zero[i] += other.ulps.toward_zero[i];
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
      drift.histogram.push_back(
          {i < 2 ? most : most / 2 + 1, most, ulps.all[i], ulps.toward_zero[i]});
    }
    return drift;
  }
};

}  // namespace fpemu::judge
