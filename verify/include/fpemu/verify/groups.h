// Judging a grouped GEMM: one report for each group, and the worst verdict for the whole.
#pragma once

#include <map>
#include <string>

#include "fpemu/verify/verify.h"

namespace fpemu {

struct GroupedReport {
  std::map<int, Report> groups;  // those that have rows

  // The first of the groups with the worst verdict.
  const Report& worst() const;
  bool Passes(Verdict required = Verdict::kRounding) const { return worst().Passes(required); }
};

GroupedReport VerifyGroups(const Case& input, Engine& engine, const VerifyOptions& options = {});

// A line for each group that passes, and the whole report for the others.
std::string ToText(const GroupedReport& report);
// The worst group's object, with the counts, causes and findings of all, and their own objects
// under `groups`. Each of those has its number under `group`.
std::string ToJson(const GroupedReport& report);
// A table of the groups, and the reports of those with the worst verdict.
std::string ToHtml(const GroupedReport& report, std::string_view command = {});
std::string ToHtmlFragment(const GroupedReport& report, std::string_view command = {});

}  // namespace fpemu
