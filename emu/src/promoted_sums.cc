// Consecutive blocks of K go to the engine as the matrices of one batch, so that it gets few and
// large jobs.
#include "promoted_sums.h"

#include <algorithm>

#include "cpu/kernel.h"
#include "fpemu/emu/host_steps.h"
#include "fpemu/emu/reference.h"
#include "fpemu/formats/parallel.h"

namespace fpemu {
namespace {

// `count` blocks of `length` elements each, which start at the element `first`.
struct BlockRun {
  int64_t first;
  int64_t length;
  int64_t count;
};

Operand BlocksAsBatch(const Operand& operand, int64_t batch, int64_t rows, const BlockRun& run) {
  const auto view = [&](const Matrix& matrix, int64_t per_column) {
    const int64_t columns = run.length / per_column;
    const int64_t stride = matrix.placement.row.modes[0].stride;
    Tensor tensor = matrix.tensor;
    tensor.data += matrix.placement.Offset(batch, 0, run.first / per_column) * tensor.item_bytes();
    tensor.shape = {run.count, rows, columns};
    tensor.strides = {columns, stride, 1};
    return Matrix{tensor, {StridedAxis(rows, stride), StridedAxis(columns, 1), columns}};
  };
  const BlockFormat& format = operand.format;
  return {format, view(operand.codes, format.elements_per_item()),
          format.scaled() ? view(operand.scales, format.block) : Matrix{}};
}

// By block, then row.
std::vector<float> ScalesOfRun(const Operand& operand, int64_t batch, int64_t rows,
                               const BlockRun& run) {
  std::vector<float> scales(run.count * rows, 1);
  for (int64_t block = 0; operand.float_scales && block < run.count; ++block) {
    const Matrix& values = operand.float_scales->values;
    const int64_t column = (run.first + block * run.length) / operand.float_scales->block;
    for (int64_t r = 0; r < rows; ++r)
      scales[block * rows + r] = std::bit_cast<float>(values.At(batch, r, column));
  }
  return scales;
}

// The runs that one accumulator of `path` takes, in order.
std::vector<BlockRun> RunsOf(const Path& path, int64_t index, int64_t k, int64_t length,
                             int64_t most_blocks) {
  const int64_t slice = path.SliceLength(k);
  std::vector<BlockRun> runs;
  for (int64_t start = index * slice; start < k; start += slice * path.Accumulators(k)) {
    for (int64_t first = start, end = std::min(start + slice, k); first < end;) {
      const int64_t whole = std::min((end - first) / length, most_blocks);
      runs.push_back(whole > 0 ? BlockRun{first, length, whole} : BlockRun{first, end - first, 1});
      first += runs.back().length * runs.back().count;
    }
  }
  return runs;
}

void PromoteRun(const Problem& product, int64_t batch, const BlockRun& run,
                const Arithmetic& arithmetic, const Promotion& promotion, Engine& engine,
                float* totals) {
  const int64_t m = product.m;
  const int64_t n = product.n;
  const Operand& b = product.branches.front().b;
  const Problem blocks = {.batch = run.count,
                          .m = m,
                          .n = n,
                          .k = run.length,
                          .a = BlocksAsBatch(product.a, batch, m, run),
                          .branches = {{BlocksAsBatch(b, batch, n, run)}},
                          .out_shape = {run.count, m, n},
                          .out_placement = RowMajor(m, n)};
  const std::vector<float> partials = RunSums(blocks, arithmetic, engine);
  const std::vector<float> of_a = ScalesOfRun(product.a, batch, m, run);
  const std::vector<float> of_b = ScalesOfRun(b, batch, n, run);
  ParallelRuns(m, 1 + (1 << 16) / (n * run.count), [&](int64_t first, int64_t end, int /*thread*/) {
    for (int64_t r = first; r < end; ++r) {
      for (int64_t block = 0; block < run.count; ++block) {
        cpu::PromoteLine(promotion, &partials[(block * m + r) * n], of_a[block * m + r],
                         &of_b[block * n], n, totals + r * n);
      }
    }
  });
}

}  // namespace

std::vector<float> PromotedSums(const Problem& product, Arithmetic arithmetic,
                                const Promotion& promotion, Engine& engine) {
  constexpr int64_t kMostPartials = int64_t{1} << 21;
  const Path across = promotion.Across(arithmetic.path);
  const int64_t length = promotion.Length(arithmetic.path);
  arithmetic.path = Promotion::Within(arithmetic.path);
  const int64_t size = product.m * product.n;

  std::vector<float> sums(product.outputs());
  for (int64_t batch = 0; batch < product.batch; ++batch) {
    for (int64_t index = 0; index < across.Accumulators(product.k); ++index) {
      std::vector<float> totals(size);
      for (int64_t i = 0; index == 0 && product.acc && i < size; ++i)
        totals[i] = AccAt(product, {batch, i / product.n, i % product.n});
      for (const BlockRun& run : RunsOf(across, index, product.k, length, 1 + kMostPartials / size))
        PromoteRun(product, batch, run, arithmetic, promotion, engine, totals.data());
      for (int64_t i = 0; i < size; ++i)
        sums[batch * size + i] = Join(across, index, sums[batch * size + i], totals[i]);
    }
  }
  return sums;
}

}  // namespace fpemu
