// From a case to a layer.
#include <algorithm>
#include <cmath>

#include "fpemu/formats/advice.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/ops/coded.h"
#include "resolving.h"

namespace fpemu::ops {
namespace {

// Names that fpemu does not define may stay in a file. Those of another operation would be ignored.
void RefuseForeignTensors(const Case& input, const Operation& own) {
  for (const std::string& name : IgnoredTensors(input)) {
    Case product = {{{name, {}}}, {}};
    bool defined = UnusedTensors(product).empty();
    for (const Operation& other : Operations()) defined |= own.op != Op::kGemm && other.Takes(name);
    if (defined) {
      Fail("\"{}\" has no place in the operation {}, and would go unchecked. Remove it.", name,
           Name(own.op));
    }
  }
}

void ResolveProduct(const Case& input, Layer& layer) {
  Case plain = input;
  for (const char* name : {"out", "out_scale", "out_global_scale"}) plain.tensors.erase(name);
  for (const AnyKey later : std::initializer_list<AnyKey>{key::kOutRecipe, key::kOutScaleLayout,
                                                          key::kGateOrder, key::kRoundAt}) {
    plain.settings.Erase(later);
  }
  const bool gated = input.settings.Has(key::kGateOrder);
  for (const AnyKey gate : std::initializer_list<AnyKey>{
           key::kActivation, key::kActivationLimit, key::kActivationSlope, key::kActivationForm}) {
    if (gated) plain.settings.Erase(gate);
  }
  const Problem& product =
      layer.product.emplace(Resolve({plain.tensors, plain.settings.Set(key::kOutDtype, kF32)}));
  MakePlan(product, ArithmeticOf(plain));
  if (gated && product.dual())
    Fail("gate_order says how one \"b\" holds gate and up, but the case has \"b1\" and \"b2\".");
  if (product.batch > 1 && input.settings.Get(key::kBatchAxis) == BatchAxis::kLast)
    Fail("a gated or quantized result needs the batch first. Permute the tensors.");
  if (!gated) layer.stages.pop_back();
  layer.output.shape = {product.batch, product.m, product.n};
  if (product.out_shape.size() == 2) layer.output.shape.erase(layer.output.shape.begin());
  layer.work = product.n * product.k * std::ssize(product.branches);
  layer.splits_columns = !gated;
  layer.half = product.a.format == Unscaled(kF16) ? kF16 : kBf16;
}

void ResolveNorm(const Case& input, Layer& layer) {
  Norm& norm = layer.norm.emplace();
  const int64_t width = layer.x.shape[1];
  const Tensor weight = FloatMatrix(input, "weight");
  if (weight.items() != width) {
    Fail("\"weight\" is {}, but the rows of \"x\" need {} numbers.",
         Describe(input.tensors.at("weight")), width);
  }
  for (const double value : Values(weight)) norm.weight.push_back(static_cast<float>(value));
  if (const std::optional<float> offset = input.settings.Get(key::kWeightOffset)) {
    for (float& value : norm.weight) value += *offset;
  }
  const Tensor& eps = input.tensors.at("eps");
  if (eps.items() != 1 || !(Values(eps)[0] >= 0))
    Fail("\"eps\" is {}, but it must be one number that is not negative.", Describe(eps));
  norm.eps = static_cast<float>(Values(eps)[0]);

  const Shape& shape = input.tensors.at("x").shape;
  for (const char* name : {"residual", "residual_out"}) {
    if (!input.tensors.contains(name)) continue;
    if (!input.tensors.contains("residual")) FailMissingTensor(input, "residual");
    if (input.tensors.at(name).shape != shape) {
      Fail("\"{}\" is {}, but it needs the shape of \"x\", {}.", name,
           Describe(input.tensors.at(name)), ToString(shape));
    }
    norm.residual = FloatMatrix(input, "residual");
  }
}

void HalveColumns(const Case& input, Layer& layer) {
  int64_t& width = layer.output.shape.back();
  const int64_t multiple = 2 * std::max<int64_t>(layer.gate_order.run, 1);
  if (width % multiple != 0) {
    Fail("\"{}\" gives rows of {} values, but gate and up together need a multiple of {}.",
         input.tensors.contains("x") ? "x" : "b", width, multiple);
  }
  width /= 2;
}

// A quantizer's global scale may come in any of its forms.
std::vector<float> GlobalScalesOf(const Case& input, const Layer& layer) {
  const std::string prefix = layer.op == Op::kQuantize ? "x" : "out";
  for (const GlobalForm form : {GlobalForm::kDivisor, GlobalForm::kMultiplier, GlobalForm::kAmax}) {
    const std::string name = prefix + GlobalSuffix(form);
    if (!input.tensors.contains(name)) continue;
    const int64_t matrices = layer.output.shape.size() > 2 ? layer.output.shape[0] : 1;
    const int64_t count = input.tensors.at(name).items() == matrices ? matrices : layer.rows;
    const std::vector<float> given = PositiveNumbers(input, name, count, "row");
    std::vector<float> divisors(layer.rows);
    for (int64_t row = 0; row < layer.rows; ++row) {
      const float own = given[row * count / layer.rows];
      divisors[row] = form == GlobalForm::kDivisor ? own
                      : form == GlobalForm::kAmax  ? kNvfp4Range / own
                                                   : 1 / own;
    }
    return divisors;
  }
  return {};
}

void ResolvePlainOutput(const Case& input, Layer& layer) {
  Output& output = layer.output;
  const std::optional<FloatFormat> declared = input.settings.Get(key::kOutDtype);
  const bool from_x = layer.op != Op::kGemm && !layer.x_scales;
  output.format = declared.value_or(from_x ? Info(layer.x.dtype).format.value() : kBf16);
  if (layer.op == Op::kGemm && !declared) output.format = kF32;
  if (input.settings.Has(key::kOutScaleLayout) ||
      (!output.global_scales.empty() && !output.codes && CodeBits(output.format) > 8)) {
    Fail("the case describes a quantized result, but has neither \"out_scale\" nor {}.",
         advice::Option(key::kOutRecipe));
  }
  if (!output.codes) return;

  const Tensor& given = input.tensors.at("out");
  const DTypeInfo& type = Info(given.dtype);
  if (!declared && (!type.format || given.dtype == DType::kF4 || given.dtype == DType::kE8M0)) {
    Fail("\"out\" is {}. If it holds a quantizer's codes, add {}. Else name its format with {}.",
         Describe(given), advice::Tensor("out_scale"), advice::Option(key::kOutDtype));
  }
  if (!declared) output.format = type.format.value();
  if (type.is_integer ? type.item_bytes * 8 != CodeBits(output.format)
                      : given.dtype != DTypeOf(output.format)) {
    Fail("\"out\" is {}, but out_dtype is {}. Save the tensor as the kernel wrote it.",
         Describe(given), output.format.name);
  }
  if (!output.global_scales.empty() && CodeBits(output.format) > 8)
    Fail("\"out_global_scale\" goes with an FP4 or FP8 result, but \"out\" is {}.",
         Describe(given));
  if (output.codes->shape != Shape{layer.rows, layer.columns})
    Fail("\"out\" is {}, but the result has the shape {}.", Describe(given),
         ToString(output.shape));
}

void ResolveOutput(const Case& input, const Operation& operation, Layer& layer) {
  Output& output = layer.output;
  output.name = operation.outputs[0];
  const std::string scales = layer.op == Op::kQuantize ? "x_scale" : "out_scale";
  const Recipe* recipe = ResultRecipe(layer, input.settings);
  if (input.tensors.contains(output.name)) output.codes = AsMatrix(input.tensors.at(output.name));
  if (input.tensors.contains(scales)) output.scales = input.tensors.at(scales);
  if (layer.op != Op::kMoe) output.global_scales = GlobalScalesOf(input, layer);
  output.quantized = output.scales || recipe != nullptr || layer.op == Op::kQuantize;
  if (!output.quantized) return ResolvePlainOutput(input, layer);

  if (input.settings.Get(key::kOutRounding) == Rounding::kTowardZero)
    Fail("out_rounding is for a cast, but this result is quantized by a recipe. Remove it.");
  if (!output.scales && (output.codes || (recipe != nullptr && recipe->floats.given)))
    FailMissingTensor(input, scales);
  const bool one_scale = output.scales && output.scales->items() == 1 &&
                         output.scales->dtype == DType::kF32 &&
                         (layer.rows > 1 || output.scales->rank() == 0);
  output.scale_is_given = recipe != nullptr ? recipe->floats.given : one_scale;
  if (output.scale_is_given) PositiveNumbers(input, scales, 1, "tensor");
  if (recipe != nullptr && layer.op != Op::kQuantize &&
      (recipe->nv.hadamard || recipe->floats.integers)) {
    Fail("{} cannot be the recipe of a fused result. Check it as a quantizer of its own.",
         recipe->name);
  }
  if (recipe != nullptr && recipe->nv.form == GlobalForm::kNone &&
      std::ranges::any_of(output.global_scales, [](float g) { return g != 1; })) {
    Fail("the case has a global scale, but {} takes none.", recipe->name);
  }
  layer.couples_rows = recipe != nullptr && !output.scale_is_given &&
                       (recipe->nv.tile_rows > 1 || recipe->floats.rows > 1);
  const bool by_row = recipe != nullptr ? recipe->floats.columns == kWhole
                                        : output.scales && output.scales->items() <= layer.rows;
  layer.splits_columns &= output.scale_is_given || !by_row;
}

void CheckPoints(const Layer& layer) {
  Points points = layer.settings.Get(key::kRoundAt).value_or(Points());
  if (!points.empty() && !layer.half)
    Fail("round_at rounds to the case's 16-bit type, but neither \"x\" nor \"out\" has one.");
  Points known;
  for (const Stage& stage : layer.stages) known.insert(stage.points.begin(), stage.points.end());
  std::erase_if(points, [&](Point point) { return known.contains(point); });
  if (points.empty()) return;
  const auto text = [](const Points& some) {
    return Settings().Set(key::kRoundAt, some).values().begin()->second;
  };
  Fail("round_at has {}, but the points of this operation are {}.", text(points), text(known));
}

}  // namespace

Tensor AsMatrix(const Tensor& tensor) {
  const int64_t columns = tensor.rank() == 0 ? 1 : tensor.shape.back();
  return Reinterpret(tensor, tensor.dtype, {columns == 0 ? 0 : tensor.items() / columns, columns});
}

Tensor FloatMatrix(const Case& input, const std::string& name) {
  Tensor tensor = input.tensors.at(name);
  const std::optional<BlockFormat> raw = input.settings.Get(key::kAFormat);
  if (Info(tensor.dtype).is_integer && raw && raw->item_bytes() == tensor.item_bytes())
    tensor.dtype = DTypeOf(raw->element);
  const DType dtype = tensor.dtype;
  if ((dtype != DType::kF32 && dtype != DType::kBf16 && dtype != DType::kF16) ||
      tensor.rank() == 0 || tensor.items() == 0) {
    Fail("\"{}\" is {}, but it must be an array of F32, BF16 or F16 that is not empty.", name,
         Describe(tensor));
  }
  return AsMatrix(tensor);
}

std::vector<float> PositiveNumbers(const Case& input, const std::string& name, int64_t count,
                                   std::string_view each) {
  const Tensor& tensor = input.tensors.at(name);
  if (tensor.items() != 1 && tensor.items() != count) {
    Fail("\"{}\" is {}, but it must be one number{}.", name, Describe(tensor),
         count == 1 ? "" : fmt::format(", or one for each {}: {}", each, count));
  }
  const std::vector<double> values = Values(tensor);
  std::vector<float> numbers(count);
  for (int64_t i = 0; i < count; ++i) {
    numbers[i] = static_cast<float>(values[i % values.size()]);
    if (!(numbers[i] > 0 && std::isfinite(numbers[i])))
      Fail("\"{}\" holds {}, but a scale must be positive and finite.", name, numbers[i]);
  }
  return numbers;
}

Layer ResolveLayer(const Case& input) {
  const FloatEnvironment environment;
  const Operation& operation = OperationOf(input);
  input.settings.RequireSuitFor(operation.op);
  for (const std::string_view name : operation.inputs) {
    if (!input.tensors.contains(std::string(name))) FailMissingTensor(input, std::string(name));
  }
  RefuseForeignTensors(input, operation);

  Layer layer = {.op = operation.op,
                 .stages = operation.stages,
                 .settings = input.settings,
                 .activation = ActivationOf(input.settings),
                 .gate_order = input.settings.Get(key::kGateOrder).value_or(GateOrder())};
  if (layer.op == Op::kGemm) {
    ResolveProduct(input, layer);
  } else if (layer.op == Op::kMoe) {
    ResolveExperts(input, layer);
  } else {
    layer.x = FloatMatrix(input, "x");
    layer.output.shape = input.tensors.at("x").shape;
    layer.work = layer.x.shape[1];
  }
  if (layer.op == Op::kRmsNorm) ResolveNorm(input, layer);
  if (layer.op != Op::kMoe && layer.stages.back().name == "gate") HalveColumns(input, layer);
  layer.columns = layer.output.shape.back();
  layer.rows = ItemCount(layer.output.shape) / layer.columns;

  ResolveOutput(input, operation, layer);
  if (CodeBits(layer.output.format) == 16) layer.half = layer.output.format;
  if (layer.x.item_bytes() == 2) layer.half = Info(layer.x.dtype).format;
  CheckPoints(layer);
  return layer;
}

std::optional<Problem> SampleProduct(const Layer& layer) {
  return layer.experts ? layer.experts->first.sample : layer.product;
}

// As in the libraries that run each stage as a kernel of its own.
Settings WithDefaults(const Layer& layer) {
  Settings settings = layer.settings;
  if (settings.Has(key::kRoundAt)) return settings;
  Points points;
  if (layer.half && layer.op == Op::kMoe)
    points = {Point::kProduct, Point::kResult, Point::kExpert};
  return settings.Set(key::kRoundAt, points);
}

}  // namespace fpemu::ops
