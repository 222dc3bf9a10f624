#include <algorithm>

#include "sums.h"

namespace fpemu::vulkan {
namespace {

// One dispatch covers all of K. Lavapipe ends the loops of an invocation after 65535 turns, and the
// FP4 sums must stay within 63 bits.
constexpr int64_t kLongestFp4 = 1 << 17;
constexpr int64_t kLongestF16 = 56 << 10;
constexpr int64_t kMostVectors = 4;
// A product of the GEMV takes this many times as long as one of the GEMM, which reuses its loads.
constexpr int64_t kGemvWork = 4;

bool SuitsFp4Gemm(const Operand& operand) {
  const Axis& column = operand.codes.placement.column;
  const Mode fastest = column.modes[0];
  const BlockFormat& format = operand.format;
  return (format == kNvfp4 || format == kMxfp4 || format == kMxfp4Block16) &&
         (column.rank == 1 || fastest.shape % 8 == 0) && fastest.stride > 0 &&
         fastest.stride <= UINT32_MAX;
}

bool SuitsFp4Gemv(const Operand& operand) {
  return operand.format == kNvfp4 && HasRuns(operand.codes, 32, 16) &&
         HasRuns(operand.scales, 4, 4);
}

bool SuitsF16Gemm(const Operand& operand) {
  const Placement& placement = operand.codes.placement;
  return operand.format == Unscaled(kF16) && placement.row.rank == 1 && placement.column.rank == 1;
}

// Enough to fill a large GPU, but no more than a row has steps.
uint GemvLanes(int64_t rows, int64_t steps) {
  constexpr int64_t kEnoughInvocations = 1 << 17;
  uint lanes = 16;
  while (lanes < kLinearGroup && lanes < steps && rows / kGemvRows * lanes < kEnoughInvocations)
    lanes *= 2;
  return lanes;
}

}  // namespace

std::optional<Shader> FastShaderFor(const Product& product, const Adapter& adapter) {
  if (product.acc()) return std::nullopt;
  const auto both = [&](bool (*suits)(const Operand&)) {
    return suits(product.a.operand()) && suits(product.b.operand());
  };
  const Datapath& datapath = product.plan.datapath;
  const int64_t k = product.problem.k;
  const int64_t slice = product.plan.path.SliceLength(k);
  const bool exact = datapath.algorithm == Algorithm::kExact;
  if (exact && datapath.accumulator == kF32 && product.problem.n <= kMostVectors &&
      k <= kLongestFp4 && k % kUsualStep == 0 && slice % kUsualStep == 0 && both(SuitsFp4Gemv)) {
    return Shader::kFp4Gemv;
  }
  if ((exact || (datapath.algorithm == Algorithm::kG && datapath.step == kUsualStep)) &&
      slice % kGroupSize == 0 &&
      CeilDiv(k, slice) * CeilDiv(slice, kUsualStep) * kUsualStep <= kLongestFp4 &&
      both(SuitsFp4Gemm)) {
    return Shader::kFp4Gemm;
  }
  if (datapath.algorithm == Algorithm::kFp32 && adapter.rounds_to_nearest && slice == k &&
      k <= kLongestF16 && both(SuitsF16Gemm)) {
    return Shader::kF16Gemm;
  }
  return std::nullopt;
}

void AddFastSums(Arena& arena, Shader shader, const Product& product, uint64_t unsure,
                 const std::optional<Matrix>& result, Dispatches& dispatches) {
  const Datapath& datapath = product.plan.datapath;
  const int64_t k = product.problem.k;
  const bool gemv = shader == Shader::kFp4Gemv;
  uint steps = 0;
  uint64_t a_columns = 0;
  uint64_t b_columns = 0;
  if (shader != Shader::kF16Gemm) {
    const int stride = gemv ? kUsualStep : kGroupSize;
    const std::vector<int64_t> elements = product.Elements(stride);
    steps = elements.size() * stride / kUsualStep;
    a_columns = product.a.UploadColumns(arena, elements);
    b_columns = product.b.UploadColumns(arena, elements);
  }

  const uint lanes = GemvLanes(product.window.size(), steps);
  const int64_t tile = shader == Shader::kF16Gemm ? kF16Tile : kFp4Tile;
  const auto groups = [&](const Window& piece) -> std::array<int64_t, 3> {
    const auto [batches, rows, columns] = piece;
    if (!gemv) return {CeilDiv(columns.count, tile), CeilDiv(rows.count, tile), batches.count};
    return {CeilDiv(rows.count, 32 * kGemvRows) * 32 * lanes / kLinearGroup, columns.count,
            batches.count};
  };
  const auto work = [&](const Window& piece) {
    const auto [x, y, z] = groups(piece);
    return k * (gemv ? piece.size() * kGemvWork : x * y * z * tile * tile);
  };
  const Limits& limits = arena.context().limits();
  const auto fits = [&](const Window& piece) {
    return std::ranges::max(groups(piece)) <= limits.groups && work(piece) <= limits.work;
  };
  for (const Window& piece : Split(product.window, fits)) {
    const auto add = [&](uint variant, const auto& params) {
      dispatches.emplace_back(shader, variant, params, groups(piece), work(piece));
    };
    const Side a = product.a.SideOf(piece.batches.first, piece.rows.first, a_columns);
    const Side b = product.b.SideOf(piece.batches.first, piece.columns.first, b_columns);
    const View sums = ViewOf(product.sums, piece);
    const Extent extent = ExtentOf(piece);
    if (gemv) {
      add(lanes, GemvParams{a, b, sums, ViewOf(result, piece), unsure, extent.rows, steps,
                            FormatOf(product.problem.out_format)});
    } else if (shader == Shader::kFp4Gemm) {
      const uint e8m0 =
          (datapath.a.format.scale == kE8M0 ? 1 : 0) | (datapath.b.format.scale == kE8M0 ? 2 : 0);
      add(datapath.algorithm == Algorithm::kG,
          Fp4Params{a, b, sums, extent, unsure, steps, FormatOf(datapath.accumulator), e8m0,
                    datapath.grid_bits});
    } else {
      add(0, F16Params{ViewOf(product.a.operand().codes, {piece.batches, piece.rows, {0, k}}),
                       ViewOf(product.b.operand().codes, {piece.batches, piece.columns, {0, k}}),
                       sums, extent, unsure, static_cast<uint>(k)});
    }
  }
}

}  // namespace fpemu::vulkan
