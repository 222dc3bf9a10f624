// A grouped GEMM is several cases in one, with the prefixes `0.`, `1.`, ... on their tensors. The
// settings, and any tensor without a prefix, belong to every group.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fpemu/emu/problem.h"

namespace fpemu {

struct GroupedName {
  int group = 0;
  std::string role;

  std::string Prefixed() const { return std::to_string(group) + "." + role; }
};

// "3.sfa", or "sfa.3" as a saved dictionary of lists has it.
std::optional<GroupedName> ParseGroupedName(std::string_view name);

bool IsGrouped(const Case& input);
// One case for each group, in order. If a shared `alpha` has one number for each group, each case
// gets its own number.
std::vector<Case> SplitGroups(const Case& input);
// An expert that got no rows.
bool IsEmptyGroup(const Case& group);

// Runs `work`, and says in its errors which group they are about.
void InGroup(int group, const std::function<void()>& work);

// The tensor `out` of a plain case, or `0.out`, `1.out`, ... of a grouped one. `compute` is given
// each plain case that has rows. Any `out` in it is there only to lend its shape and dtype.
TensorMap ComputeOutputs(const Case& input, const std::function<Tensor(const Case&)>& compute);

}  // namespace fpemu
