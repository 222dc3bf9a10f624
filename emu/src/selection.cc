#include "fpemu/emu/selection.h"

#include <algorithm>
#include <numeric>

#include "gather.h"

namespace fpemu {
namespace {

std::vector<int64_t> IndicesOf(Range range) {
  std::vector<int64_t> indices(range.count);
  std::iota(indices.begin(), indices.end(), range.first);
  return indices;
}

// Along a dimension in which a matrix is broadcast, one index stands for all.
std::vector<int64_t> UnlessBroadcast(const std::vector<int64_t>& indices, int64_t stride) {
  return stride == 0 ? std::vector<int64_t>{0} : indices;
}

// Some rows of codes or scales, which are `length` items long. A column holds `per_column` of the
// elements in which `pieces` are counted.
Matrix CopyRows(const Matrix& matrix, const std::vector<int64_t>& all_batches,
                const std::vector<int64_t>& rows, int64_t length, std::span<const Range> pieces,
                int per_column) {
  const std::vector<int64_t> batches = UnlessBroadcast(all_batches, matrix.placement.batch_stride);
  int64_t columns = 0;
  for (const Range& piece : pieces) columns += CeilDiv(piece.count, per_column);
  const NewTensor copy(matrix.tensor.dtype, {std::ssize(batches), std::ssize(rows), columns});
  const int bytes = matrix.tensor.item_bytes();
  // Most pieces are a few bytes long, so a list of bytes is faster than a copy for each.
  const bool as_stored = pieces.size() == 1 && pieces[0].first == 0;
  std::vector<int64_t> sources;
  for (const Range& piece : pieces) {
    const int64_t first = piece.first / per_column * bytes;
    for (int64_t i = 0; !as_stored && i < CeilDiv(piece.count, per_column) * bytes; ++i)
      sources.push_back(first + i);
  }
  std::vector<uint8_t> whole_row(as_stored ? 0 : length * bytes);
  uint8_t* to = copy.data;
  for (const int64_t batch : batches) {
    for (const int64_t row : rows) {
      GatherRow(matrix, batch, row, {0, as_stored ? columns : length},
                as_stored ? to : whole_row.data());
      std::ranges::transform(sources, to, [from = whole_row.data()](int64_t i) { return from[i]; });
      to += columns * bytes;
    }
  }
  Placement placement = RowMajor(std::ssize(rows), columns);
  if (matrix.placement.batch_stride == 0) placement.batch_stride = 0;
  return {copy.tensor, placement};
}

Operand CopyOperand(const Operand& operand, const std::vector<int64_t>& batches,
                    const std::vector<int64_t>& rows, int64_t k, std::span<const Range> pieces) {
  const auto copy = [&](const Matrix& matrix, int per_column) {
    return CopyRows(matrix, batches, rows, CeilDiv(k, per_column), pieces, per_column);
  };
  const BlockFormat& format = operand.format;
  Operand part = {format, copy(operand.codes, format.elements_per_item()),
                  format.scaled() ? copy(operand.scales, format.block) : Matrix{}};
  if (const std::optional<FloatScales>& scales = operand.float_scales)
    part.float_scales = {copy(scales->values, static_cast<int>(scales->block)), scales->block};
  return part;
}

void CopyOperands(Problem& problem, const Selection& selection, std::span<const Range> pieces) {
  problem.a = CopyOperand(problem.a, selection.batches, selection.rows, problem.k, pieces);
  for (Branch& branch : problem.branches)
    branch.b = CopyOperand(branch.b, selection.batches, selection.columns, problem.k, pieces);
}

// For a matrix that is indexed as the output is. What was broadcast stays so.
void Select(std::optional<Matrix>& matrix, const Selection& selection) {
  if (!matrix) return;
  const Placement& from = matrix->placement;
  const Selection own = {UnlessBroadcast(selection.batches, from.batch_stride),
                         UnlessBroadcast(selection.rows, from.row.modes[0].stride),
                         UnlessBroadcast(selection.columns, from.column.modes[0].stride)};
  const NewTensor copy(matrix->tensor.dtype, {own.size()});
  const int bytes = copy.tensor.item_bytes();
  for (int64_t i = 0; i < own.size(); ++i) {
    const Position at = own.At(i);
    StoreItem(copy.data + i * bytes, bytes, matrix->At(at.batch, at.row, at.column));
  }
  Placement to = RowMajor(std::ssize(own.rows), std::ssize(own.columns));
  if (from.batch_stride == 0) to.batch_stride = 0;
  if (from.row.modes[0].stride == 0) to.row = StridedAxis(std::ssize(selection.rows), 0);
  if (from.column.modes[0].stride == 0) to.column = StridedAxis(std::ssize(selection.columns), 0);
  matrix = {copy.tensor, to};
}

}  // namespace

Selection Selection::Of(const Window& window) {
  return {IndicesOf(window.batches), IndicesOf(window.rows), IndicesOf(window.columns)};
}

Problem Extract(const Problem& problem, const Selection& selection) {
  Problem part = problem;
  const Range all_of_k = {0, problem.k};
  CopyOperands(part, selection, {&all_of_k, 1});
  for (Branch& branch : part.branches) Select(branch.alpha, selection);
  for (std::optional<Matrix>* matrix :
       {&part.acc, &part.alpha, &part.bias, &part.scale_a, &part.scale_b, &part.out})
    Select(*matrix, selection);
  part.batch = std::ssize(selection.batches);
  part.m = std::ssize(selection.rows);
  part.n = std::ssize(selection.columns);
  part.out_shape = {part.batch, part.m, part.n};
  part.out_placement = RowMajor(part.m, part.n);
  return part;
}

Problem AlongK(const Problem& problem, std::span<const Range> pieces) {
  Problem part = problem;
  CopyOperands(part, Selection::Of(WholeOutput(problem)), pieces);
  part.k = 0;
  for (const Range& piece : pieces) part.k += piece.count;
  return part;
}

}  // namespace fpemu
