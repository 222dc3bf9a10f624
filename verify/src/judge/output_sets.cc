#include "judge/output_sets.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "fpemu/formats/parallel.h"

namespace fpemu::judge {

std::vector<int64_t> SpreadRanks(int64_t available, int64_t count) {
  std::vector<int64_t> ranks(std::min(count, available));
  for (int64_t i = 0; i < std::ssize(ranks); ++i) {
    // One from each stretch, at an irregular place in it, so that no column is favoured.
    const int64_t start = available * i / std::ssize(ranks);
    const int64_t length = available * (i + 1) / std::ssize(ranks) - start;
    ranks[i] =
        start + static_cast<int64_t>(std::fmod(0.6180339887 * (i + 1) * (i + 2), 1) * length);
  }
  return ranks;
}

namespace {

// Without -mpopcnt, std::popcount is a call for each word. The compiler vectorizes this.
int64_t CountBits(std::span<const uint32_t> words) {
  int64_t count = 0;
  for (uint32_t word : words) {
    word -= word >> 1 & 0x55555555;
    word = (word & 0x33333333) + (word >> 2 & 0x33333333);
    word = (word + (word >> 4)) & 0x0F0F0F0F;
    word += word >> 8;
    count += (word + (word >> 16)) & 0x3F;
  }
  return count;
}

}  // namespace

std::vector<int64_t> IndicesAt(const OutputSet& set, std::vector<int64_t> ranks, bool within) {
  if (set.empty() || ranks.empty()) return ranks;
  constexpr int64_t kStretch = 128;  // words
  const auto wanted_in = [&](int64_t first, int64_t words) {
    const int64_t members = CountBits(std::span(set).subspan(first, words));
    return within ? members : 32 * words - members;
  };
  // How many are wanted before each stretch.
  std::vector<int64_t> starts(1 + std::ssize(set) / kStretch);
  ParallelRuns(std::ssize(starts) - 1, 512, [&](int64_t first, int64_t end, int /*thread*/) {
    for (int64_t i = first; i < end; ++i) starts[i + 1] = wanted_in(i * kStretch, kStretch);
  });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int64_t& rank : ranks) {
    const int64_t stretch = std::ranges::upper_bound(starts, rank) - starts.begin() - 1;
    int64_t word = stretch * kStretch;
    int64_t left = rank - starts[stretch];
    for (; wanted_in(word, 1) <= left; ++word) left -= wanted_in(word, 1);
    uint32_t bits = within ? set[word] : ~set[word];
    for (; left > 0; --left) bits &= bits - 1;
    rank = 32 * word + std::countr_zero(bits);
  }
  return ranks;
}

std::vector<int64_t> FirstOf(const OutputSet& set, int64_t most) {
  std::vector<int64_t> indices;
  for (int64_t word = 0; word < std::ssize(set) && std::ssize(indices) < most; ++word) {
    for (uint32_t bits = set[word]; bits != 0 && std::ssize(indices) < most; bits &= bits - 1)
      indices.push_back(32 * word + std::countr_zero(bits));
  }
  return indices;
}

}  // namespace fpemu::judge
