// The parts of a quantizer's diagnosis.
#pragma once

#include "quantizer/diagnosis/dump.h"

namespace fpemu::quantizer {

// One value in so many bad items is no accident.
inline constexpr int64_t kFewestBlank = 4;

// What a kernel did to the scales, or to the codes.
struct Verdicts {
  std::vector<Cause> causes;
  std::vector<Finding> findings;
  bool right = false;
  // For the scales: they lie where they belong, and are these times the right ones.
  std::optional<double> factor;
  bool is_a_gain = false;  // the cause is a mere factor
};

Verdicts JudgeScales(const Dump& dump);
Verdicts JudgeCodes(const Dump& dump, const Verdicts& scales);
bool CodesAreRight(const Dump& dump, const Verdicts& scales);
// For a kernel that quantizes rightly, but reads other elements. The codes' signs show which.
std::optional<Verdicts> MisreadSource(const Dump& dump);

// A rule for the values of the `bad` scales, which lie in `zone`.
std::optional<Verdicts> FitScaleLaw(const Dump& dump, const rules::Zone& zone,
                                    const std::vector<char>& bad);

// How codes follow from their elements. `divisors` are what each block's should be divided by, and
// `blocks` are those that the fault may have struck.
struct CodeEvidence {
  const Dump& dump;
  const std::vector<double>& divisors;
  std::vector<int64_t> blocks;
};
// For codes that are rightly rounded, but under other divisors. `factor` is that of the scales.
std::optional<Verdicts> FitDivisors(const CodeEvidence& evidence, double factor);
// For codes that are another function of the scaled element: one with a name, or any.
std::optional<Cause> FitRounding(const CodeEvidence& evidence);
std::optional<Cause> FitAnyRounding(const CodeEvidence& evidence);

// A wrong store is likelier than a wrong load, and where both fit they are each other's inverse.
std::optional<rules::Trace> Traced(const rules::Site& site, const rules::Match& match,
                                   const std::function<uint64_t(int64_t address)>& bits_at);
Verdicts Misplaced(const std::string& id, const std::string& tensor, std::string_view items,
                   const rules::Trace& trace);
Cause Unwritten(const std::string& tensor, bool confirmed, const std::string& text);
// " in rows 32-63", or nothing for all items.
std::string Where(const rules::Zone& zone, const rules::Site& site);
std::string RecipeNames(const std::vector<const Recipe*>& recipes);

}  // namespace fpemu::quantizer
