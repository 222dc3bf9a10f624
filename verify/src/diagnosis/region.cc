#include "diagnosis/region.h"

#include <algorithm>

#include "fpemu/formats/parallel.h"

namespace fpemu::diagnosis {
namespace {

// Whether the operand's own format can still express what the faulty kernel reads. If not, the
// region holds the values as f32.
bool KeepsFormat(const Model& model, size_t index) {
  const OperandModel& operand = *model.operands[index];
  const auto plain = [](float weight) { return weight == 0 || weight == 1; };
  return operand.element_values.empty() && operand.scale_values.empty() && !operand.block_of &&
         !operand.stale_scales && !operand.elsewhere &&
         (index > 0 || std::ranges::all_of(model.weights, plain));
}

Operand AsRead(const Model& model, size_t index, Range batches, Range rows,
               std::vector<char>& known) {
  const OperandModel& operand = *model.operands[index];
  if (operand.untouched && batches.first == 0 && rows.first == 0 &&
      model.depth == model.problem.k && (index > 0 || model.weights.empty())) {
    return *operand.untouched;
  }
  const bool keeps = KeepsFormat(model, index);
  const BlockFormat format = keeps ? operand.format : Unscaled(kF32);
  const int64_t items = model.depth / format.elements_per_item();
  const int64_t blocks =
      keeps && operand.scale_block() != 0 ? CeilDiv(model.depth, operand.scale_block()) : 0;
  const int bytes = format.item_bytes();
  const NewTensor codes(DTypeOf(format.element), {batches.count, rows.count, items});
  const NewTensor scales(format.scaled() ? DType::kU8 : DType::kF32,
                         {batches.count, rows.count, blocks});
  ParallelFor(batches.count * rows.count, [&](int64_t line, int /*thread*/) {
    const int64_t batch = batches.first + line / rows.count;
    const int64_t r = rows.first + line % rows.count;
    uint8_t* to = codes.data + line * items * bytes;
    if (!keeps) {
      const ModelRow row = model.Row(index, batch, r);
      std::ranges::copy(row.values, reinterpret_cast<float*>(to));
      if (!row.known) known[line] = 0;
      return;
    }
    bool inside = true;
    std::vector<uint32_t> row = model.Codes(operand, batch, r, inside);
    for (int64_t k = 0;
         index == 0 && k < std::min<int64_t>(model.depth, std::ssize(model.weights) * kGranule);
         ++k) {
      if (model.weights[k / kGranule] == 0) row[k] = 0;
    }
    if (format.elements_per_item() == 2) {
      for (int64_t i = 0; i < items; ++i) to[i] = row[2 * i] | row[2 * i + 1] << 4;
    } else {
      for (int64_t i = 0; i < items; ++i) StoreItem(to + i * bytes, bytes, row[i]);
    }
    if (blocks > 0) row = model.ScaleCodes(operand, batch, r, inside);
    if (format.scaled()) std::copy_n(row.begin(), blocks, scales.data + line * blocks);
    if (!format.scaled()) std::copy_n(row.begin(), blocks, scales.as<uint32_t>() + line * blocks);
    if (!inside) known[line] = 0;
  });
  Operand read = {format,
                  {codes.tensor, RowMajor(rows.count, items)},
                  {scales.tensor, RowMajor(rows.count, blocks)}};
  if (!format.scaled() && blocks > 0) read.float_scales = {read.scales, operand.float_block};
  return read;
}

// Makes a matrix that is indexed like the output start at the window's first output.
void MoveOrigin(std::optional<Matrix>& matrix, const Window& window) {
  if (!matrix) return;
  matrix->tensor.data +=
      matrix->placement.Offset(window.batches.first, window.rows.first, window.columns.first) *
      matrix->tensor.item_bytes();
}

void WriteAdjusted(const Model& model, const Window& window, Problem& problem) {
  const auto field = [&](float EpilogueInputs::*member) -> std::optional<Matrix> {
    const NewTensor values(DType::kF32, {window.size()});
    ParallelFor(window.lines(), [&](int64_t line, int /*thread*/) {
      Position at = window.LineStart(line);
      for (int64_t c = 0; c < problem.n; ++c, ++at.column)
        values.as<float>()[line * problem.n + c] = model.InputsAt(at).*member;
    });
    return Matrix{values.tensor, RowMajor(problem.m, problem.n)};
  };
  problem.alpha = field(&EpilogueInputs::alpha);
  if (problem.bias) problem.bias = field(&EpilogueInputs::bias);
  if (!problem.dual()) return;
  problem.branches[0].alpha = field(&EpilogueInputs::alpha1);
  problem.branches[1].alpha = field(&EpilogueInputs::alpha2);
}

}  // namespace

std::vector<Window> RegionWindows(const Model& model) {
  constexpr int64_t kMostBytes = int64_t{1} << 25;
  constexpr int64_t kMostOutputs = int64_t{1} << 21;
  const Problem& problem = model.problem;
  const auto most_rows = [&](size_t index) {
    const BlockFormat& format = model.operands[index]->format;
    const int64_t bytes = KeepsFormat(model, index)
                              ? model.depth * format.item_bytes() / format.elements_per_item()
                              : model.depth * 4;
    return std::max<int64_t>(1, kMostBytes / bytes);
  };
  const int64_t columns = std::min({problem.n, most_rows(1), most_rows(model.operands.size() - 1),
                                    kMostOutputs / std::min<int64_t>(problem.m, 512)});
  const int64_t rows = std::min({problem.m, most_rows(0), kMostOutputs / columns});
  const int64_t batches = std::max<int64_t>(
      1, std::min({most_rows(0) / rows, most_rows(1) / columns, kMostOutputs / rows / columns}));
  return Tile(problem, batches, rows, columns);
}

Region MakeRegion(const Model& model, const Window& window) {
  Region region = {window, model.problem, std::vector<char>(window.lines(), 1),
                   std::vector<char>(window.batches.count * window.columns.count, 1)};
  Problem& problem = region.problem;
  problem.batch = window.batches.count;
  problem.m = window.rows.count;
  problem.n = window.columns.count;
  problem.k = model.depth;
  problem.out_shape = {problem.batch, problem.m, problem.n};
  problem.out_placement = RowMajor(problem.m, problem.n);
  problem.a = AsRead(model, 0, window.batches, window.rows, region.known_rows);
  for (size_t i = 0; i < problem.branches.size(); ++i) {
    problem.branches[i].b =
        AsRead(model, i + 1, window.batches, window.columns, region.known_columns);
    MoveOrigin(problem.branches[i].alpha, window);
  }
  for (std::optional<Matrix>* matrix : {&problem.acc, &problem.alpha, &problem.bias, &problem.out})
    MoveOrigin(*matrix, window);
  if (model.adjust) WriteAdjusted(model, window, problem);
  return region;
}

}  // namespace fpemu::diagnosis
