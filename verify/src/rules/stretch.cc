#include "rules/stretch.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "rules/rule.h"

namespace fpemu::rules {
namespace {

Stretch Priced(int64_t first, int64_t end, int64_t period, int64_t size) {
  constexpr double kConfinedBits = 4;
  constexpr double kBoundaryBits = 2;
  constexpr double kTileBits = 0.5;
  const int64_t length = period != 0 ? period : size;
  // A loop's last tile starts at a round number, or at a round distance from the end.
  const auto boundary = [&](int64_t at) {
    return at % length == 0 ? 0 : kBoundaryBits + std::min(BitsOf(at), 1 + BitsOf(length - at));
  };
  // One whole tile is told by its start alone.
  const bool is_tile = first > 0 && end < length && first % (end - first) == 0 &&
                       std::has_single_bit<uint64_t>(end - first);
  return {first, end, period,
          kConfinedBits + boundary(first) + (is_tile ? kTileBits : boundary(end)) +
              (period != 0 ? kBoundaryBits + BitsOf(period) : 0)};
}

// The range with the largest sum, and that sum after the range's cost.
std::pair<Stretch, double> BestRange(std::span<const double> gains, int64_t period, int64_t size) {
  const auto length = std::ssize(gains);
  int64_t first = 0;
  int64_t end = 0;
  double best = 0;
  double sum = 0;
  for (int64_t start = 0, i = 0; i < length; ++i) {
    if (sum <= 0) std::tie(start, sum) = std::pair(i, 0.0);
    sum += gains[i];
    if (sum > best) std::tie(first, end, best) = std::tuple(start, i + 1, sum);
  }
  // Indices that say nothing leave room for rounder boundaries.
  const auto bits = [&](int64_t from, int64_t to) { return Priced(from, to, period, size).bits; };
  for (int64_t from = first - 1; from >= 0 && gains[from] == 0; --from) {
    if (bits(from, end) < bits(first, end)) first = from;
  }
  for (int64_t to = end + 1; to <= length && gains[to - 1] == 0; ++to) {
    if (bits(first, to) < bits(first, end)) end = to;
  }
  return {Priced(first, end, period, size), best - bits(first, end)};
}

}  // namespace

Stretch Stretch::Times(int64_t factor) const {
  return whole() ? *this : Stretch{first * factor, end * factor, period * factor, bits};
}

std::string Stretch::Words(std::string_view one, std::string_view many, int64_t size) const {
  const int64_t last = std::min(end, size) - 1;
  const std::string range =
      first == last ? std::to_string(first) : fmt::format("{}-{}", first, last);
  if (period != 0) return fmt::format("{} {} modulo {}", many, range, period);
  return fmt::format("{} {}", first == last ? one : many, range);
}

std::vector<Stretch> LikelyStretches(int64_t size) {
  constexpr int64_t kMostBoundaries = 64;  // between which every range is listed
  std::set<std::tuple<int64_t, int64_t, int64_t>> all;
  const auto coarse = static_cast<int64_t>(std::bit_ceil<uint64_t>(CeilDiv(size, kMostBoundaries)));
  for (int64_t first = 0; first < size; ++first) {
    if (first > 0) all.insert({{0, 0, first}, {0, first, size}});
    for (int64_t tile = 1; first % tile == 0 && first + tile < size; tile *= 2)
      all.insert({0, first, first + tile});
    for (int64_t end = first + coarse; first % coarse == 0 && end < size; end += coarse)
      all.insert({0, first, end});
  }
  // The first or last part of each tile, or of each split of the axis.
  for (int64_t period = 2; period < size; ++period) {
    if (!std::has_single_bit<uint64_t>(period) && 2 * period != size && 4 * period != size)
      continue;
    for (int64_t part = 1; part < period; part *= 2)
      all.insert({{period, 0, part}, {period, period - part, period}, {period, part, period}});
  }
  std::vector<Stretch> stretches;
  stretches.reserve(all.size());
  for (const auto& [period, first, end] : all)
    stretches.push_back(Priced(first, end, period, size));
  std::ranges::stable_sort(stretches, {}, &Stretch::bits);
  return stretches;
}

Stretch BestStretch(std::span<const double> gains) {
  constexpr int64_t kLongestPeriod = 512;
  const auto size = std::ssize(gains);
  std::pair<Stretch, double> best = {{}, std::accumulate(gains.begin(), gains.end(), 0.0)};
  const auto consider = [&](const std::pair<Stretch, double>& other) {
    if (other.second > best.second && other.first.end > other.first.first) best = other;
  };
  consider(BestRange(gains, 0, size));
  for (int64_t period = 2; period <= std::min(size - 1, kLongestPeriod); ++period) {
    std::vector<double> folded(period);
    for (int64_t i = 0; i < size; ++i) folded[i % period] += gains[i];
    consider(BestRange(folded, period, size));
  }
  return best.first;
}

}  // namespace fpemu::rules
