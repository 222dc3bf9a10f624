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

// One kernel wrote all the groups, so each check builds on those before it.
class GroupChecker {
 public:
  GroupChecker(const Case& whole, Engine& engine, const VerifyOptions& options)
      : whole_(whole), groups_(SplitGroups(whole)), engine_(engine), options_(options) {}

  std::vector<Part> Run() {
    std::vector<Part> parts;
    for (int i = 0; i < std::ssize(groups_); ++i) {
      if (IsEmptyGroup(groups_[i])) continue;
      InGroup(i, [&] { parts.push_back({fmt::format("group {}", i), CheckGroup(i), i}); });
    }
    return parts;
  }

 private:
  // A diagnosis of each group would take long. The first bad group gets every search, and so do the
  // next two while those succeed.
  static constexpr int kMostThorough = 3;
  static constexpr int kMostDiagnosed = 8;

  Report CheckGroup(size_t i) {
    VerifyOptions options = options_;
    options.diagnose &= wrong_ < kMostDiagnosed;
    const bool thorough = wrong_ == 0 || (wrong_ < kMostThorough && cause_);
    Report report =
        ops::IsPlainProduct(groups_[i])
            ? VerifyGroup(groups_[i], {&whole_, groups_, i, thorough, cause_},
                          {.precedents = precedents_, .brief = wrong_ > 0}, engine_, options)
            : std::get<Report>(layers::CheckLayer(groups_[i], engine_, options).front().report);
    const auto same = [&](const Report& own) {
      return own.arithmetic.arithmetic == report.arithmetic.arithmetic;
    };
    if (report.verdict == Verdict::kBitExact && std::ranges::none_of(precedents_, same))
      precedents_.push_back(report);
    if (report.verdict != Verdict::kWrong) return report;
    ++wrong_;
    if (options_.diagnose && !options.diagnose && report.causes.empty())
      report.warnings.push_back(
          fmt::format("Only the first {} bad groups are diagnosed.", kMostDiagnosed));
    const auto confirmed = std::ranges::find_if(report.causes, &Cause::confirmed);
    cause_ = confirmed == report.causes.end() ? std::nullopt : std::optional(*confirmed);
    return report;
  }

  const Case& whole_;
  std::vector<Case> groups_;
  Engine& engine_;
  const VerifyOptions& options_;
  std::vector<Report> precedents_;
  int wrong_ = 0;
  std::optional<Cause> cause_;  // confirmed in the last bad group
};

}  // namespace

const Part& Result::worst() const { return *std::ranges::max_element(parts, {}, &Part::verdict); }

std::vector<std::string> Result::warnings() const {
  const Report* report = std::get_if<Report>(&worst().report);
  if (!worst().group) return report != nullptr ? report->warnings : std::vector<std::string>();
  std::vector<std::string> all;
  for (const Part& part : parts) {
    for (const std::string& warning : std::get<Report>(part.report).warnings)
      all.push_back(fmt::format("{}: {}", part.name, warning));
  }
  return all;
}

Result Check(const Case& given, Engine& engine, const VerifyOptions& options) {
  const Case input = ApplyLike(given);
  const Op op = ops::OperationOf(input).op;
  Result result = {Name(op)};
  if (op == Op::kQuantize) {
    result.parts = {{"quantize", CheckQuantizer(input, options.progress, options.diagnose)}};
  } else if (op == Op::kGemm && IsGrouped(input)) {
    result.parts = GroupChecker(input, engine, options).Run();
    RelateCauses(result);
  } else if (ops::IsPlainProduct(input)) {
    result.parts = {{"gemm", VerifyGroup(input, {}, {}, engine, options)}};
  } else {
    result.parts = layers::CheckLayer(input, engine, options);
  }
  return result;
}

}  // namespace fpemu
