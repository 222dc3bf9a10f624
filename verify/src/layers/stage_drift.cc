#include "layers/stage_drift.h"

#include <cmath>

#include "layers/search.h"

namespace fpemu::layers {
namespace {

template <typename Got>
double ShareOfError(const ops::Lines& right, const Got& got) {
  double errors = 0;
  double squares = 0;
  for (int64_t i = 0; i < std::ssize(right.values); ++i) {
    const double value = right.values[i];
    const double error = got(i) - value;
    if (!std::isfinite(error)) continue;
    errors += error * error;
    squares += value * value;
  }
  return squares > 0 ? std::sqrt(errors / squares) : 0;
}

double ErrorOfQuantizer(const ops::Context& context, const ops::ExpertProducts& products,
                        const ops::Lines& lines) {
  Quantized quantized = QuantizeLines(context, products, lines);
  quantized.global.reset();
  const std::vector<double> stored = Values(Dequantize(quantized));
  return ShareOfError(lines, [&](int64_t i) {
    return stored[i] / GlobalScaleOf(context, products, i / lines.width);
  });
}

}  // namespace

std::vector<StageDrift> StudyStages(const ops::Layer& layer, const Settings& arithmetic,
                                    Engine& engine) {
  const ops::Piece piece = SamplePiece(layer);
  const ops::Context context = {layer, arithmetic, piece, engine};
  Settings exact = arithmetic.WithoutArithmetic();
  if (const std::optional<RouterIn> place = arithmetic.Get(key::kRouterIn))
    exact.Set(key::kRouterIn, *place);
  const std::vector<ops::Lines> trace = TraceStages(context);
  const bool quantizes = layer.experts && arithmetic.Has(key::kARecipe);

  std::vector<StageDrift> stages;
  for (size_t i = 0; i < trace.size(); ++i) {
    const ops::Stage& stage = layer.stages[i];
    const ops::Lines input = i == 0 ? ops::Lines() : trace[i - 1];
    if (stage.name == "dispatch" && quantizes && !layer.x_scales) {
      std::vector<int64_t> tokens;
      for (const int64_t row : piece.rows) tokens.insert(tokens.end(), layer.experts->slots, row);
      stages.push_back(
          {"quantizing the tokens",
           ErrorOfQuantizer(context, layer.experts->first, ops::ReadLines(layer.x, tokens))});
    } else if (stage.name == "requantize" && quantizes) {
      stages.push_back(
          {"quantizing the intermediate", ErrorOfQuantizer(context, layer.experts->second, input)});
    } else if (stage.multiplies || !stage.points.empty()) {
      stages.push_back(
          {std::string(stage.name), ShareOfError(stage.run({layer, exact, piece, engine}, input),
                                                 [&](int64_t at) { return trace[i].values[at]; })});
    }
  }
  const ops::Coded stored = Encoded(context, trace.back());
  stages.push_back({layer.output.quantized ? "quantizing the result" : "the last cast",
                    ShareOfError(trace.back(), [&](int64_t i) { return stored.At(i); })});
  return stages;
}

}  // namespace fpemu::layers
