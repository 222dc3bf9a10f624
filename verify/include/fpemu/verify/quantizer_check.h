// Checks a quantizer: which recipe and layout turn `x` into a kernel's `x_codes` and `x_scale`?
#pragma once

#include <string>
#include <vector>

#include "fpemu/emu/problem.h"
#include "fpemu/formats/progress.h"
#include "fpemu/verify/report.h"

namespace fpemu {

// A block beside what the closest recipe makes of it. Codes are one to an element.
struct UnexplainedBlock {
  int64_t row = 0;  // counted over all batches
  int64_t block = 0;
  std::vector<float> x;
  int scale = 0;
  int expected_scale = 0;
  std::vector<int> codes;
  std::vector<int> expected_codes;
};

struct QuantizerReport {
  // `rounding` means declared stochastic rounding, or float scales that no known formula gives in
  // their last bits. Stochastic rounding that is not declared is `lossy`.
  Verdict verdict = Verdict::kWrong;
  std::string format;
  // Every recipe that reproduces the bytes. If none does, the fields below describe `closest`.
  std::vector<std::string> recipes;
  std::string closest;
  std::vector<std::string> data_layouts;  // every layout that gives the same bytes; none if unclear
  std::vector<std::string> scale_layouts;
  int64_t blocks = 0;
  int64_t open_blocks = 0;         // differ where the library leaves the bytes undefined
  int64_t near_tie_blocks = 0;     // differ only as that verdict allows
  int64_t differing_blocks = 0;    // differ otherwise
  int64_t unexplained_blocks = 0;  // differing blocks that no other recipe explains either
  // NaN scales in the padding along K. A kernel multiplies them by zeros, so one makes it `wrong`.
  int64_t nan_padding = 0;
  std::vector<UnexplainedBlock> examples;
  std::vector<std::string> notes;
  std::vector<Cause> causes;
  std::vector<Finding> findings;

  bool Passes(Verdict required = Verdict::kRounding) const { return verdict <= required; }
};

// The kernel's global scale may be given as `x_scale_2`, `x_global_scale` or `x_amax`: one number,
// or one for each row or each matrix. The setting `a_recipe` admits that recipe only, and
// `a_layout` and `sfa_layout` those layouts only.
QuantizerReport CheckQuantizer(const Case& input, const Progress& progress = {},
                               bool diagnose = true);

std::string ToText(const QuantizerReport& report);
std::string ToJson(const QuantizerReport& report);

}  // namespace fpemu
