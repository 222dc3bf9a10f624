#include "fpemu/verify/check.h"

#include <fmt/core.h>

#include <algorithm>

#include "fpemu/emu/groups.h"
#include "fpemu/emu/like.h"
#include "fpemu/ops/operation.h"
#include "layers/check.h"
#include "verify_group.h"

namespace fpemu {
namespace {

// One slip can show differently in each group, as where an index leads the first groups to other
// scales and the last ones to zeros. A later group's cause may then be only a symptom.
void RelateCauses(Result& result) {
  std::optional<std::pair<std::string, Cause>> first;
  for (Part& part : result.parts) {
    for (Cause& cause : std::get<Report>(part.report).causes) {
      if (!first && cause.confirmed && cause.operand) first = {part.name, cause};
      if (!first || first->first == part.name || cause.operand != first->second.operand ||
          cause.id == first->second.id) {
        continue;
      }
      cause.alternatives.push_back(first->second.id);
      cause.text +=
          fmt::format(" It may follow from the {} fault of {}.", first->second.id, first->first);
    }
  }
}

}  // namespace

const Part& Result::worst() const { return *std::ranges::max_element(parts, {}, &Part::verdict); }

Result Check(const Case& given, Engine& engine, const VerifyOptions& given_options) {
  const Case input = ApplyLike(given);
  const Op op = ops::OperationOf(input).op;
  VerifyOptions options = given_options;
  const auto parts_of = [&](const Case& plain,
                            const diagnosis::Siblings& siblings) -> std::vector<Part> {
    if (op == Op::kQuantize)
      return {{"quantize", CheckQuantizer(plain, options.progress, options.diagnose)}};
    if (ops::IsPlainProduct(plain))
      return {{"gemm", VerifyGroup(plain, siblings, engine, options)}};
    return layers::CheckLayer(plain, engine, options);
  };
  if (op != Op::kGemm || !IsGrouped(input)) return {Name(op), parts_of(input, {})};

  const std::vector<Case> groups = SplitGroups(input);
  Result result = {Name(op)};
  // The groups of a kernel share its fault, and a diagnosis of each would take long. The first bad
  // group gets every search, and so do the next two while those succeed.
  constexpr int kMostThorough = 3;
  constexpr int kMostDiagnosed = 8;
  int wrong = 0;
  bool thorough = true;
  for (int i = 0; i < std::ssize(groups); ++i) {
    if (IsEmptyGroup(groups[i])) continue;
    InGroup(i, [&] {
      result.parts.push_back(
          {fmt::format("group {}", i),
           parts_of(groups[i], {&input, groups, static_cast<size_t>(i), thorough}).front().report,
           i});
    });
    auto& report = std::get<Report>(result.parts.back().report);
    if (report.verdict != Verdict::kWrong || !given_options.diagnose) continue;
    if (!options.diagnose && report.causes.empty())
      report.warnings.push_back(
          fmt::format("Only the first {} bad groups are diagnosed.", kMostDiagnosed));
    thorough = ++wrong < kMostThorough && std::ranges::any_of(report.causes, &Cause::confirmed);
    options.diagnose = wrong < kMostDiagnosed;
  }
  RelateCauses(result);
  return result;
}

}  // namespace fpemu
