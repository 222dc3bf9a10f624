#include "fpemu/verify/check.h"

#include <fmt/core.h>

#include <algorithm>

#include "fpemu/emu/groups.h"
#include "fpemu/emu/like.h"
#include "fpemu/ops/operation.h"
#include "layers/check.h"

namespace fpemu {

const Part& Result::worst() const { return *std::ranges::max_element(parts, {}, &Part::verdict); }

Result Check(const Case& given, Engine& engine, const VerifyOptions& options) {
  const Case input = ApplyLike(given);
  const Op op = ops::OperationOf(input).op;
  const auto parts_of = [&](const Case& plain) -> std::vector<Part> {
    if (op == Op::kQuantize) return {{"quantize", CheckQuantizer(plain, options.progress)}};
    if (ops::IsPlainProduct(plain)) return {{"gemm", Verify(plain, engine, options)}};
    return layers::CheckLayer(plain, engine, options);
  };
  if (op != Op::kGemm || !IsGrouped(input)) return {Name(op), parts_of(input)};

  const std::vector<Case> groups = SplitGroups(input);
  Result result = {Name(op)};
  for (int i = 0; i < std::ssize(groups); ++i) {
    if (IsEmptyGroup(groups[i])) continue;
    InGroup(i, [&] {
      result.parts.push_back({fmt::format("group {}", i), parts_of(groups[i]).front().report, i});
    });
  }
  return result;
}

}  // namespace fpemu
