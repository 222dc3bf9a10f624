#include "drift/patch.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "fpemu/emu/random.h"

namespace fpemu {
namespace {

// One index from each of `count` equal stretches, so that no place in a tile is favoured.
std::vector<int64_t> Spread(int64_t size, int64_t count, Random& random) {
  std::vector<int64_t> picks(count);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t first = size * i / count;
    picks[i] = first + static_cast<int64_t>(random.Next() % (size * (i + 1) / count - first));
  }
  return picks;
}

std::vector<std::vector<int64_t>> Pieces(const std::vector<int64_t>& indices, int64_t most) {
  std::vector<std::vector<int64_t>> pieces;
  for (int64_t first = 0; first < std::ssize(indices); first += most) {
    pieces.emplace_back(indices.begin() + first,
                        indices.begin() + std::min(first + most, std::ssize(indices)));
  }
  return pieces;
}

Matrix Gather(const Matrix& matrix, int64_t batch, const std::vector<int64_t>& rows,
              const std::vector<int64_t>& column_offsets) {
  const int64_t columns = std::ssize(column_offsets);
  const NewTensor copy(matrix.tensor.dtype, {std::ssize(rows), columns});
  const int bytes = matrix.tensor.item_bytes();
  uint8_t* to = copy.data;
  for (const int64_t row : rows) {
    const uint8_t* from = matrix.tensor.data + matrix.placement.Offset(batch, row, 0) * bytes;
    for (const int64_t offset : column_offsets) {
      StoreItem(to, bytes, LoadItem(from + offset * bytes, bytes));
      to += bytes;
    }
  }
  return {copy.tensor, RowMajor(std::ssize(rows), columns)};
}

std::vector<int64_t> ColumnOffsets(const Matrix& matrix, std::vector<int64_t> columns) {
  for (int64_t& column : columns) column = matrix.placement.column.Offset(column);
  return columns;
}

Operand GatherOperand(const Operand& operand, int64_t batch, const std::vector<int64_t>& rows,
                      int64_t k) {
  const auto whole_rows = [&](const Matrix& matrix, int64_t length) {
    std::vector<int64_t> columns(length);
    std::iota(columns.begin(), columns.end(), 0);
    return Gather(matrix, batch, rows, ColumnOffsets(matrix, std::move(columns)));
  };
  const BlockFormat& format = operand.format;
  return {format, whole_rows(operand.codes, k / format.elements_per_item()),
          format.scaled() ? whole_rows(operand.scales, k / format.block) : Matrix{}};
}

}  // namespace

std::vector<Patch> SamplePatches(const Problem& problem, int64_t products) {
  constexpr int64_t kReadingCost = 4;  // of one element, in products
  constexpr int64_t kFewest = 32;
  int64_t batches = problem.batch;
  int64_t rows = problem.m;
  int64_t columns = problem.n;
  const auto too_dear = [&] {
    const int64_t each = rows * columns + kReadingCost * (rows + columns);
    return batches * each >
           products / std::max<int64_t>(problem.k, 256) / std::ssize(problem.branches);
  };
  while (too_dear() && batches * rows * columns >= 2 * kFewest) {
    // A batch shares no reading with another, so batches are given up sooner.
    int64_t& longer = rows > columns ? rows : columns;
    int64_t& halved = batches > 1 && 8 * batches > longer ? batches : longer;
    halved = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(halved - 1)));
  }
  const int64_t most = std::clamp<int64_t>((int64_t{1} << 20) / problem.k, 1, 512);
  Random random(0, 0);
  std::vector<Patch> patches;
  for (const int64_t batch : Spread(problem.batch, batches, random)) {
    const auto column_pieces = Pieces(Spread(problem.n, columns, random), most);
    for (const auto& some_rows : Pieces(Spread(problem.m, rows, random), most)) {
      for (const auto& some_columns : column_pieces)
        patches.push_back({batch, some_rows, some_columns});
    }
  }
  return patches;
}

Problem Extract(const Problem& problem, const Patch& patch) {
  Problem small = {.m = std::ssize(patch.rows),
                   .n = std::ssize(patch.columns),
                   .k = problem.k,
                   .a = GatherOperand(problem.a, patch.batch, patch.rows, problem.k)};
  for (const Branch& branch : problem.branches)
    small.branches.push_back({GatherOperand(branch.b, patch.batch, patch.columns, problem.k)});
  if (problem.acc) {
    small.acc =
        Gather(*problem.acc, patch.batch, patch.rows, ColumnOffsets(*problem.acc, patch.columns));
  }
  small.out_shape = {small.m, small.n};
  small.out_placement = RowMajor(small.m, small.n);
  return small;
}

std::vector<float> PatchSums(const Problem& extracted, size_t branch, int64_t depth,
                             const Arithmetic& arithmetic, Engine& engine) {
  Problem prefix = SumsOnly(extracted, branch);
  prefix.k = depth;
  std::vector<float> sums(prefix.outputs());
  engine.Run(prefix, arithmetic, WholeOutput(prefix),
             {reinterpret_cast<uint32_t*>(sums.data()), sums.size()});
  return sums;
}

std::vector<double> OperandValues(const Operand& operand, int64_t rows, int64_t k) {
  const BlockFormat format = operand.format;
  const uint8_t* codes = operand.codes.tensor.data;
  std::vector<double> values(rows * k);
  if (const int bytes = format.item_bytes(); bytes > 1) {
    for (int64_t i = 0; i < rows * k; ++i)
      values[i] = Decode(format.element, LoadItem(codes + i * bytes, bytes));
    return values;
  }
  std::vector<double> table(size_t{1} << CodeBits(format.element));
  for (size_t code = 0; code < table.size(); ++code) table[code] = Decode(format.element, code);
  const int pair = format.elements_per_item() - 1;
  const int64_t block = format.scaled() ? format.block : k;
  for (int64_t b = 0; b < rows * k / block; ++b) {
    const double scale = format.scaled() ? Decode(format.scale, operand.scales.tensor.data[b]) : 1;
    for (int64_t i = b * block; i < (b + 1) * block; ++i)
      values[i] = scale * table[codes[i >> pair] >> (4 * (i & pair)) & (table.size() - 1)];
  }
  return values;
}

}  // namespace fpemu
