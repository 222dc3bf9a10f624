// An offset that leaves 32 bits wraps to below the tensor, so no dump can reproduce what the kernel
// read. The fault shows only in where the bad outputs begin.
#include <fmt/core.h>

#include "diagnosis/findings/findings.h"

namespace fpemu::diagnosis {

std::optional<Cause> SuspectOffsetOverflow(const Geometry& geometry, const Model& model) {
  constexpr int64_t kLeastLimit = int64_t{1} << 29;  // in elements or in bytes, 2^31 or 2^32
  const Problem& problem = model.problem;
  const Stored& a = model.operands[0]->stored_codes;
  const Stored& b = model.operands[1]->stored_codes;
  const Position& first = geometry.first();
  for (const auto& [name, rows, columns, row] :
       {std::tuple<std::string, int64_t, int64_t, int64_t>("out", problem.m, problem.n, first.row),
        {a.name(), a.rows(), a.columns(), first.row},
        {b.name(), b.rows(), b.columns(), first.column}}) {
    const int64_t start = (first.batch * rows + row) * columns;
    const auto limit = static_cast<int64_t>(std::bit_floor<uint64_t>(start + columns - 1));
    // The row before may have crossed the limit by too little to matter.
    if (limit < kLeastLimit || start - limit >= columns) continue;
    return Cause{
        .id = "offset-overflow",
        .operand = name,
        .text = fmt::format("All is right up to row {} of \"{}\", where its offset leaves 32 bits.",
                            row, name),
        .fix = rules::Rule{.kind = rules::Rule::Kind::kOverflow}.Fix()};
  }
  return std::nullopt;
}

}  // namespace fpemu::diagnosis
