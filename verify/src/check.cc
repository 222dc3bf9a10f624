#include "fpemu/verify/check.h"

#include <fmt/core.h>

#include <algorithm>

#include "fpemu/emu/groups.h"
#include "fpemu/emu/like.h"
#include "fpemu/emu/resident.h"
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
    if (report.verdict == Verdict::kBitExact && std::ranges::none_of(precedents_, same)) {
      report.Complete();
      precedents_.push_back(report);
    }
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

Result CheckAsItLies(const Case& given, Engine& engine, const VerifyOptions& options) {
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

// What stays on the device is what only the engine has to read: the codes and block scales of the
// products' operands, and the output of a plain product.
Case WithSmallTensorsOnHost(Case input, Resident& resident) {
  const auto role_of = [](const std::string& name) {
    const std::optional<GroupedName> grouped = ParseGroupedName(name);
    return grouped ? grouped->role : name;
  };
  const bool is_moe = input.tensors.contains("w1");
  const bool is_plain =
      std::ranges::none_of(input.tensors,
                           [&](const auto& entry) {
                             const std::string role = role_of(entry.first);
                             return role == "x" ||
                                    (role == "out" && entry.second.item_bytes() == 1);
                           }) &&
      !input.settings.Has(key::kGateOrder);
  for (auto& [name, tensor] : input.tensors) {
    std::string role = role_of(name);
    if (role.starts_with("sf") && tensor.item_bytes() == 1) role.erase(0, 2);
    const bool stays =
        is_moe ? role == "w1" || role == "w2"
               : is_plain && (role == "b" || role == "b1" || role == "b2" || role == "out" ||
                              role == "acc" || (role == "a" && !input.settings.Has(key::kARecipe)));
    if (tensor.on_device && !stays) tensor = resident.ToHost(tensor);
  }
  return input;
}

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

void Result::Complete() {
  for (Part& part : parts) {
    if (Report* report = std::get_if<Report>(&part.report)) report->Complete();
  }
}

// A bit-exact output is judged where it lies. Any other needs the host's whole attention.
Result Check(const Case& given, Engine& engine, const VerifyOptions& options) {
  const auto on_device = [](const auto& entry) { return entry.second.on_device; };
  if (std::ranges::none_of(given.tensors, on_device)) return CheckAsItLies(given, engine, options);
  Resident* resident = engine.resident();
  if (resident == nullptr)
    Fail("the engine on {} cannot read tensors in a GPU's memory", engine.device());
  Case input = WithSmallTensorsOnHost(given, *resident);
  try {
    if (std::ranges::any_of(input.tensors, on_device)) return CheckAsItLies(input, engine, options);
  } catch (const NeedsHost&) {
    for (auto& [name, tensor] : input.tensors) {
      if (tensor.on_device) tensor = resident->ToHost(tensor);
    }
  }
  return CheckAsItLies(input, engine, options);
}

}  // namespace fpemu
