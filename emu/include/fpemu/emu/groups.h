// A grouped GEMM is several cases in one. Either its tensors have the prefixes `0.`, `1.`, ..., and
// any tensor without a prefix belongs to every group. Or they are stacked, as libraries hand them
// over, and `offsets`, `group_ids` or `counts` says which rows belong to which matrix of B.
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

bool IsStacked(const Case& input);
bool IsGrouped(const Case& input);

// Part `index` of a tensor that holds `count` equal parts, such as the experts' weights or their
// scales in any layout. A single number serves for all. None if the tensor has no such parts.
std::optional<Tensor> PartOfStack(const Tensor& stack, int64_t index, int64_t count);
// One case for each group, in order. If a shared `alpha` has one number for each group, each case
// gets its own number.
std::vector<Case> SplitGroups(const Case& input);
// An expert that got no rows.
bool IsEmptyGroup(const Case& group);

// Runs `work`, and says in its errors which group they are about.
void InGroup(int group, const std::function<void()>& work);

// The outputs of a case: `out` and its like, or `0.out`, `1.out`, ... where the groups have
// prefixes. `compute` is given each plain case that has rows. Any `out` in it is there only to lend
// its shape and dtype.
TensorMap ComputeOutputs(const Case& input, const std::function<TensorMap(const Case&)>& compute);

}  // namespace fpemu
