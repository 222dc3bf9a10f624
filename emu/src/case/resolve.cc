// The second half of Resolve: from an outline to a problem.
#include <algorithm>
#include <cmath>

#include "case/fit.h"
#include "case/float_scales.h"
#include "case/ignored.h"
#include "case/quantized_a.h"
#include "fpemu/emu/host_steps.h"
#include "fpemu/emu/like.h"
#include "fpemu/emu/outline.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/recipe.h"

namespace fpemu {
namespace {

// The tensor's values in `format`. Unless `may_round`, it must be able to hold every one of them:
// this undoes a widening that was made only to save the tensor.
Tensor Converted(const std::string& name, const Tensor& tensor, const FloatFormat& format,
                 bool may_round) {
  if (tensor.dtype == DTypeOf(format)) return tensor;
  const std::vector<double> values = Values(tensor);
  if (std::ssize(values) != tensor.items())
    Fail("\"{}\" is {}, not {}", name, Describe(tensor), format.name);
  const NewTensor result(DTypeOf(format), tensor.shape);
  const int bytes = result.tensor.item_bytes();
  for (size_t i = 0; i < values.size(); ++i) {
    const uint32_t code = Encode(format, values[i]);
    if (!may_round && !std::isnan(values[i]) && Decode(format, code) != values[i]) {
      Fail(
          "\"{}\" is {} and is said to be {}, but it holds {}, which {} does not have. Save the "
          "tensor "
          "as the kernel had it, or correct the setting.",
          name, Describe(tensor), format.name, values[i], format.name);
    }
    StoreItem(result.data + i * bytes, bytes, code);
  }
  return result.tensor;
}

// An alpha or the bias, broadcast to the output by NumPy's rule. A vector of biases runs along N
// wherever the batch is.
std::optional<Matrix> Broadcast(const Case& input, const std::string& name,
                                const Problem& problem) {
  const auto found = input.tensors.find(name);
  if (found == input.tensors.end()) return std::nullopt;
  const Tensor& given = found->second;
  if (Info(given.dtype).is_integer && given.item_bytes() <= 2) {
    Fail("\"{}\" is {}, which could be numbers or raw codes. Save it as F32.", name,
         Describe(given));
  }
  const bool last = input.settings.Get(key::kBatchAxis) == BatchAxis::kLast &&
                    problem.out_shape.size() == 3 && !(name == "bias" && given.rank() == 1);
  const Shape target = last ? Shape{problem.m, problem.n, problem.batch}
                            : Shape{problem.batch, problem.m, problem.n};
  const Tensor tensor = Converted(name, given, kF32, true);
  Shape strides(3, 0);
  for (int i = 1; i <= tensor.rank(); ++i) {
    const int64_t size = tensor.shape[tensor.rank() - i];
    if (size == 1) continue;
    if (i > 3 || size != target[3 - i]) {
      Fail("\"{}\" is {}, which does not broadcast to the output's shape {}. {}", name,
           Describe(given), ToString(problem.out_shape),
           name == "bias" ? fmt::format("It needs the length N = {}.", problem.n)
                          : "Use a size of 1 along each dimension in which it is constant.");
    }
    strides[3 - i] = tensor.strides[tensor.rank() - i];
  }
  if (last) std::rotate(strides.begin(), strides.begin() + 2, strides.end());
  return Matrix{
      tensor, {StridedAxis(problem.m, strides[1]), StridedAxis(problem.n, strides[2]), strides[0]}};
}

void ShapeOutput(const Case& input, const Sizes& sizes, Problem& problem) {
  problem.out_shape = {sizes.m, sizes.n};
  problem.out_placement = RowMajor(sizes.m, sizes.n);
  if (!sizes.batched) return;
  if (input.settings.Get(key::kBatchAxis) != BatchAxis::kLast) {
    problem.out_shape.insert(problem.out_shape.begin(), sizes.batch);
    return;
  }
  problem.out_shape.push_back(sizes.batch);
  problem.out_placement = {StridedAxis(sizes.m, sizes.n * sizes.batch),
                           StridedAxis(sizes.n, sizes.batch), 1};
}

Case WithConversions(const Outline& outline) {
  cases::RefuseAQuantizersCodes(outline.input);
  Case input = outline.input;
  for (const auto& [name, format] : outline.conversions)
    input.tensors[name] = Converted(name, input.tensors[name], format, false);
  return input;
}

// The tensors of `input` are in `formats`, and need no further conversion.
Problem Located(const Case& whole, const Formats& formats, const Outline& outline) {
  const Case input = cases::WithoutFloatScales(whole);
  const Sizes& sizes = outline.sizes;
  Problem problem = {
      .batch = sizes.batch,
      .m = sizes.m,
      .n = sizes.n,
      .k = sizes.k,
      .activation = ActivationOf(input.settings),
      .activates = input.tensors.contains("b") && input.settings.Has(key::kActivation),
      .out_format = outline.out_format};
  ShapeOutput(input, sizes, problem);
  const auto locate = [&](const std::string& name) -> std::optional<Matrix> {
    if (!input.tensors.contains(name)) return std::nullopt;
    return cases::LocateTensor(input, formats, sizes, name);
  };
  const auto operand = [&](const std::string& name, const BlockFormat& format) {
    return Operand{format, locate(name).value(), locate("sf" + name).value_or(Matrix{})};
  };
  problem.a = operand("a", formats.a);
  for (const std::string& name : cases::BranchNames(input)) {
    problem.branches.push_back(
        {operand(name, formats.b),
         name == "b" ? std::nullopt : Broadcast(input, "alpha" + name.substr(1), problem)});
  }
  problem.acc = locate("acc");
  problem.out = locate("out");
  problem.alpha = Broadcast(input, "alpha", problem);
  problem.bias = Broadcast(input, "bias", problem);
  cases::AddFloatScales(whole, sizes, problem);
  if (input.settings.Has(key::kScaleOrder) && !cases::HasFloatScales(whole, "a") &&
      !cases::HasFloatScales(whole, cases::BranchNames(whole).front())) {
    Fail("scale_order is the order of float scales, but the case has none. Remove it.");
  }
  return problem;
}

}  // namespace

Problem Resolve(const Outline& outline) {
  const FloatEnvironment environment;
  Case input = WithConversions(outline);
  if (input.settings.Has(key::kARecipe)) cases::QuantizeA(input);
  return Located(input, outline.formats, outline);
}

Problem ResolveUnquantized(const Outline& outline) {
  const FloatEnvironment environment;
  const Case input = WithConversions(outline);
  const Tensor& a = input.tensors.at("a");
  const Recipe* recipe = input.settings.Get(key::kARecipe);
  if (recipe && a.dtype != DType::kBf16)
    Fail("the kernel quantizes BF16, but \"a\" is {}", Describe(a));
  Problem problem =
      Located(input, {recipe ? Unscaled(kBf16) : outline.formats.a, outline.formats.b}, outline);
  if (HasHostSteps(problem, {}) || (recipe && recipe->has_float_scales())) {
    Fail(
        "no production kernel takes float scales along K, an activation on a single product, or a "
        "gate other than a sigmoid. Emulation does.");
  }
  return problem;
}

Problem Resolve(const Case& input) { return Resolve(OutlineOf(ApplyLike(input))); }

}  // namespace fpemu
