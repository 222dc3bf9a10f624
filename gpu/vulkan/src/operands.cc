#include "operands.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "fpemu/formats/error.h"

namespace fpemu::vulkan {
namespace {

std::vector<int64_t> OffsetsOf(const Axis& axis, Range indices) {
  std::vector<int64_t> offsets(indices.count);
  for (int64_t i = 0; i < indices.count; ++i) offsets[i] = axis.Offset(indices.first + i);
  return offsets;
}

std::vector<uint8_t> Gather(const Matrix& matrix, const Window& box) {
  const int bytes = matrix.tensor.item_bytes();
  const std::vector<int64_t> columns = OffsetsOf(matrix.placement.column, box.columns);
  std::vector<uint8_t> items(box.size() * bytes);
  uint8_t* to = items.data();
  for (int64_t line = 0; line < box.lines(); ++line) {
    const Position at = box.LineStart(line);
    const uint8_t* row = matrix.tensor.data + matrix.placement.Offset(at.batch, at.row, 0) * bytes;
    for (const int64_t column : columns) to = std::copy_n(row + column * bytes, bytes, to);
  }
  return items;
}

uint Stride(int64_t stride, Range indices) {
  if (indices.count > 1 && stride > UINT32_MAX) {
    Fail("a tensor in Vulkan's memory has a stride of {} items; the limit is 2^32 - 1", stride);
  }
  return static_cast<uint>(stride);
}

}  // namespace

Matrix MatrixAt(uint64_t address, DType dtype, const Placement& placement) {
  return {{.dtype = dtype, .data = std::bit_cast<const uint8_t*>(address)}, placement};
}

Matrix BoxAt(uint64_t address, DType dtype, const Window& box) {
  const Placement placement = RowMajor(box.rows.count, box.columns.count);
  const int64_t origin = placement.Offset(box.batches.first, box.rows.first, box.columns.first);
  return MatrixAt(address - origin * Info(dtype).item_bytes, dtype, placement);
}

void ForEachInput(Problem& problem, const Window& window,
                  const std::function<void(Matrix& matrix, const Window& box)>& visit) {
  const auto operand = [&](Operand& of, Range rows) {
    visit(of.codes, {window.batches, rows, {0, problem.k / of.format.elements_per_item()}});
    if (of.format.scaled())
      visit(of.scales, {window.batches, rows, {0, problem.k / of.format.block}});
  };
  operand(problem.a, window.rows);
  for (Branch& branch : problem.branches) {
    operand(branch.b, window.columns);
    if (branch.alpha) visit(*branch.alpha, window);
  }
  for (std::optional<Matrix>* matrix : {&problem.acc, &problem.alpha, &problem.bias}) {
    if (*matrix) visit(**matrix, window);
  }
}

Range BytesOf(const Matrix& matrix, const Window& box) {
  const Placement& placement = matrix.placement;
  const auto [top, bottom] = std::ranges::minmax(OffsetsOf(placement.row, box.rows));
  const auto [left, right] = std::ranges::minmax(OffsetsOf(placement.column, box.columns));
  const int bytes = matrix.tensor.item_bytes();
  const int64_t first = (box.batches.first * placement.batch_stride + top + left) * bytes / 16 * 16;
  return {first,
          ((box.batches.end() - 1) * placement.batch_stride + bottom + right + 1) * bytes - first};
}

Problem Upload(Arena& arena, Problem problem, const Window& window) {
  constexpr int64_t kCheapBytes = 16 << 20;
  ForEachInput(problem, window, [&](Matrix& matrix, const Window& box) {
    const Tensor& tensor = matrix.tensor;
    const Range bytes = BytesOf(matrix, box);
    // A few rows of a transposed matrix, say, are spread over all of it.
    const int64_t worth_copying = 4 * box.size() * tensor.item_bytes() + kCheapBytes;
    if (bytes.count > std::min(worth_copying, arena.context().limits().buffer_bytes)) {
      matrix = BoxAt(arena.Upload(Gather(matrix, box)), tensor.dtype, box);
    } else {
      const uint64_t address = arena.Upload(std::span(tensor.data + bytes.first, bytes.count));
      matrix = MatrixAt(address - bytes.first, tensor.dtype, matrix.placement);
    }
  });
  return problem;
}

std::vector<Window> Split(const Window& window, const std::function<bool(const Window&)>& fits) {
  if (window.size() == 0) return {};
  if (window.size() == 1 || fits(window)) return {window};
  Range Window::*const axis = window.batches.count > 1                   ? &Window::batches
                              : window.rows.count > window.columns.count ? &Window::rows
                                                                         : &Window::columns;
  const auto [first, count] = window.*axis;
  // At a whole tile, where there are several.
  const int64_t half = count > kF16Tile ? CeilDiv(count / 2, kF16Tile) * kF16Tile : count / 2;
  Window part = window;
  part.*axis = {first, half};
  std::vector<Window> pieces = Split(part, fits);
  part.*axis = {first + half, count - half};
  for (const Window& piece : Split(part, fits)) pieces.push_back(piece);
  return pieces;
}

View ViewOf(const Matrix& matrix, const Window& box) {
  const Placement& placement = matrix.placement;
  const int64_t origin = placement.Offset(box.batches.first, box.rows.first, box.columns.first);
  const uint bytes = matrix.tensor.item_bytes();
  return {AddressOf(matrix) + origin * bytes, Stride(placement.batch_stride, box.batches),
          Stride(placement.row.modes[0].stride, box.rows),
          Stride(placement.column.modes[0].stride, box.columns), bytes};
}

View ViewOf(const std::optional<Matrix>& matrix, const Window& box) {
  return matrix ? ViewOf(*matrix, box) : View{};
}

Extent ExtentOf(const Window& window) {
  return {static_cast<uint>(window.batches.count), static_cast<uint>(window.rows.count),
          static_cast<uint>(window.columns.count)};
}

uint FormatOf(const FloatFormat& format) {
  return format.exponent_bits << 8 | format.mantissa_bits;
}

bool HasRuns(const Matrix& matrix, int64_t length, int64_t alignment) {
  const auto& [row, column, batch_stride] = matrix.placement;
  uint64_t starts = AddressOf(matrix) | batch_stride;
  for (int i = 0; i < row.rank; ++i) starts |= row.modes[i].stride;
  for (int i = 1; i < column.rank; ++i) starts |= column.modes[i].stride;
  return column.modes[0].stride == 1 && (column.rank == 1 || column.modes[0].shape % length == 0) &&
         starts % alignment == 0;
}

Lines::Lines(Arena& arena, const Operand& operand, Range batches, Range rows)
    : operand_(operand), batches_(batches), rows_(rows) {
  const Matrix& codes = operand.codes;
  const Matrix& scales = operand.scales;
  const std::vector<int64_t> code_rows = OffsetsOf(codes.placement.row, rows);
  const std::vector<int64_t> scale_rows = OffsetsOf(scales.placement.row, rows);
  const int bytes = operand.format.item_bytes();
  std::vector<Line> lines;
  lines.reserve(batches.count * rows.count);
  for (int64_t l = batches.first; l < batches.end(); ++l) {
    for (int64_t r = 0; r < rows.count; ++r) {
      lines.push_back({AddressOf(codes) + (l * codes.placement.batch_stride + code_rows[r]) * bytes,
                       AddressOf(scales) + l * scales.placement.batch_stride + scale_rows[r]});
    }
  }
  table_ = arena.Upload(lines);
}

uint64_t Lines::UploadColumns(Arena& arena, const std::vector<int64_t>& elements) const {
  const BlockFormat& format = operand_.format;
  const int per_item = format.elements_per_item();
  std::vector<Column> columns(elements.size(), {kPadding});
  for (size_t i = 0; i < elements.size(); ++i) {
    const int64_t k = elements[i];
    if (k < 0) continue;
    const int64_t item = operand_.codes.placement.column.Offset(k / per_item);
    columns[i].code = item * format.item_bytes() * 8 + k % per_item * 4;
    if (format.scaled())
      columns[i].scale = operand_.scales.placement.column.Offset(k / format.block);
  }
  return arena.Upload(columns);
}

Side Lines::SideOf(int64_t batch, int64_t row, uint64_t columns) const {
  const int64_t line = (batch - batches_.first) * rows_.count + row - rows_.first;
  const int64_t step = operand_.codes.placement.column.modes[0].stride;
  return {table_ + line * sizeof(Line), columns, static_cast<uint>(rows_.count),
          HasRuns(operand_.codes, 8, 8) ? 0 : static_cast<uint>(step)};
}

}  // namespace fpemu::vulkan
