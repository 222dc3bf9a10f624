#include "judge/lost_bits.h"

#include <algorithm>

#include "fpemu/formats/error.h"
#include "fpemu/verify/verify.h"
#include "judge/search.h"
#include "text.h"

namespace fpemu {

bool FindHalfAccumulator(const Case& input, Comparison& comparison, Report& report) {
  constexpr int64_t kLeastTelling = 8;
  Case half = input;
  half.settings.Set("acc_dtype", "f16")
      .Set("k_slice", input.settings.Get("k_slice").value_or("none"));
  const Arithmetic arithmetic = ArithmeticOf(half);
  if (input.settings.Has("acc_dtype") || ArithmeticOf(input).accumulator == kF16 ||
      comparison.inexact() < kLeastTelling || !TryPlan(comparison.problem(), arithmetic)) {
    return false;
  }
  const std::optional<SearchResult> found = SearchForMatch(comparison, half.settings, arithmetic);
  if (!found || !found->proven || found->best.arithmetic.unit == &Units().front()) return false;
  found->CopyTo(report);
  report.causes.push_back(
      {.id = "narrow-partials",
       .confirmed = true,
       .text = fmt::format("The matrix unit accumulates in f16. That reproduces all {} outputs.",
                           Grouped(report.outputs)),
       .fix = "Use the instruction's f32 accumulator.",
       .flags = "--acc-dtype f16"});
  return true;
}

bool FindWidenedOutput(const Case& input, Engine& engine, Report& report) {
  if (report.out_format != kF32 || input.settings.Has("out_dtype")) return false;
  for (const FloatFormat& format : {kBf16, kF16}) {
    const auto has = [&](const WorstOutput& x) {
      return Decode(format, Encode(format, x.got)) == x.got;
    };
    if (!std::ranges::all_of(report.drift.worst, has)) continue;
    Report narrow;
    try {
      narrow = Verify({input.tensors, Settings(input.settings).Set("out_dtype", format.name)},
                      engine, {.diagnose = false});
    } catch (const Error&) {
      continue;  // some other output has more bits
    }
    if (!narrow.Passes()) continue;
    report.causes.push_back({.id = "output-rounding",
                             .operand = "out",
                             .confirmed = true,
                             .text = fmt::format("The output is f32, but was rounded to {0} on the "
                                                 "way. As {0}, all {1} outputs are right.",
                                                 format.name, Grouped(report.outputs)),
                             .fix = "Write the f32 sums without a 16-bit step.",
                             .flags = fmt::format("--out-dtype {}", format.name)});
    if (!input.tensors.contains("alpha")) report.causes.back().alternatives = {"narrow-partials"};
    return true;
  }
  return false;
}

}  // namespace fpemu
