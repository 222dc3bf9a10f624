// Which faults a test would let through, given its inputs and its tolerance.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fpemu/emu/engine.h"
#include "fpemu/emu/generate.h"

namespace fpemu {

// A test passes if |got - right| <= atol + rtol * |right| for every output or, where `cosine` is
// set, if the cosine similarity of the two outputs is at least that.
struct Tolerance {
  double rtol = 0;
  double atol = 0;
  std::optional<double> cosine;
};

// From a test's own arguments. Fails unless they are rtol and atol, or else a cosine, and in range.
Tolerance ToleranceOf(std::optional<double> rtol, std::optional<double> atol,
                      std::optional<double> cosine);

struct UnnoticedFault {
  std::string id;  // a cause id
  std::optional<std::string> operand;
  std::string text;
  int64_t changed = 0;  // outputs whose bits it changes; with none, no check could see it
  double max_error = 0;
  // The profiles of Generate whose inputs make the same test fail.
  std::vector<std::string> exposed_by;
};

struct AuditReport {
  Tolerance tolerance;
  int64_t outputs = 0;
  int64_t tried = 0;
  std::vector<UnnoticedFault> unnoticed;
  // The generated inputs, of the case's shape, that expose the most unnoticed faults, if any do.
  std::optional<GenerateOptions> better_inputs;
  bool tries_inputs = true;  // only the audit of a plain product looks for those
  bool has_sources = false;
  // Set if the test compares with the product of `a_source` and `b_source`: a right kernel's
  // cosine. With rtol and atol, it is not set if a right kernel would fail that comparison.
  std::optional<double> cosine_with_sources;
};

// The case needs no `out`, but takes the output's dtype from it.
AuditReport Audit(const Case& input, const Tolerance& tolerance, Engine& engine,
                  const Progress& progress = {});

// The inputs that an audit offers, with the case's own alphas and bias.
Case BetterInputs(const Case& input, const GenerateOptions& options);

std::string ToText(const AuditReport& report);
std::string ToJson(const AuditReport& report);

}  // namespace fpemu
