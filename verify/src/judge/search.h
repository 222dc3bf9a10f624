// Finding the arithmetic behind an output.
#pragma once

#include <vector>

#include "judge/comparison.h"

namespace fpemu::judge {

struct SearchResult {
  Match best;
  int64_t misses = 0;  // outputs that it does not reproduce; the others are marked kReproduced
  // It reproduces every output, and enough of them tell it from simpler arithmetics.
  bool proven = false;
  std::vector<Match> also_match;
};

// Tries what `settings` leave open of the arithmetic `declared`.
SearchResult Search(Comparison& comparison, const Settings& settings, const Arithmetic& declared);

}  // namespace fpemu::judge
