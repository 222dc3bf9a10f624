#include "layers/ranges.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "fpemu/emu/host_steps.h"
#include "fpemu/emu/reference.h"
#include "fpemu/formats/parallel.h"
#include "judge/rounding/across.h"

namespace fpemu::layers {
namespace {

// What a few f32 operations in another order can change, as a share of their result.
constexpr double kFewUlps = 0x1p-21;

judge::Interval Rounded(const FloatFormat& format, const judge::Interval& x) {
  const double slack = kFewUlps * std::max(std::abs(x.low), std::abs(x.high)) + 0x1p-126;
  return {RoundTo(format, static_cast<float>(x.low - slack)),
          RoundTo(format, static_cast<float>(x.high + slack))};
}

judge::Interval Times(const judge::Interval& x, const judge::Interval& y) {
  const auto [low, high] =
      std::minmax({x.low * y.low, x.low * y.high, x.high * y.low, x.high * y.high});
  return {low, high};
}

void Store(Ranges& ranges, int64_t line, int64_t column, const judge::Interval& x) {
  ranges.low[line][column] = static_cast<float>(x.low);
  ranges.high[line][column] = static_cast<float>(x.high);
}

// Row r of the product goes into line lines[r]. The product has one batch.
void AddProductRanges(const ops::Context& context, const Problem& whole, const Tier& tier,
                      std::span<const int64_t> lines, Ranges& ranges) {
  Arithmetic declared = ArithmeticOf(ops::ProductArithmetic(context.layer.settings));
  const Problem product = Prepared(whole, std::exchange(declared.preparation, {}));
  const judge::Bound bound =
      judge::Bound(EpilogueOf(product, declared), product.k).WithRate(tier.rate);
  std::vector<std::vector<float>> sums;
  std::vector<RowReader> readers;
  for (size_t branch = 0; branch < product.branches.size(); ++branch) {
    sums.push_back(RunSums(SumsOnly(product, branch), {}, context.engine));
    const Operand& b = product.branches[branch].b;
    readers.emplace_back(b, Reading{b.format}, product.k);
  }
  const RowReader of_a(product.a, {product.a.format}, product.k);
  std::vector<judge::ScaledRow> rows(product.m);
  ParallelFor(product.m, [&](int64_t r, int /*thread*/) { rows[r] = {of_a, 0, r}; });

  ParallelFor(product.n, [&](int64_t c, int /*thread*/) {
    std::vector<judge::ScaledRow> columns;
    columns.reserve(readers.size());
    for (const RowReader& reader : readers) columns.emplace_back(reader, 0, c);
    for (int64_t r = 0; r < product.m; ++r) {
      EpilogueInputs inputs = EpilogueInputsAt(product, 0, r, c);
      inputs.sum = sums.front()[r * product.n + c];
      inputs.sum2 = sums.back()[r * product.n + c];
      judge::PerBranch errors = {};
      for (size_t i = 0; i < columns.size(); ++i) {
        errors[i] = bound.SumError(judge::TypicalTotal(sums[i][r * product.n + c],
                                                       AccAt(product, {0, r, c}),
                                                       MeasurePartialSums(rows[r], columns[i])));
      }
      Store(ranges, lines[r], c, bound.Outputs(inputs, errors));
    }
  });
}

Ranges GemmRanges(const ops::Context& context, const Tier& tier) {
  const Problem& problem = context.layer.product.value();
  const std::vector<int64_t>& rows = context.piece.rows;
  Ranges ranges(std::ssize(rows), problem.n);
  std::map<int64_t, std::vector<int64_t>> by_batch;
  for (int64_t line = 0; line < std::ssize(rows); ++line)
    by_batch[rows[line] / problem.m].push_back(line);
  for (const auto& [batch, lines] : by_batch) {
    Selection selection = Selection::Of({{batch, 1}, {}, {0, problem.n}});
    for (const int64_t line : lines) selection.rows.push_back(rows[line] % problem.m);
    AddProductRanges(context, Extract(problem, selection), tier, lines, ranges);
  }
  return ranges;
}

// Takes the ranges of a product through what follows it in the same stage.
Ranges Finished(const ops::Context& context, Ranges ranges) {
  const FloatFormat format = context.FormatAt(Point::kProduct);
  ParallelFor(ranges.low.count, [&](int64_t line, int /*thread*/) {
    const double weight = RouterWeight(context, RouterIn::kProduct, line);
    for (int64_t c = 0; c < ranges.low.width; ++c) {
      Store(ranges, line, c,
            Rounded(format, Times({ranges.low[line][c], ranges.high[line][c]}, {weight, weight})));
    }
  });
  return ranges;
}

Ranges GateRanges(const ops::Context& context, const ops::Lines& low, const ops::Lines& high,
                  const Tier& tier) {
  const ops::Layer& layer = context.layer;
  const ActivationSteps steps = {tier.narrow_activation ? layer.half.value() : kF32,
                                 tier.narrow_activation ? kF32 : context.FormatAt(Point::kSigmoid)};
  const FloatFormat activated = context.FormatAt(Point::kActivation);
  const FloatFormat result = context.FormatAt(Point::kResult);
  Ranges ranges(low.count, low.width / 2);
  ParallelFor(low.count, [&](int64_t line, int /*thread*/) {
    const double weight = RouterWeight(context, RouterIn::kIntermediate, line);
    for (int64_t i = 0, count = ranges.low.width; i < count; ++i) {
      const int64_t g = layer.gate_order.Place(false, i, count);
      const int64_t u = layer.gate_order.Place(true, i, count);
      judge::Interval up = {ClampedUp(layer.activation, low[line][u]),
                            ClampedUp(layer.activation, high[line][u])};
      if (layer.activation.shift != 0) up = Rounded(activated, up);
      const judge::Interval gate =
          Rounded(activated,
                  judge::ActivationRange(layer.activation, steps, {low[line][g], high[line][g]}));
      Store(ranges, line, i, Rounded(result, Times(Times(gate, up), {weight, weight})));
    }
  });
  return ranges;
}

Ranges NormRanges(const ops::Context& context, const ops::Lines& rows) {
  // As judge::Floor has it for a sum, and then an approximate root.
  const auto share = static_cast<float>(0x1p-22 * (std::sqrt(rows.width) + 8));
  Ranges ranges(rows.count, rows.width);
  ParallelFor(rows.count, [&](int64_t line, int /*thread*/) {
    const float sum = SumOfSquares(context, rows[line]);
    const float slack = context.FormatAt(Point::kRoot) == kF32 ? kFewUlps : 0;
    Normalize(context, rows[line], RootOf(context, sum * (1 + share)) * (1 - slack),
              ranges.low[line]);
    Normalize(context, rows[line], RootOf(context, sum * (1 - share)) * (1 + slack),
              ranges.high[line]);
    for (int64_t c = 0; c < rows.width; ++c) {
      if (ranges.low[line][c] > ranges.high[line][c])
        std::swap(ranges.low[line][c], ranges.high[line][c]);
    }
  });
  return ranges;
}

}  // namespace

Ranges Ranges::Sizes() const {
  Ranges sizes(low.count, low.width);
  for (size_t i = 0; i < low.values.size(); ++i) {
    sizes.low.values[i] = std::max({low.values[i], -high.values[i], 0.0F});
    sizes.high.values[i] = std::max(-low.values[i], high.values[i]);
  }
  return sizes;
}

std::vector<Tier> TiersOf(const Problem& whole, const Settings& settings) {
  constexpr int64_t kOutputs = 512;
  const Settings own = ops::ProductArithmetic(settings);
  Arithmetic declared = ArithmeticOf(own);
  Selection selection = Selection::Of({{0, 1}, {0, std::min<int64_t>(whole.m, 16)}, {}});
  const int64_t columns = std::min(whole.n, kOutputs / std::ssize(selection.rows));
  for (int64_t i = 0; i < columns; ++i) selection.columns.push_back(whole.n * i / columns);
  Problem product = Prepared(Extract(whole, selection), std::exchange(declared.preparation, {}));
  product.out = Matrix{Emulate(product, {}, *MakeCpuEngine()), product.out_placement};
  const judge::Specimen specimen(product, Selection::Of(WholeOutput(product)),
                                 judge::Bound(EpilogueOf(product, declared), product.k),
                                 [](const Position&) -> uint8_t { return 0; });

  const double floor = judge::Floor(product, own).most;
  std::vector<Tier> tiers = {{"f32 sums in any order", floor}};
  if (specimen.size() == 0) return tiers;
  for (const judge::Family& family : HonestFamilies(specimen, own, declared, std::nullopt)) {
    const judge::Measured measured(specimen, family);
    const double rate = floor + measured.whole_rate + 2 * family.half_ulp;
    if (family.keeps_f32()) {
      tiers.front().rate = std::max(tiers.front().rate, rate);
    } else {
      const auto [least, most] = std::ranges::minmax(measured.gains);
      tiers.push_back({family.name, rate, std::max({-least, most, family.half_ulp / 4})});
    }
  }
  // A tier that is hardly wider than the next adds only work.
  std::ranges::stable_sort(tiers.begin() + 1, tiers.end(), {}, &Tier::rate);
  for (size_t i = tiers.size() - 1; i > 1; --i) {
    if (tiers[i].rate < 2 * tiers[i - 1].rate)
      tiers.erase(tiers.begin() + static_cast<int64_t>(i) - 1);
  }
  return tiers;
}

Problem ProductOfPiece(const ops::Context& context, const std::vector<ops::Lines>& trace,
                       bool last) {
  const ops::Layer& layer = context.layer;
  if (layer.product) return *layer.product;
  const ops::Experts& experts = layer.experts.value();
  const std::vector<std::vector<int64_t>> by_expert = LinesByExpert(context);
  const auto busiest = std::ranges::max_element(by_expert, {}, &std::vector<int64_t>::size);
  if (busiest->empty()) return experts.first.sample;
  return experts.ProductOf(
      last ? experts.second : experts.first, busiest - by_expert.begin(),
      ops::OperandOfLines((last ? trace.end()[-3] : trace[0]).operand, *busiest));
}

Ranges ExpertRanges(const ops::Context& context, const ops::ExpertProducts& products,
                    const ops::Lines& operand, const Tier& tier) {
  const ops::Experts& experts = context.layer.experts.value();
  const std::vector<std::vector<int64_t>> by_expert = LinesByExpert(context);
  Ranges ranges(operand.count, products.n);
  for (int64_t expert = 0; expert < experts.count; ++expert) {
    const std::vector<int64_t>& lines = by_expert[expert];
    if (lines.empty()) continue;
    AddProductRanges(
        context, experts.ProductOf(products, expert, ops::OperandOfLines(operand.operand, lines)),
        tier, lines, ranges);
  }
  return ranges;
}

Ranges ResultRanges(const ops::Context& context, const std::vector<ops::Lines>& trace,
                    const Tier& tier) {
  const ops::Layer& layer = context.layer;
  if (layer.stages.back().name == "read") {
    Ranges exact(0, 0);
    exact.low = exact.high = trace.front();
    return exact;
  }
  if (layer.norm) return NormRanges(context, trace.front());
  if (!layer.product && !layer.experts)
    return GateRanges(context, trace.front(), trace.front(), tier);
  Ranges sums = Finished(
      context, layer.product ? GemmRanges(context, tier)
                             : ExpertRanges(context, layer.experts->first, trace.front(), tier));
  return layer.stages.size() == 1 ? sums : GateRanges(context, sums.low, sums.high, tier);
}

std::pair<double, double> StoredRange(const FloatFormat& element, double scale, double low,
                                      double high) {
  if (scale == 0) return {0, 0};
  const auto stored = [&](double value, double side) {
    return scale *
           Decode(element, Encode(element, (value + side * kFewUlps * std::abs(value)) / scale,
                                  Rounding::kNearestEven, Overflow::kSaturate));
  };
  return {stored(low, -1), stored(high, 1)};
}

}  // namespace fpemu::layers
