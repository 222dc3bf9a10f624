// Running a layer, and the stages that several operations share.
#include "stages.h"

#include <algorithm>
#include <numeric>

#include "fpemu/emu/host_steps.h"
#include "fpemu/emu/selection.h"
#include "fpemu/formats/block_quantizer.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/pages.h"
#include "fpemu/formats/parallel.h"

namespace fpemu::ops {

FloatFormat Context::FormatAt(Point point) const {
  const bool rounds = settings.Get(key::kRoundAt).value_or(Points()).contains(point);
  return rounds ? layer.half.value_or(kF32) : kF32;
}

std::vector<Piece> Pieces(const Layer& layer) {
  constexpr int64_t kMostValues = int64_t{1} << 24;
  const int64_t slots = layer.experts ? layer.experts->slots : 1;
  const int64_t width = std::max(2 * layer.columns, layer.experts ? layer.experts->first.n : 0);
  const int64_t most =
      layer.couples_rows ? layer.rows : std::max<int64_t>(1, 2 * kMostValues / (slots * width));
  std::vector<Piece> pieces;
  for (int64_t first = 0; first < layer.rows; first += most) {
    Piece& piece = pieces.emplace_back(
        Piece{std::vector<int64_t>(std::min(most, layer.rows - first)), {0, layer.columns}});
    std::iota(piece.rows.begin(), piece.rows.end(), first);
  }
  return pieces;
}

Lines RunStages(const Context& context) {
  const FloatEnvironment environment;
  Lines lines;
  for (const Stage& stage : context.layer.stages) lines = stage.run(context, lines);
  return lines;
}

std::vector<Lines> TraceStages(const Context& context) {
  const FloatEnvironment environment;
  std::vector<Lines> trace;
  const Lines none;
  for (const Stage& stage : context.layer.stages)
    trace.push_back(stage.run(context, trace.empty() ? none : trace.back()));
  return trace;
}

Lines ReadLines(const Tensor& matrix, std::span<const int64_t> rows) {
  Lines lines(std::ssize(rows), matrix.shape[1]);
  stages::ForEachLine(lines.count, lines.width, [&](int64_t line) {
    WidenToFloat(matrix.dtype, matrix.data + rows[line] * lines.width * matrix.item_bytes(),
                 lines.width, lines[line].data());
  });
  return lines;
}

Lines::Lines(int64_t count, int64_t width) : count(count), width(width) {
  values.reserve(count * width);
  Prefault(values.data(), count * width * static_cast<int64_t>(sizeof(float)));
  values.resize(count * width);
}

namespace stages {

void ForEachLine(int64_t count, int64_t width, const std::function<void(int64_t)>& body) {
  ParallelRuns(count, 1 + (1 << 13) / width, [&](int64_t first, int64_t end, int /*thread*/) {
    for (int64_t line = first; line < end; ++line) body(line);
  });
}

Tensor TensorOf(const Lines& lines, const FloatFormat& format) {
  if (format == kF32) return CopyTensor(DType::kF32, {lines.count, lines.width}, lines.values);
  const NewTensor tensor(DTypeOf(format), {lines.count, lines.width});
  ForEachLine(lines.count, lines.width, [&](int64_t line) {
    uint16_t* codes = tensor.as<uint16_t>() + line * lines.width;
    if (format == kBf16) {
      for (const float value : lines[line]) *codes++ = Cast(kBf16, value);
    } else {
      for (const float value : lines[line]) *codes++ = Cast(kF16, value);
    }
  });
  return tensor.tensor;
}

float StoredGlobal(const Recipe& recipe, float divisor) {
  if (recipe.nv.form == GlobalForm::kAmax) return recipe.nv.range / divisor;
  return recipe.nv.form == GlobalForm::kMultiplier ? 1 / divisor : divisor;
}

Quantized QuantizeUnder(const Tensor& x, const Recipe& recipe, const std::vector<float>& divisors) {
  QuantizeOptions options;
  if (recipe.nv.form == GlobalForm::kNone) return Quantize(x, recipe);
  if (std::ranges::adjacent_find(divisors, std::not_equal_to()) == divisors.end()) {
    options.global = StoredGlobal(recipe, divisors.empty() ? 1 : divisors.front());
  } else {
    for (const float divisor : divisors) options.globals.push_back(StoredGlobal(recipe, divisor));
  }
  return Quantize(x, recipe, options);
}

Lines Read(const Context& context, const Lines& /*none*/) {
  Lines lines = ReadLines(context.layer.x, context.piece.rows);
  if (!context.layer.norm || !context.layer.norm->residual) return lines;
  const Lines residual = ReadLines(*context.layer.norm->residual, context.piece.rows);
  std::ranges::transform(lines.values, residual.values, lines.values.begin(), std::plus());
  return lines;
}

Lines Product(const Context& context, const Lines& /*none*/) {
  const Problem& problem = context.layer.product.value();
  const std::vector<int64_t>& rows = context.piece.rows;
  const Range columns = context.layer.splits_columns ? context.piece.columns : Range{0, problem.n};
  Arithmetic arithmetic = ArithmeticOf(ProductArithmetic(context.settings));
  arithmetic.activation_form =
      context.settings.Get(key::kActivationForm).value_or(arithmetic.activation_form);
  const FloatFormat format = context.FormatAt(Point::kProduct);

  Lines lines(std::ssize(rows), columns.count);
  for (size_t first = 0; first < rows.size();) {
    Selection selection = Selection::Of({{rows[first] / problem.m, 1}, {}, columns});
    for (size_t i = first; i < rows.size() && rows[i] / problem.m == selection.batches[0]; ++i)
      selection.rows.push_back(rows[i] % problem.m);
    std::ranges::transform(RunSums(Extract(problem, selection), arithmetic, context.engine),
                           lines[static_cast<int64_t>(first)].begin(),
                           [&](float value) { return RoundTo(format, value); });
    first += selection.rows.size();
  }
  return lines;
}

Lines Gate(const Context& context, const Lines& halves) {
  const Activation& activation = context.layer.activation;
  const GateOrder& order = context.layer.gate_order;
  const ActivationForm form = context.settings.Get(key::kActivationForm).value_or(ActivationForm{});
  const ActivationSteps steps = {context.FormatAt(Point::kExponential),
                                 context.FormatAt(Point::kSigmoid)};
  const FloatFormat activated = context.FormatAt(Point::kActivation);
  const FloatFormat result = context.FormatAt(Point::kResult);

  Lines lines(halves.count, halves.width / 2);
  const int64_t run = order.run == 0 ? lines.width : order.run;
  ForEachLine(lines.count, lines.width, [&](int64_t line) {
    const float weight = RouterWeight(context, RouterIn::kIntermediate, line);
    for (int64_t first = 0; first < lines.width; first += run) {
      const float* gates = &halves[line][order.Place(false, first, lines.width)];
      const float* ups = &halves[line][order.Place(true, first, lines.width)];
      for (int64_t i = 0; i < run; ++i) {
        float up = ClampedUp(activation, ups[i]);
        if (activation.shift != 0) up = RoundTo(activated, up);
        const float gate = RoundTo(activated, Activated(activation, form, gates[i], steps));
        lines[line][first + i] = RoundTo(result, gate * up * weight);
      }
    }
  });
  return lines;
}

}  // namespace stages
}  // namespace fpemu::ops
