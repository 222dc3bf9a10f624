// Samples of indices.
#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

namespace fpemu {

// Up to `count` of `indices`, spread over the whole list.
inline std::vector<int64_t> Spread(const std::vector<int64_t>& indices, int64_t count) {
  if (std::ssize(indices) <= count) return indices;
  std::vector<int64_t> picks;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t first = std::ssize(indices) * i / count;
    const int64_t length = std::ssize(indices) * (i + 1) / count - first;
    picks.push_back(indices[first + i * 7 % length]);
  }
  return picks;
}

inline std::vector<int64_t> Indices(int64_t count) {
  std::vector<int64_t> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

}  // namespace fpemu
