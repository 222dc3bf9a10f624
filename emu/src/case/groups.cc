#include "fpemu/emu/groups.h"

#include <algorithm>
#include <charconv>

#include "case/fit.h"
#include "case/stack.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/layout.h"

namespace fpemu {
namespace {

std::optional<int> GroupNumber(std::string_view text) {
  int number = -1;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  return end == text.data() + text.size() && number >= 0 ? std::optional(number) : std::nullopt;
}

// Whether a vector with one number for each group would also broadcast along N in all of them.
bool CouldRunAlongN(const std::vector<Case>& groups) {
  return std::ranges::all_of(groups, [&](const Case& group) {
    const auto out = group.tensors.find("out");
    return out != group.tensors.end() && out->second.rank() > 0 &&
           out->second.shape.back() == std::ssize(groups);
  });
}

Tensor ItemOf(Tensor vector, int64_t index) {
  vector.data += index * vector.strides[0] * vector.item_bytes();
  vector.shape = vector.strides = {};
  return vector;
}

Tensor EmptyOutput(const Case& group, DType dtype) {
  if (group.tensors.contains("out")) return NewTensor(dtype, group.tensors.at("out").shape).tensor;
  const std::string name = cases::BranchNames(group).front();
  if (!group.tensors.contains(name)) FailMissingTensor(group, name);
  const Shape b = cases::BatchFirst(group, group.tensors.at(name)).shape;
  if (b.size() < 2) Fail("it has no rows, and N does not follow from \"{}\". Add \"out\".", name);
  const int64_t n = group.settings.Get(key::kN).value_or(
      b.end()[group.settings.LayoutOf(key::kBLayout).name == "transposed" ? -1 : -2]);
  Shape shape = {0, n};
  if (b.size() == 3)
    shape.insert(
        group.settings.Get(key::kBatchAxis) == BatchAxis::kLast ? shape.end() : shape.begin(),
        b[0]);
  return NewTensor(dtype, shape).tensor;
}

// A kernel's output need not fit the dtype asked for.
Case WithBlankOutput(Case input) {
  const std::optional<FloatFormat> format = input.settings.Get(key::kOutDtype);
  const auto out = input.tensors.find("out");
  if (format && out != input.tensors.end() && out->second.dtype != DTypeOf(*format))
    out->second = NewTensor(DTypeOf(*format), out->second.shape).tensor;
  return input;
}

}  // namespace

std::optional<GroupedName> ParseGroupedName(std::string_view name) {
  const size_t dot = name.find('.');
  if (dot == std::string_view::npos) return std::nullopt;
  const std::string_view front = name.substr(0, dot);
  const std::string_view back = name.substr(dot + 1);
  if (const auto group = GroupNumber(front)) return GroupedName{*group, std::string(back)};
  if (const auto group = GroupNumber(back)) return GroupedName{*group, std::string(front)};
  return std::nullopt;
}

bool IsGrouped(const Case& input) {
  return IsStacked(input) || std::ranges::any_of(input.tensors, [](const auto& entry) {
           const std::optional<GroupedName> name = ParseGroupedName(entry.first);
           return name && (name->role == "a" || name->role == "b" || name->role == "b1");
         });
}

std::vector<Case> SplitGroups(const Case& input) {
  if (IsStacked(input)) return cases::Stack(input).Split();
  std::map<int, TensorMap> own;
  TensorMap shared;
  for (const auto& [name, tensor] : input.tensors) {
    const std::optional<GroupedName> grouped = ParseGroupedName(name);
    if (!grouped) {
      shared[name] = tensor;
    } else if (!own[grouped->group].emplace(grouped->role, tensor).second) {
      Fail("the tensor \"{}\" is given twice, once as \"{}\". Keep one.", grouped->Prefixed(),
           name);
    }
  }
  if (shared.contains("out")) {
    Fail(
        "a grouped GEMM has one output for each group, \"0.out\", \"1.out\" and so on, but this "
        "case has a single \"out\". Split it.");
  }
  std::vector<Case> groups;
  for (auto& [number, tensors] : own) {
    if (number != std::ssize(groups)) {
      Fail("the case has a group {} but no group {}. Number the groups from 0, with no gap.",
           number, groups.size());
    }
    groups.push_back({std::move(tensors), input.settings});
  }
  for (const auto& [name, tensor] : shared) {
    const bool deal = name.starts_with("alpha") && tensor.shape == Shape{std::ssize(groups)};
    if (deal && groups.size() > 1 && CouldRunAlongN(groups)) {
      Fail(
          "\"{0}\" could have one number for each group or for each column. Give \"0.{0}\", "
          "\"1.{0}\" and so on.",
          name);
    }
    for (int i = 0; i < std::ssize(groups); ++i) {
      if (!groups[i].tensors.emplace(name, deal ? ItemOf(tensor, i) : tensor).second)
        Fail("the case has both \"{0}\", for all groups, and \"{1}.{0}\". Keep one.", name, i);
    }
  }
  if (std::ranges::all_of(groups, IsEmptyGroup)) Fail("no group has any row of A");
  return groups;
}

bool IsEmptyGroup(const Case& group) {
  const auto empty = [&](const char* name, bool if_missing) {
    return group.tensors.contains(name) ? group.tensors.at(name).items() == 0 : if_missing;
  };
  return empty("a", false) && empty("out", true);
}

void InGroup(int group, const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    Fail("group {}: {}", group, error.what());
  }
}

TensorMap ComputeOutputs(const Case& input, const std::function<TensorMap(const Case&)>& compute) {
  if (!IsGrouped(input)) return compute(WithBlankOutput(input));
  const std::vector<Case> groups = SplitGroups(input);
  std::vector<TensorMap> each(groups.size());
  DType dtype = DType::kF32;
  for (int i = 0; i < std::ssize(groups); ++i) {
    if (IsEmptyGroup(groups[i])) continue;
    InGroup(i, [&] { each[i] = compute(WithBlankOutput(groups[i])); });
    dtype = each[i].at("out").dtype;
  }
  if (IsStacked(input)) return cases::Stack(input).Join(each);
  TensorMap outputs;
  for (int i = 0; i < std::ssize(groups); ++i) {
    if (each[i].empty()) InGroup(i, [&] { each[i]["out"] = EmptyOutput(groups[i], dtype); });
    for (const auto& [role, tensor] : each[i]) outputs[GroupedName{i, role}.Prefixed()] = tensor;
  }
  return outputs;
}

}  // namespace fpemu
