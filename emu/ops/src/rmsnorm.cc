#include <algorithm>
#include <cmath>
#include <numeric>

#include "fpemu/emu/selection.h"
#include "fpemu/formats/approximate.h"
#include "stages.h"

namespace fpemu::ops {
namespace {

// Of eight sums, halves add 0 + 4, 1 + 5, ... first, and pairs add 0 + 1, 2 + 3, ... first.
float TreeSum(std::span<float> sums, bool by_halves) {
  for (size_t count = sums.size() / 2; count > 0; count /= 2) {
    for (size_t i = 0; i < count; ++i)
      sums[i] = by_halves ? sums[i] + sums[i + count] : sums[2 * i] + sums[2 * i + 1];
  }
  return sums.front();
}

// First within each warp, then across the warps.
float BlockSum(std::span<float> by_thread, NormTree tree) {
  constexpr size_t kWarp = 32;
  const bool by_halves = tree == NormTree::kHalves || tree == NormTree::kHalvesThenInOrder;
  std::vector<float> by_warp;
  for (size_t first = 0; first < by_thread.size(); first += kWarp)
    by_warp.push_back(TreeSum(by_thread.subspan(first, kWarp), by_halves));
  if (tree == NormTree::kHalves || tree == NormTree::kPairs) return TreeSum(by_warp, by_halves);
  return std::accumulate(by_warp.begin(), by_warp.end(), 0.0F);
}

}  // namespace

float SumOfSquares(const Context& context, std::span<const float> row) {
  const FloatFormat summed = context.FormatAt(Point::kResidual);
  const FloatFormat squares = context.FormatAt(Point::kSquares);
  const auto square = [&](float x) {
    const double h = RoundTo(summed, x);
    return squares == kF32 ? h * h : RoundTo(squares, static_cast<float>(h * h));
  };
  const int64_t threads = context.settings.Get(key::kNormThreads).value_or(0);
  if (threads == 0) {
    double sum = 0;
    for (const float x : row) sum += square(x);
    return static_cast<float>(sum);
  }
  const int64_t vector = context.settings.Get(key::kNormVector).value_or(1);
  std::vector<float> by_thread(threads);
  for (int64_t first = 0, thread = 0; first < std::ssize(row); first += vector, ++thread) {
    float& sum = by_thread[thread & (threads - 1)];
    for (const float x : row.subspan(first, std::min(vector, std::ssize(row) - first)))
      sum = static_cast<float>(sum + square(x));
  }
  return BlockSum(by_thread,
                  context.settings.Get(key::kNormTree).value_or(NormTree::kPairsThenInOrder));
}

float RootOf(const Context& context, float sum_of_squares) {
  const NormRoot form = context.settings.Get(key::kNormRoot).value_or(NormRoot::kExact);
  const FloatFormat format = context.FormatAt(Point::kMean);
  const auto count = static_cast<float>(context.layer.columns);
  const float eps = context.layer.norm.value().eps;
  const float mean = form == NormRoot::kFusedRsqrt && format == kF32
                         ? fmaf(sum_of_squares, 1 / count, eps)
                         : RoundTo(format, RoundTo(format, sum_of_squares / count) + eps);
  const float root = form == NormRoot::kExact      ? static_cast<float>(1 / std::sqrt(double{mean}))
                     : form == NormRoot::kQuotient ? 1 / std::sqrt(mean)
                                                   : approximate::Rsqrt(mean);
  return RoundTo(context.FormatAt(Point::kRoot), root);
}

void Normalize(const Context& context, std::span<const float> row, float root,
               std::span<float> result) {
  const std::vector<float>& weight = context.layer.norm.value().weight;
  const bool weight_first = context.settings.Get(key::kNormOrder) == NormOrder::kWeightFirst;
  FloatFormat summed = context.FormatAt(Point::kResidual);
  if (summed == kF32) summed = context.FormatAt(Point::kReloaded);
  const FloatFormat normalized = context.FormatAt(Point::kNormalized);
  const FloatFormat last = context.FormatAt(Point::kResult);
  for (size_t i = 0; i < row.size(); ++i) {
    const float h = RoundTo(summed, row[i]);
    result[i] = RoundTo(last, weight_first ? RoundTo(normalized, h * weight[i]) * root
                                           : RoundTo(normalized, h * root) * weight[i]);
  }
}

Tensor ResidualOut(const Layer& layer) {
  const DType dtype = layer.norm.value().residual.value().dtype;
  const Piece all = {Selection::Of({{}, {0, layer.rows}, {}}).rows};
  const Lines sums = stages::Read({layer, layer.settings, all, *MakeCpuEngine()}, {});
  return Reinterpret(stages::TensorOf(sums, Info(dtype).format.value()), dtype, layer.output.shape);
}

Lines stages::RmsNorm(const Context& context, const Lines& rows) {
  Lines lines(rows.count, rows.width);
  ForEachLine(rows.count, rows.width, [&](int64_t line) {
    Normalize(context, rows[line], RootOf(context, SumOfSquares(context, rows[line])), lines[line]);
  });
  return lines;
}

}  // namespace fpemu::ops
