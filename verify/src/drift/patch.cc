#include "drift/patch.h"

#include <algorithm>
#include <bit>

#include "fpemu/emu/host_steps.h"
#include "fpemu/emu/random.h"
#include "fpemu/emu/selection.h"

namespace fpemu::drift {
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

Problem ExtractPatch(const Problem& problem, const Patch& patch) {
  return Extract(problem, Selection{{patch.batch}, patch.rows, patch.columns});
}

std::vector<float> PatchSums(const Problem& extracted, size_t branch, int64_t depth,
                             const Arithmetic& arithmetic, Engine& engine) {
  Problem prefix = extracted;
  prefix.k = depth;
  const std::vector<double> sums = BareSums(prefix, branch, arithmetic, engine);
  return {sums.begin(), sums.end()};
}

std::vector<double> OperandValues(const Operand& operand, int64_t rows, int64_t k) {
  if (const std::optional<FloatScales>& scales = operand.float_scales) {
    std::vector<double> values = OperandValues({operand.format, operand.codes}, rows, k);
    for (int64_t i = 0; i < rows * k; ++i) values[i] *= scales->At(0, i / k, i % k);
    return values;
  }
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

}  // namespace fpemu::drift
