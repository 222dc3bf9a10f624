#include "layers/flips.h"

#include <Eigen/Core>

#include "fpemu/formats/parallel.h"
#include "judge/rounding/partial_sums.h"

namespace fpemu::layers {
namespace {

// The scale of each element of some lines, without the global one.
class ScalesOfLines {
 public:
  explicit ScalesOfLines(const Quantized& quantized)
      : values_(Values(quantized.scales)),
        across_(quantized.scales.rank() == 2 ? quantized.scales.shape[1] : 0),
        block_(quantized.tile_rows != 0 ? quantized.tile_columns : quantized.format.block) {}

  double operator()(int64_t line, int64_t column) const {
    return values_[line * across_ + column / block_];
  }

 private:
  std::vector<double> values_;
  int64_t across_;
  int64_t block_;
};

// How far each element may be from the one that the best arithmetic hands to the second GEMM.
Ranges ChangesOf(const Evidence& evidence, const Tier& tier) {
  const ops::Context& context = evidence.context;
  const ops::ExpertProducts& second = context.layer.experts.value().second;
  const ops::Lines& values = evidence.trace.end()[-4];
  const bool dumped = context.layer.stages.front().name != "dispatch";
  Ranges ranges(0, 0);
  ranges.low = ranges.high = values;
  if (!dumped) ranges = ResultRanges(context, evidence.trace, tier);

  if (!context.settings.Has(key::kARecipe)) {
    const Tensor& plain = evidence.trace.end()[-3].operand.at("a");
    const FloatFormat format = Info(plain.dtype).format.value();
    for (size_t i = 0; i < values.values.size(); ++i) {
      for (float* end : {&ranges.low.values[i], &ranges.high.values[i]})
        *end = RoundTo(format, *end) - RoundTo(format, values.values[i]);
    }
    return ranges;
  }
  Quantized own = QuantizeLines(context, second, values);
  own.global.reset();
  const std::vector<double> stored = Values(Dequantize(own));
  const Ranges sizes = ranges.Sizes();
  const std::array scales = {ScalesOfLines(own),
                             ScalesOfLines(QuantizeLines(context, second, sizes.low)),
                             ScalesOfLines(QuantizeLines(context, second, sizes.high))};
  const Recipe& recipe = *context.settings.Get(key::kARecipe);
  // A format whose subnormals are the whole numbers up to 127.
  constexpr FloatFormat kWholeNumbers = {"int8", 1, 7, -6, Specials::kNone};
  const FloatFormat element = recipe.floats.integers ? kWholeNumbers : recipe.format.element;
  ParallelFor(values.count, [&](int64_t line, int /*thread*/) {
    const double global = GlobalScaleOf(context, second, line);
    for (int64_t c = 0; c < values.width; ++c) {
      const double before = stored[line * values.width + c];
      double least = before;
      double most = before;
      for (const ScalesOfLines& scale : scales) {
        const auto [low, high] = StoredRange(element, scale(line, c), global * ranges.low[line][c],
                                             global * ranges.high[line][c]);
        least = std::min(least, low);
        most = std::max(most, high);
      }
      // A float scale may lie anywhere between its ends, and flip an element that neither end does.
      const double ratio = scales[2](line, c) / scales[1](line, c);
      if (recipe.has_float_scales() && least != most && ratio > 1 && ratio < 1.5) {
        least -= (ratio - 1) * std::abs(least);
        most += (ratio - 1) * std::abs(most);
      }
      ranges.low[line][c] = static_cast<float>(least - before);
      ranges.high[line][c] = static_cast<float>(most - before);
    }
  });
  return ranges;
}

}  // namespace

Flips::Flips(const Evidence& evidence, const Tier& tier, Columns& columns)
    : context_(evidence.context), changes_(ChangesOf(evidence, tier)), columns_(columns) {}

const ops::Lines& Flips::ColumnsOf(int64_t expert) {
  if (columns_.contains(expert)) return columns_.at(expert);
  const ops::Experts& experts = context_.layer.experts.value();
  ops::ExpertProducts plain = experts.second;
  plain.settings.Erase(key::kAFormat);
  const Problem problem =
      experts.ProductOf(plain, expert, {{"a", NewTensor(DType::kF32, {1, plain.k}).tensor}});
  const Operand& b = problem.branches.front().b;
  const RowReader reader(b, {b.format}, plain.k);
  ops::Lines& columns = columns_[expert] = ops::Lines(plain.k, plain.n);
  constexpr int64_t kRowsAtOnce = 16;
  ParallelRuns(plain.n, kRowsAtOnce, [&](int64_t first, int64_t end, int /*thread*/) {
    // A cache line of each column is written at once.
    for (; first < end; first += kRowsAtOnce) {
      std::vector<std::pair<float, judge::ScaledRow>> rows;
      for (int64_t n = first; n < std::min(end, first + kRowsAtOnce); ++n) {
        judge::ScaledRow row(reader, 0, n);
        const auto factor = static_cast<float>(row.unit * EpilogueInputsAt(problem, 0, 0, n).alpha);
        rows.emplace_back(factor, std::move(row));
      }
      for (int64_t j = 0; j < plain.k; ++j) {
        float* to = &columns[j][first];
        for (const auto& [factor, row] : rows) *to++ = factor * row.values()[j];
      }
    }
  });
  return columns;
}

// Least squares within the ranges, one element at a time.
std::vector<float> Flips::Explain(int64_t row, std::span<const float> errors,
                                  std::span<const float> weights,
                                  const std::function<bool(const std::vector<float>&)>& suffices) {
  constexpr int64_t kMostHeldValues = int64_t{1} << 27;
  constexpr int kMostSweeps = 256;
  using Vector = Eigen::Map<const Eigen::ArrayXf>;
  const ops::Experts& experts = context_.layer.experts.value();
  const auto size = std::ssize(errors);
  if (std::ssize(columns_) * experts.second.k * size > kMostHeldValues) columns_.clear();

  struct Candidate {
    const float* column;
    float low;  // the ends of its change, times the router's weight
    float high;
    float mass;
    float change = 0;
  };
  const Vector weight(weights.data(), size);
  std::vector<Candidate> candidates;
  for (int64_t slot = 0; slot < experts.slots; ++slot) {
    const int64_t line = row * experts.slots + slot;
    const int64_t id = experts.ids[context_.piece.rows[row] * experts.slots + slot];
    const float router = RouterWeight(context_, RouterIn::kOutput, line);
    for (int64_t j = 0; id >= 0 && j < changes_.low.width; ++j) {
      const auto [low, high] =
          std::minmax({router * changes_.low[line][j], router * changes_.high[line][j]});
      if (!(low < high)) continue;
      const float* column = ColumnsOf(id)[j].data();
      const float mass = (Vector(column, size).square() * weight).sum();
      if (mass > 0 && std::isfinite(mass)) candidates.push_back({column, low, high, mass});
    }
  }
  std::ranges::stable_sort(candidates, std::greater(), [](const Candidate& x) {
    return (x.high - x.low) * (x.high - x.low) * x.mass;
  });

  Eigen::ArrayXf left = Vector(errors.data(), size);
  std::vector<float> change(size);
  for (int sweep = 0; sweep < kMostSweeps && !candidates.empty(); ++sweep) {
    const float before = (left.square() * weight).sum();
    for (Candidate& x : candidates) {
      const Vector column(x.column, size);
      const float next =
          std::clamp(x.change + (left * column * weight).sum() / x.mass, x.low, x.high);
      if (next != x.change) left -= (next - x.change) * column;
      x.change = next;
    }
    Eigen::ArrayXf::Map(change.data(), size) = Vector(errors.data(), size) - left;
    if (suffices(change) || !((left.square() * weight).sum() < 0.995F * before)) break;
  }
  return change;
}

}  // namespace fpemu::layers
