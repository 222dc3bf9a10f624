// The one entry for judging a case, whatever its operation.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "fpemu/verify/quantizer_check.h"
#include "fpemu/verify/verify.h"

namespace fpemu {

// What has a verdict of its own: a stage of the operation, or one group of a grouped GEMM.
struct Part {
  std::string name;  // the operation's, or such as "group 2", "h" or "residual"
  std::variant<Report, QuantizerReport> report;
  std::optional<int> group;

  Verdict verdict() const {
    return std::visit([](const auto& own) { return own.verdict; }, report);
  }
};

struct Result {
  std::string op;           // as the setting `op` has it
  std::vector<Part> parts;  // never empty; a group with no rows is no part

  // The first of the parts with the worst verdict.
  const Part& worst() const;
  // Those of the worst part, or of every group under the group's name.
  std::vector<std::string> warnings() const;
  // See VerifyOptions::defer.
  void Complete();
  Verdict verdict() const { return worst().verdict(); }
  bool Passes(Verdict required = Verdict::kRounding) const { return verdict() <= required; }
};

// The case's tensors say which operation it is. Fails if the case cannot be used, or cannot tell
// a right kernel from a wrong one. Tensors may be `on_device` if the engine is that device's.
Result Check(const Case& input, Engine& engine, const VerifyOptions& options = {});

// For groups: a line for each group that is bit-exact, and the whole report for the others.
std::string ToText(const Result& result);
// For groups: the worst group's object, with the counts, causes and findings of all the groups,
// and their own objects under `groups`.
std::string ToJson(const Result& result);
// A whole page that needs no network and no scripts. `command` reproduces the result, and is left
// out if empty. For groups: a table of them, and the reports of those with the worst verdict.
std::string ToHtml(const Result& result, std::string_view command = {});
// One <div> for a notebook or another page. Its styles reach nothing outside it.
std::string ToHtmlFragment(const Result& result, std::string_view command = {});

}  // namespace fpemu
