// Finding the arithmetic behind an output.
#pragma once

#include <optional>
#include <vector>

#include "judge/comparison.h"

namespace fpemu {

struct SearchResult {
  Match best;
  int64_t misses = 0;  // outputs that it does not reproduce; the others are marked kReproduced
  // It reproduces every output, and enough of them tell it from simpler arithmetics.
  bool proven = false;
  std::vector<Match> also_match;

  void CopyTo(Report& report) const {
    report.arithmetic = best;
    report.also_match = also_match;
    report.bit_equal = report.outputs - misses;
  }
};

// Tries what `settings` leave open of the arithmetic `declared`.
SearchResult Search(Comparison& comparison, const Settings& settings, const Arithmetic& declared);
// The same, but with nothing in place of the nearest miss.
std::optional<SearchResult> SearchForMatch(Comparison& comparison, const Settings& settings,
                                           const Arithmetic& declared);

}  // namespace fpemu
