#include "fpemu/verify/check.h"

#include <fmt/core.h>

#include <algorithm>

#include "fpemu/emu/groups.h"
#include "fpemu/emu/like.h"

namespace fpemu {

const Part& Result::worst() const { return *std::ranges::max_element(parts, {}, &Part::verdict); }

Result Check(const Case& input, Engine& engine, const VerifyOptions& options) {
  if (IsQuantizerCase(input))
    return {"quantize", {{"quantize", CheckQuantizer(input, options.progress)}}};
  const Case product = ApplyLike(input);
  if (!IsGrouped(product)) return {"gemm", {{"gemm", Verify(product, engine, options)}}};
  const std::vector<Case> groups = SplitGroups(product);
  Result result = {"gemm"};
  for (int i = 0; i < std::ssize(groups); ++i) {
    if (IsEmptyGroup(groups[i])) continue;
    InGroup(i, [&] {
      result.parts.push_back({fmt::format("group {}", i), Verify(groups[i], engine, options), i});
    });
  }
  return result;
}

}  // namespace fpemu
