#include "fpemu/verify/groups.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "fpemu/emu/groups.h"
#include "fpemu/emu/like.h"

namespace fpemu {

const Report& GroupedReport::worst() const {
  return std::ranges::max_element(groups, {}, [](auto& group) { return group.second.verdict; })
      ->second;
}

GroupedReport VerifyGroups(const Case& input, Engine& engine, const VerifyOptions& options) {
  const std::vector<Case> groups = SplitGroups(ApplyLike(input));
  GroupedReport report;
  for (int i = 0; i < std::ssize(groups); ++i) {
    if (!IsEmptyGroup(groups[i]))
      InGroup(i, [&] { report.groups[i] = Verify(groups[i], engine, options); });
  }
  return report;
}

std::string ToText(const GroupedReport& report) {
  const Verdict verdict = report.worst().verdict;
  std::string text = fmt::format(
      "{}: {} of {} groups\n", Name(verdict),
      std::ranges::count(report.groups, verdict, [](auto& group) { return group.second.verdict; }),
      report.groups.size());
  for (const auto& [number, group] : report.groups) {
    text += fmt::format("group {} ({}x{}x{}) is ", number, group.m, group.n, group.k);
    const bool brief = group.verdict == Verdict::kBitExact && group.warnings.empty();
    text += brief ? fmt::format("bit-exact: {}\n", Describe(group.arithmetic.arithmetic))
                  : ToText(group);
  }
  return text;
}

std::string ToJson(const GroupedReport& report) {
  using Json = nlohmann::ordered_json;
  constexpr const char* kCounts[] = {"outputs", "telling", "bit_equal", "out_of_bound"};
  constexpr const char* kLists[] = {"causes", "findings", "warnings"};
  Json whole = Json::parse(ToJson(report.worst()));
  for (const char* key : kCounts) whole[key] = 0;
  for (const char* key : kLists) whole[key] = Json::array();
  for (const auto& [number, group] : report.groups) {
    Json own = Json::parse(ToJson(group));
    own["group"] = number;
    for (const char* key : kCounts)
      whole[key] = whole[key].get<int64_t>() + own[key].get<int64_t>();
    for (const char* key : kLists) {
      for (Json item : own[key]) {
        if (item.is_string()) {
          item = fmt::format("group {}: {}", number, item.get<std::string>());
        } else {
          item["group"] = number;
        }
        whole[key].push_back(item);
      }
    }
    whole["groups"].push_back(own);
  }
  return whole.dump(2) + "\n";
}

}  // namespace fpemu
