#include "layers/check.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/names.h"
#include "judge/runs.h"
#include "layers/diagnosis/diagnose.h"
#include "layers/stage_drift.h"

namespace fpemu::layers {
namespace {

Report Verified(const Case& input, const Resolver& resolve, Engine& engine,
                const VerifyOptions& options) {
  const ops::Layer layer = resolve(input);
  Hearing hearing = Hear(layer, engine, options.progress);
  if (!hearing.passes() || options.study_drift) ops::RequireOnHost(layer);
  if (hearing.lenient || (!hearing.passes() && options.diagnose))
    Diagnose(input, resolve, hearing, engine, options.progress);
  if (hearing.passes() && !hearing.doubt.empty())
    throw Inconclusive("this case cannot tell a right kernel from a wrong one: " + hearing.doubt);
  if (options.study_drift)
    hearing.report.layer.value().stages = StudyStages(layer, hearing.arithmetic, engine);
  return std::move(hearing.report);
}

// The dump of a MoE layer's intermediate, with a row for each slot of each token.
Tensor IntermediateOf(const Case& input, const ops::Layer& layer) {
  const ops::Experts& experts = layer.experts.value();
  const Tensor& h = input.tensors.at("h");
  const int64_t width = experts.second.k;
  const bool floats = h.dtype == DType::kF32 || h.dtype == DType::kBf16 || h.dtype == DType::kF16;
  if (!floats || h.rank() < 2 || h.shape.back() != width ||
      h.items() != std::ssize(experts.ids) * width) {
    Fail("\"h\" is {}, but it must be the gate's result in floats, {}, in the order of the tokens.",
         Describe(h), ToString({layer.rows, experts.slots, width}));
  }
  return Reinterpret(h, h.dtype, {std::ssize(experts.ids), width});
}

// From the tokens to the dump. Each slot that has an expert becomes a token of its own.
ops::Layer UpToIntermediate(const Case& input) {
  ops::Layer layer = ops::ResolveLayer(input);
  ops::Experts& experts = layer.experts.value();
  const Tensor h = IntermediateOf(input, layer);
  std::vector<int64_t> pairs;
  std::vector<int64_t> tokens;
  for (int64_t pair = 0; pair < std::ssize(experts.ids); ++pair) {
    if (experts.ids[pair] < 0) continue;
    experts.ids[pairs.size()] = experts.ids[pair];
    experts.weights[pairs.size()] = experts.weights[pair];
    pairs.push_back(pair);
    tokens.push_back(pair / experts.slots);
  }
  if (pairs.empty()) Fail("no token goes to any expert of this rank, so \"h\" holds nothing.");
  experts.ids.resize(pairs.size());
  layer.work /= std::exchange(experts.slots, 1);
  const auto rows_of = [](const Tensor& matrix, const std::vector<int64_t>& rows) {
    return ops::OperandOfLines({{"a", matrix}}, rows).at("a");
  };
  layer.x = rows_of(layer.x, tokens);
  if (layer.x_scales) layer.x_scales = rows_of(*layer.x_scales, tokens);
  layer.rows = std::ssize(pairs);
  layer.columns = h.shape[1];
  layer.splits_columns = false;
  layer.stages.erase(std::ranges::find(layer.stages, "requantize", &ops::Stage::name),
                     layer.stages.end());
  layer.output = {.name = "h",
                  .shape = {layer.rows, layer.columns},
                  .format = Info(h.dtype).format.value(),
                  .codes = rows_of(h, pairs)};
  return layer;
}

// From the dump to the output.
ops::Layer FromIntermediate(const Case& input) {
  ops::Layer layer = ops::ResolveLayer(input);
  const auto read = [h = IntermediateOf(input, layer)](const ops::Context& context,
                                                       const ops::Lines&) {
    const ops::Experts& experts = context.layer.experts.value();
    std::vector<int64_t> pairs;
    for (const int64_t row : context.piece.rows) {
      for (int64_t slot = 0; slot < experts.slots; ++slot)
        pairs.push_back(row * experts.slots + slot);
    }
    ops::Lines lines = ops::ReadLines(h, pairs);
    for (int64_t line = 0; line < lines.count; ++line) {
      if (experts.ids[pairs[line]] < 0) std::ranges::fill(lines[line], 0);
    }
    return lines;
  };
  layer.stages.erase(layer.stages.begin(),
                     std::ranges::find(layer.stages, "requantize", &ops::Stage::name));
  layer.stages.insert(layer.stages.begin(), {"read", read});
  return layer;
}

// x + residual, in the place of the norm.
ops::Layer UpToResidual(const Case& input) {
  ops::Layer layer = ops::ResolveLayer(input);
  const Tensor& sums = input.tensors.at("residual_out");
  if (sums.dtype != layer.norm.value().residual.value().dtype) {
    Fail("\"residual_out\" is {}, but it must have the dtype of \"residual\".", Describe(sums));
  }
  layer.stages.pop_back();
  layer.settings = {};
  layer.couples_rows = false;
  layer.output = {.name = "residual_out",
                  .shape = layer.output.shape,
                  .format = Info(sums.dtype).format.value(),
                  .codes = Reinterpret(sums, sums.dtype, {layer.rows, layer.columns})};
  return layer;
}

}  // namespace

std::vector<Part> CheckLayer(const Case& input, Engine& engine, const VerifyOptions& options) {
  const FloatEnvironment environment;
  const std::string op = Name(ops::OperationOf(input).op);
  if (!input.tensors.contains("out")) FailMissingTensor(input, "out");
  std::vector<std::string> unused = ops::IgnoredTensors(input);
  if (const auto run = std::ranges::find_if(unused, judge::IsFurtherRun); run != unused.end())
    Fail("only a plain product takes a further run such as \"{}\". Check each as \"out\".", *run);

  std::vector<Part> parts;
  if (op == "moe" && input.tensors.contains("h")) {
    const Report first = Verified(input, UpToIntermediate, engine, options);
    Case rest = input;
    if (const auto place = first.layer.value().steps.Get(key::kRouterIn))
      rest.settings.Set(key::kRouterIn, *place);
    parts = {{"h", first}, {"out", Verified(rest, FromIntermediate, engine, options)}};
  } else {
    parts = {{op, Verified(input, ops::ResolveLayer, engine, options)}};
  }
  if (input.tensors.contains("residual_out")) {
    VerifyOptions plain = options;
    plain.diagnose = false;
    parts.push_back({"residual", Verified(input, UpToResidual, engine, plain)});
  }
  for (std::string& name : unused) name = fmt::format("\"{}\"", name);
  if (!unused.empty()) {
    std::get<Report>(parts.front().report)
        .warnings.push_back(fmt::format("The case's {} went unused.", ListNames(unused, "and")));
  }
  return parts;
}

}  // namespace fpemu::layers
