// The inputs that a fuzzer tries: their shapes and values, and smaller ones for shrinking.
#pragma once

#include <array>
#include <vector>

#include "fpemu/emu/random.h"
#include "fpemu/verify/fuzz.h"
#include "probe/call_maker.h"

namespace fpemu::probe {

struct CodeRange {
  int first = 0;
  int count = 0;
};

// Values of a profile. Where there are ranges, one operand's scales come from the first and the
// other's from the second, so that their products stay within every output format. Some normal
// scales among the subnormal ones keep a flushed output from being all zero, which proves nothing.
struct Flavour {
  std::string_view name;
  std::string_view profile;
  std::array<CodeRange, 2> ue4m3 = {};
  std::array<CodeRange, 2> e8m0 = {};
};

inline constexpr Flavour kFlavours[] = {
    {"Gaussian values", "gaussian"},
    {"outliers", "outliers"},
    {"subnormal scales", "gaussian", {{{0, 12}, {0x38, 24}}}, {{{0, 4}, {246, 5}}}},
    {"extreme scales", "gaussian", {{{0x70, 15}, {0x08, 8}}}, {{{224, 8}, {20, 4}}}},
    {"widely spread scales and cancellation", "adversarial"},
};

struct Attempt {
  std::vector<Shape> sizes;  // each group's M, N, K and L
  const Flavour* flavour = kFlavours;
  uint64_t seed = 0;
  bool poisoned = false;
};

class FuzzPlan {
 public:
  FuzzPlan(const CallMaker& maker, const FuzzOptions& options, bool with_alpha);

  Attempt Draw(int trial) const;
  TensorMap Inputs(const Attempt& attempt, size_t group) const;
  // The attempt nearest to those inputs that the kernel and the options admit.
  Attempt Telling(Attempt attempt, const TellingInput& inputs) const;
  // Smaller attempts to try when shrinking a failure. Along each dimension, the smallest come
  // first.
  std::vector<Attempt> Smaller(const Attempt& attempt) const;

 private:
  int64_t DrawSize(int dimension, Random& random) const;

  const CallMaker& maker_;
  const FuzzOptions& options_;
  bool with_alpha_;
  FuzzOptions::Sizes multiples_;
};

}  // namespace fpemu::probe
