#pragma once

#include <cstdint>

namespace fpemu {

// SplitMix64. The standard library's distributions differ between implementations.
class Random {
 public:
  Random(uint64_t seed, uint64_t stream) : state_(seed) {
    state_ = Next() ^ stream;
    state_ = Next();
  }

  uint64_t Next() {
    uint64_t z = state_ += 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
  }
  int Below(int limit) { return static_cast<int>((Next() >> 32) * limit >> 32); }
  double Uniform() { return static_cast<double>(Next() >> 11) * 0x1p-53; }
  // The sum of twelve uniform numbers, which needs no library function.
  double Normal() {
    int64_t sum = 0;
    for (int i = 0; i < 3; ++i) {
      const uint64_t bits = Next();
      for (int shift = 0; shift < 64; shift += 16)
        sum += static_cast<int64_t>(bits >> shift & 0xFFFF);
    }
    return static_cast<double>(sum - 6 * 0xFFFF) * 0x1p-16;
  }

 private:
  uint64_t state_;
};

}  // namespace fpemu
