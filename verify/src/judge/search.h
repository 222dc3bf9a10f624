// Finding the arithmetic behind an output.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "judge/sample.h"

namespace fpemu::judge {

struct SearchResult {
  Match best;
  int64_t misses = 0;  // outputs that it does not reproduce; the others are marked kReproduced
  // It reproduces every output, and enough of them tell it from simpler arithmetics.
  bool proven = false;
  // The others that no sampled output tells from it. It takes time, and uses the sample.
  std::function<std::vector<Match>()> also_match = [] { return std::vector<Match>(); };
  std::shared_ptr<const Sample> sample;
};

struct SearchOptions {
  // The reports on other outputs of the same kernel that are bit-exact. Their arithmetics are tried
  // first, and need no further evidence.
  std::span<const Report> precedents;
  // The kernel has failed already, so a long K is not worth its rare splits.
  bool brief = false;
};

// Tries what `settings` leave open of the arithmetic `declared`.
SearchResult Search(Comparison& comparison, const Settings& settings, const Arithmetic& declared,
                    const SearchOptions& options);

}  // namespace fpemu::judge
