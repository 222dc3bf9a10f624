// A kernel's outputs beside their exact results, for the host and for CUDA device code.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>

#include "fpemu/emu/activation.h"

namespace fpemu {

// Any NaN matches any NaN.
constexpr bool SameOutput(const FloatFormat& format, uint32_t x, uint32_t y) {
  const uint32_t infinity = OverflowCode(format, false);
  const uint32_t magnitude = SignBit(format) - 1;
  return x == y || ((x & magnitude) > infinity && (y & magnitude) > infinity);
}

// Codes in the order of their values, with both zeros at 0.
constexpr int64_t RankOfCode(const FloatFormat& format, uint32_t code) {
  const int64_t magnitude = code & (SignBit(format) - 1);
  return (code & SignBit(format)) != 0 ? -magnitude : magnitude;
}

// The size of an error, by which the worst outputs are chosen. NaN counts as infinity.
constexpr double Badness(double got, double exact) {
  const double error = got < exact ? exact - got : got - exact;
  return error >= 0 ? error : std::numeric_limits<double>::infinity();
}

// Distances in codes are counted in buckets: 0, 1, 2, 3 to 4, 5 to 8, and so on.
inline constexpr int kUlpBuckets = 34;
constexpr int BucketOf(int64_t ulps) { return ulps == 0 ? 0 : 1 + BitWidth(ulps - 1); }

struct UlpCounts {
  std::array<int64_t, kUlpBuckets> all = {};
  std::array<int64_t, kUlpBuckets> toward_zero = {};
};

// One output. `exact` is its exact result before the cast.
struct Grade {
  constexpr Grade(const FloatFormat& format, Rounding rounding, uint32_t code, float exact)
      : got(IsF32(format) ? std::bit_cast<float>(code) : Decode(format, code)), exact(exact) {
    const uint32_t expected = Cast(format, exact, rounding);
    const uint32_t infinity = OverflowCode(format, false);
    const uint32_t size = code & (SignBit(format) - 1);
    const uint32_t expected_size = expected & (SignBit(format) - 1);
    const int64_t distance = RankOfCode(format, code) - RankOfCode(format, expected);
    ulps = distance < 0 ? -distance : distance;
    equal = SameOutput(format, code, expected);
    telling = expected_size != 0 && expected_size < infinity;
    finite = size < infinity && expected_size < infinity;
    matching_nan = equal && size > infinity;
    toward_zero = size < expected_size;
  }

  double got;
  double exact;
  int64_t ulps = 0;
  bool equal = false;
  bool telling = false;
  bool finite = false;  // both the output and its exact result, after the cast
  bool matching_nan = false;
  bool toward_zero = false;
};

// Of many outputs. The errors are those of the finite ones.
struct GradeSums {
  int64_t equal = 0;
  int64_t telling = 0;
  int64_t matching_nans = 0;
  int64_t finite = 0;
  int64_t max_ulps = 0;
  double max_error = 0;
  double errors = 0;
  double squared_errors = 0;
  double squared_exact = 0;

  constexpr void Add(const Grade& grade) {
    equal += grade.equal ? 1 : 0;
    telling += grade.telling ? 1 : 0;
    matching_nans += grade.matching_nan ? 1 : 0;
    if (!grade.finite) return;
    const double error = grade.got - grade.exact;
    ++finite;
    max_ulps = std::max(max_ulps, grade.ulps);
    max_error = std::max(max_error, std::max(error, -error));
    errors += error;
    squared_errors += error * error;
    squared_exact += grade.exact * grade.exact;
  }

  constexpr void Add(const GradeSums& other) {
    equal += other.equal;
    telling += other.telling;
    matching_nans += other.matching_nans;
    finite += other.finite;
    max_ulps = std::max(max_ulps, other.max_ulps);
    max_error = std::max(max_error, other.max_error);
    errors += other.errors;
    squared_errors += other.squared_errors;
    squared_exact += other.squared_exact;
  }
};

// How many of the outputs with the largest errors a report lists.
inline constexpr int kWorstKept = 8;

}  // namespace fpemu
