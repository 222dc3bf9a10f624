// The stages of a MoE layer. A line is one slot of one token.
#include <algorithm>
#include <numeric>

#include "fpemu/emu/host_steps.h"
#include "fpemu/emu/selection.h"
#include "fpemu/formats/parallel.h"
#include "stages.h"

namespace fpemu::ops {
namespace {

// The index of a line among all tokens' slots.
int64_t PairOf(const Context& context, int64_t line) {
  const int64_t slots = context.layer.experts.value().slots;
  return context.piece.rows[line / slots] * slots + line % slots;
}

int64_t LineCount(const Context& context) {
  return std::ssize(context.piece.rows) * context.layer.experts.value().slots;
}

// RoundTo for a whole line. For bf16 it is an addition on the bits, which the compiler vectorizes.
void RoundAll(const FloatFormat& format, std::span<float> values) {
  if (format == kBf16) {
    for (float& value : values) {
      const auto bits = std::bit_cast<uint32_t>(value);
      const uint32_t rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
      value = std::bit_cast<float>((bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFF0000 : rounded);
    }
  } else if (format != kF32) {
    for (float& value : values) value = RoundTo(format, value);
  }
}

// The format that a GEMM takes floats in, where no recipe quantizes them.
FloatFormat PlainFormat(const Layer& layer) {
  return layer.x.dtype == DType::kF32 ? kF32 : layer.half.value_or(kF32);
}

// `x` has a row for each line.
Quantized QuantizeRows(const Context& context, const ExpertProducts& products, const Tensor& x) {
  const Key<const Recipe*> form = products.digit == "1" ? key::kXRecipe : key::kHRecipe;
  const Recipe& recipe = *context.settings.Get(context.settings.Has(form) ? form : key::kARecipe);
  if (products.static_scale) return Quantize(x, recipe, {.global = products.static_scale});
  std::vector<float> divisors(x.shape[0]);
  for (int64_t line = 0; line < x.shape[0]; ++line)
    divisors[line] = GlobalScaleOf(context, products, line);
  if (!recipe.floats.given) return stages::QuantizeUnder(x, recipe, divisors);

  Lines scaled = ReadLines(x, Selection::Of({{}, {0, x.shape[0]}, {}}).rows);
  for (int64_t line = 0; line < scaled.count; ++line) {
    for (float& value : scaled[line]) value *= divisors[line];
  }
  return Quantize(stages::TensorOf(scaled, kF32), recipe, {.global = 1.0F});
}

Lines AsOperand(const Context& context, const ExpertProducts& products, const Tensor& x) {
  Lines lines;
  lines.count = x.shape[0];
  lines.operand["a"] = x;
  if (!context.settings.Has(key::kARecipe)) return lines;
  const Quantized quantized = QuantizeRows(context, products, x);
  lines.operand = {{"a", CodesAsOperand(quantized)}, {"sfa", quantized.scales}};
  return lines;
}

// What a quantizer gets: a tensor of the 16-bit type if the values have been rounded to it.
Tensor QuantizerInput(const Context& context, const Lines& lines) {
  const bool plain = !context.settings.Has(key::kARecipe);
  return stages::TensorOf(lines,
                          plain ? PlainFormat(context.layer) : context.FormatAt(Point::kResult));
}

Lines Multiply(const Context& context, const ExpertProducts& products, const Lines& input,
               Range columns) {
  const Experts& experts = context.layer.experts.value();
  const Arithmetic arithmetic = ArithmeticOf(ProductArithmetic(context.settings));
  const std::vector<std::vector<int64_t>> by_expert = LinesByExpert(context);
  Lines lines(input.count, columns.count);
  const auto multiply = [&](int64_t expert, int /*thread*/) {
    const std::vector<int64_t>& own = by_expert[expert];
    if (own.empty()) return;
    const Problem problem = experts.ProductOf(products, expert, OperandOfLines(input.operand, own));
    std::vector<uint32_t> codes(problem.m * columns.count);
    context.engine.Run(problem, arithmetic, {{0, 1}, {0, problem.m}, columns}, codes);
    for (int64_t r = 0; r < problem.m; ++r)
      std::memcpy(lines[own[r]].data(), &codes[r * columns.count], columns.count * sizeof(float));
  };
  // One expert's product keeps the CPU's threads busy, but not a GPU.
  if (context.engine.resident() != nullptr) {
    ParallelFor(experts.count, multiply);
  } else {
    for (int64_t expert = 0; expert < experts.count; ++expert) multiply(expert, 0);
  }
  return lines;
}

}  // namespace

float RouterWeight(const Context& context, RouterIn place, int64_t line) {
  if (!context.layer.experts ||
      context.settings.Get(key::kRouterIn).value_or(RouterIn::kOutput) != place) {
    return 1;
  }
  return context.layer.experts->weights[PairOf(context, line)];
}

float GlobalScaleOf(const Context& context, const ExpertProducts& products, int64_t line) {
  const int64_t id = context.layer.experts.value().ids[PairOf(context, line)];
  return products.global_scales.empty() ? 1 : products.global_scales[std::max<int64_t>(id, 0)];
}

std::vector<std::vector<int64_t>> LinesByExpert(const Context& context) {
  const Experts& experts = context.layer.experts.value();
  std::vector<std::vector<int64_t>> lines(experts.count);
  for (int64_t line = 0; line < LineCount(context); ++line) {
    if (const int64_t id = experts.ids[PairOf(context, line)]; id >= 0) lines[id].push_back(line);
  }
  return lines;
}

TensorMap OperandOfLines(const TensorMap& operand, std::span<const int64_t> lines) {
  TensorMap some = operand;
  for (auto& [name, tensor] : some) {
    if (tensor.rank() < 2) continue;  // one scale for all
    const NewTensor rows(tensor.dtype, {std::ssize(lines), tensor.shape[1]});
    const int64_t bytes = tensor.shape[1] * tensor.item_bytes();
    for (size_t i = 0; i < lines.size(); ++i)
      std::memcpy(rows.data + i * bytes, tensor.data + lines[i] * bytes, bytes);
    tensor = rows.tensor;
  }
  return some;
}

Quantized QuantizeLines(const Context& context, const ExpertProducts& products,
                        const Lines& lines) {
  return QuantizeRows(context, products, QuantizerInput(context, lines));
}

namespace stages {

Lines Dispatch(const Context& context, const Lines& /*none*/) {
  const Layer& layer = context.layer;
  const ExpertProducts& products = layer.experts.value().first;
  std::vector<int64_t> tokens(LineCount(context));
  for (size_t line = 0; line < tokens.size(); ++line)
    tokens[line] = context.piece.rows[line / layer.experts->slots];
  if (layer.x_scales) {
    Lines lines;
    lines.count = std::ssize(tokens);
    lines.operand = OperandOfLines({{"a", layer.x}, {"sfa", *layer.x_scales}}, tokens);
    return lines;
  }
  if (context.settings.Get(key::kRouterIn) != RouterIn::kInput) {
    const bool by_expert =
        std::ranges::adjacent_find(products.global_scales, std::not_equal_to()) !=
        products.global_scales.end();
    if (by_expert)
      return AsOperand(context, products, OperandOfLines({{"a", layer.x}}, tokens).at("a"));
    // All slots of a token get the same codes, so the token is quantized once.
    Lines lines =
        AsOperand(context, products, OperandOfLines({{"a", layer.x}}, context.piece.rows).at("a"));
    for (size_t line = 0; line < tokens.size(); ++line)
      tokens[line] = static_cast<int64_t>(line) / layer.experts->slots;
    lines.count = std::ssize(tokens);
    lines.operand = OperandOfLines(lines.operand, tokens);
    return lines;
  }

  const FloatFormat format = PlainFormat(layer);
  Lines weighted = ReadLines(layer.x, tokens);
  for (int64_t line = 0; line < weighted.count; ++line) {
    const float weight = RoundTo(format, RouterWeight(context, RouterIn::kInput, line));
    for (float& value : weighted[line]) value *= weight;
  }
  return AsOperand(context, products, TensorOf(weighted, format));
}

Lines FirstProduct(const Context& context, const Lines& tokens) {
  const ExpertProducts& products = context.layer.experts.value().first;
  return Multiply(context, products, tokens, {0, products.n});
}

Lines StoreProduct(const Context& context, const Lines& sums) {
  const FloatFormat format = context.FormatAt(Point::kProduct);
  Lines lines = sums;
  ForEachLine(lines.count, lines.width, [&](int64_t line) {
    const float weight = RouterWeight(context, RouterIn::kProduct, line);
    for (float& value : lines[line]) value *= weight;
    RoundAll(format, lines[line]);
  });
  return lines;
}

Lines Requantize(const Context& context, const Lines& intermediate) {
  return AsOperand(context, context.layer.experts.value().second,
                   QuantizerInput(context, intermediate));
}

Lines SecondProduct(const Context& context, const Lines& intermediate) {
  return Multiply(context, context.layer.experts.value().second, intermediate,
                  context.piece.columns);
}

Lines Combine(const Context& context, const Lines& by_slot) {
  const Experts& experts = context.layer.experts.value();
  const SumOrder order = context.settings.Get(key::kSumOrder).value_or(SumOrder::kSlots);
  const bool by_expert = order == SumOrder::kExperts || order == SumOrder::kExpertsFused;
  const FloatFormat router = context.FormatAt(Point::kRouter);
  const FloatFormat expert = context.FormatAt(Point::kExpert);
  const FloatFormat weighted = context.FormatAt(Point::kWeighted);
  const FloatFormat total = context.FormatAt(Point::kTotal);
  const bool fused =
      (order == SumOrder::kSlotsFused || order == SumOrder::kExpertsFused) && weighted == kF32;

  Lines sums(by_slot.count / experts.slots, by_slot.width);
  ForEachLine(sums.count, sums.width * experts.slots, [&](int64_t row) {
    const auto id = [&](int64_t line) { return experts.ids[PairOf(context, line)]; };
    std::vector<int64_t> lines(experts.slots);
    std::iota(lines.begin(), lines.end(), row * experts.slots);
    std::erase_if(lines, [&](int64_t line) { return id(line) < 0; });
    if (by_expert) std::ranges::stable_sort(lines, {}, id);
    std::vector<float> terms(by_slot.width);
    for (const int64_t line : lines) {
      const float weight = RoundTo(router, RouterWeight(context, RouterIn::kOutput, line));
      const std::span<float> sum = sums[row];
      std::ranges::copy(by_slot[line], terms.begin());
      RoundAll(expert, terms);
      if (fused) {
        for (size_t n = 0; n < terms.size(); ++n) sum[n] = fmaf(weight, terms[n], sum[n]);
      } else {
        for (float& term : terms) term *= weight;
        RoundAll(weighted, terms);
        for (size_t n = 0; n < terms.size(); ++n) sum[n] += terms[n];
      }
      RoundAll(total, sum);
    }
  });
  return sums;
}

}  // namespace stages
}  // namespace fpemu::ops
