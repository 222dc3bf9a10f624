// The arithmetics that a case leaves open, most likely first.
#pragma once

#include <vector>

#include "fpemu/verify/report.h"

namespace fpemu {

struct Candidate {
  Plan plan;
  // Units that compute alike share one candidate. The first gives it its name.
  std::vector<Match> matches;

  const Arithmetic& arithmetic() const { return matches.front().arithmetic; }
};

// Every unit, widening and epilogue that `settings` allow, all on the path of `declared`.
std::vector<Candidate> UnitCandidates(const Problem& problem, const Settings& settings,
                                      const Arithmetic& declared);

// Those again on every other path that `settings` allow.
std::vector<Candidate> PathCandidates(const Problem& problem, const Settings& settings,
                                      const std::vector<Candidate>& units);

// The values of k_slice worth trying, most likely first.
std::vector<int64_t> SliceLengths(int64_t k);

// K in up to 96 equal parts, rounded up to 8, as CUTLASS 2 splits it.
std::vector<int64_t> SplitLengths(int64_t k);

}  // namespace fpemu
