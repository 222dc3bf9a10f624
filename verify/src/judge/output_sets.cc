#include "judge/output_sets.h"

#include <algorithm>
#include <bit>
#include <cmath>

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

int64_t CountOf(const OutputSet& set) { return CountBits(set); }

std::vector<int64_t> IndicesAt(const OutputSet& set, std::vector<int64_t> ranks, bool within) {
  if (set.empty()) return ranks;
  size_t word = 0;
  int64_t passed = 0;
  for (int64_t& rank : ranks) {
    for (const size_t leap : {256, 1}) {
      for (; word + leap <= set.size(); word += leap) {
        const int64_t members = CountBits({&set[word], leap});
        const int64_t wanted = within ? members : 32 * static_cast<int64_t>(leap) - members;
        if (passed + wanted > rank) break;
        passed += wanted;
      }
    }
    uint32_t bits = within ? set[word] : ~set[word];
    for (int64_t i = passed; i < rank; ++i) bits &= bits - 1;
    rank = 32 * static_cast<int64_t>(word) + std::countr_zero(bits);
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
