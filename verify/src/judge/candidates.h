// The arithmetics that a case leaves open, most likely first.
#pragma once

#include <vector>

#include "fpemu/verify/report.h"

namespace fpemu::judge {

struct Candidate {
  Plan plan;
  // Units that compute alike share one candidate. The first gives it its name.
  std::vector<Match> matches;

  const Arithmetic& arithmetic() const { return matches.front().arithmetic; }
};

// Every unit, widening and epilogue that `settings` allow, all on the path of `declared`. Ties go
// to the earlier: to the exact sum or the declared unit, then to `card`, then to units that take
// the operands as they are.
std::vector<Candidate> UnitCandidates(const Problem& problem, const Settings& settings,
                                      const Arithmetic& declared, const Unit* card = nullptr);

// The arithmetic of a report on another output, and then those that matched beside it. None if
// this problem cannot have that arithmetic.
std::vector<Candidate> CandidatesOf(const Problem& problem, const Report& report);

// The units again with every other form of the activation, if there is one and `settings` leave it
// open.
std::vector<Candidate> FormCandidates(const Problem& problem, const Settings& settings,
                                      const std::vector<Candidate>& units);

// The units again on every other path that `settings` allow.
std::vector<Candidate> PathCandidates(const Problem& problem, const Settings& settings,
                                      const std::vector<Candidate>& units);

// The slices after which FP8 kernels move a 13-bit sum into an f32 one.
inline constexpr int64_t kPromotion = 128;

// Whether the unit's sums keep fewer bits than f32 has.
bool HasShortSums(const Datapath& datapath);

// The values of k_slice worth trying, most likely first.
std::vector<int64_t> SliceLengths(int64_t k);

// K in up to 96 equal parts, rounded up to 8, as CUTLASS 2 splits it.
std::vector<int64_t> SplitLengths(int64_t k);

}  // namespace fpemu::judge
