#include "fpemu/ops/emulate.h"

#include <algorithm>
#include <utility>

#include "fpemu/emu/groups.h"
#include "fpemu/emu/like.h"
#include "fpemu/emu/selection.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/ops/coded.h"

namespace fpemu::ops {
namespace {

Tensor ScalesInLayout(const Tensor& scales, const Layout& layout) {
  if (layout.name == "linear") return scales;
  if (layout.name != "packed_ue8m0") return ToLayout(scales, layout);
  std::vector<uint8_t> exponents;
  for (const double scale : Values(scales)) {
    exponents.push_back(Encode(kE8M0, scale));
    if (Decode(kE8M0, exponents.back()) != scale)
      Fail("packed_ue8m0 holds powers of two, but the recipe gives {}.", scale);
  }
  return ToLayout(CopyTensor(DType::kE8M0, scales.shape, exponents), layout);
}

// A quantizer keeps the form of its global scale, which a divisor would round.
TensorMap EmulateQuantizer(const Case& input, const Layer& layer) {
  const Recipe* recipe = input.settings.Get(key::kARecipe);
  if (recipe == nullptr)
    Fail("name the quantizer with {} (see `fpemu list recipes`).", advice::Option(key::kARecipe));
  if (input.settings.Get(key::kCodeRounding) == CodeRounding::kStochastic)
    Fail("stochastic rounding has no one right result to emulate. `fpemu verify` checks it.");
  const auto numbers = [&](const std::string& name) {
    const std::vector<double> values = Values(input.tensors.at(name));
    return std::vector<float>(values.begin(), values.end());
  };
  QuantizeOptions options = {.amax = input.settings.Get(key::kAAmax)};
  const std::string own = std::string("x") + GlobalSuffix(recipe->nv.form);
  if (recipe->floats.given) {
    options.global = numbers("x_scale").front();
  } else if (recipe->nv.form != GlobalForm::kNone && input.tensors.contains(own)) {
    options.globals = numbers(own);
    if (options.globals.size() == 1) options.global = std::exchange(options.globals, {}).front();
  } else if (input.tensors.contains("x_amax") && numbers("x_amax").size() == 1) {
    options.amax = numbers("x_amax").front();
  } else if (!layer.output.global_scales.empty() && recipe->nv.form != GlobalForm::kNone) {
    Fail("{} keeps its global scale as \"{}\". Give it in that form.", recipe->name, own);
  }
  const bool by_row = std::ssize(options.globals) == layer.rows;
  Quantized quantized = Quantize(
      by_row ? layer.x : Reinterpret(layer.x, layer.x.dtype, layer.output.shape), *recipe, options);
  const Layout& data = input.settings.LayoutOf(key::kALayout);
  TensorMap outputs = {
      {"x_codes", data.name == "linear" ? quantized.codes : ToLayout(quantized.codes, data)},
      {"x_scale", ScalesInLayout(quantized.scales, input.settings.LayoutOf(key::kSfaLayout))}};
  if (quantized.global && !input.tensors.contains(own))
    outputs[own] = CopyTensor(DType::kF32, {}, std::vector{quantized.global->stored});
  return outputs;
}

TensorMap EmulateLayer(const Layer& layer, const Settings& settings, Engine& engine,
                       const Progress& progress) {
  Lines values(layer.rows, layer.columns);
  for (const Piece& piece : Pieces(layer)) {
    if (progress) progress("emulating", static_cast<double>(piece.rows.front()) / layer.rows);
    std::ranges::copy(RunStages({layer, settings, piece, engine}).values,
                      values[piece.rows.front()].begin());
  }
  const Piece all = {Selection::Of({{}, {0, layer.rows}, {}}).rows, {0, layer.columns}};
  const Context context = {layer, settings, all, engine};
  TensorMap outputs;
  if (layer.norm && layer.norm->residual) outputs["residual_out"] = ResidualOut(layer);
  if (!layer.output.quantized) {
    const NewTensor out(DTypeOf(layer.output.format), layer.output.shape);
    const int bytes = out.tensor.item_bytes();
    uint8_t* to = out.data;
    for (const uint32_t code : Encoded(context, values).codes)
      StoreItem(std::exchange(to, to + bytes), bytes, code);
    outputs["out"] = out.tensor;
    return outputs;
  }
  const Quantized quantized = QuantizeResult(context, values);
  const auto shaped = [&](const Tensor& matrix) {
    Shape shape = layer.output.shape;
    shape.back() = matrix.shape.back();
    const bool by_row = matrix.rank() == 2 && matrix.shape[0] == layer.rows;
    return by_row ? Reinterpret(matrix, matrix.dtype, shape) : matrix;
  };
  outputs["out"] = shaped(quantized.codes);
  if (!layer.output.scale_is_given) {
    outputs["out_scale"] =
        ScalesInLayout(shaped(quantized.scales), settings.LayoutOf(key::kOutScaleLayout));
  }
  return outputs;
}

void NoteProducts(const Problem& problem, const Settings& settings, Emulation& emulation) {
  emulation.arithmetic = ArithmeticOf(settings);
  const Plan plan = MakePlan(problem, emulation.arithmetic);
  emulation.arithmetic.widen_to = plan.widened_to;
  emulation.evidence = plan.evidence;
}

}  // namespace

Emulation Emulate(const Case& given, Engine& engine, const Progress& progress) {
  const FloatEnvironment environment;
  Emulation emulation;
  emulation.outputs = ComputeOutputs(ApplyLike(given), [&](const Case& input) -> TensorMap {
    if (IsPlainProduct(input)) {
      const Problem problem = Resolve(input);
      NoteProducts(problem, input.settings, emulation);
      return {{"out", fpemu::Emulate(problem, ArithmeticOf(input), engine, progress)}};
    }
    const Layer layer = ResolveLayer(input);
    const Settings settings = WithDefaults(layer);
    emulation.steps = settings;
    if (layer.op == Op::kQuantize) return EmulateQuantizer(input, layer);
    if (const std::optional<Problem> product = SampleProduct(layer))
      NoteProducts(*product, ProductArithmetic(settings), emulation);
    return EmulateLayer(layer, settings, engine, progress);
  });
  return emulation;
}

}  // namespace fpemu::ops
