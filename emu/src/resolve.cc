// From a case to a problem.
#include <algorithm>
#include <cmath>

#include "fit.h"
#include "fpemu/emu/arithmetic.h"
#include "fpemu/emu/groups.h"
#include "fpemu/emu/like.h"
#include "fpemu/emu/problem.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/names.h"
#include "fpemu/formats/recipe.h"
#include "ignored.h"
#include "infer_formats.h"

namespace fpemu {
namespace {

void RequireOperands(const Case& input) {
  const std::vector<std::string> branches = BranchNames(input);
  if (branches.size() == 2 && input.tensors.contains("b")) {
    Fail(
        "the case has both \"b\" and \"b1\" or \"b2\". Keep \"b\" for a plain product, or \"b1\" "
        "and "
        "\"b2\" for a dual GEMM.");
  }
  if (branches.size() == 2 && input.tensors.contains("acc")) {
    Fail("a dual GEMM has two accumulators, so it takes no \"acc\". Remove it.");
  }
  std::vector<std::string> needed = branches;
  needed.insert(needed.begin(), "a");
  for (const std::string& name : needed) {
    if (!input.tensors.contains(name)) FailMissingTensor(input, name);
  }
}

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

// The tensor under the dtype of `format`: raw codes as they are, and other floats converted.
Tensor Typed(const std::string& name, Tensor tensor, const FloatFormat& format) {
  if (!Info(tensor.dtype).is_integer) return Converted(name, tensor, format, false);
  if (tensor.item_bytes() * 8 != CodeBits(format)) {
    Fail("\"{}\" is {}, but raw codes of {} have {} bits.", name, Describe(tensor), format.name,
         CodeBits(format));
  }
  tensor.dtype = DTypeOf(format);
  return tensor;
}

void NarrowDeclaredOperands(Case& input) {
  for (auto& [name, tensor] : input.tensors) {
    if (name != "a" && name != "b" && name != "b1" && name != "b2") continue;
    const std::optional<std::string> declared = input.settings.Get(name.substr(0, 1) + "_format");
    if (!declared) continue;
    const BlockFormat& format = FindByName(kBlockFormats, "format", *declared);
    const bool widened = tensor.dtype == DType::kF32 || tensor.dtype == DType::kF64;
    if (!format.scaled() && (widened || (name == "a" && input.settings.Has("a_recipe")))) {
      tensor = Typed(name, tensor, format.element);
    }
  }
}

// Puts the codes and scales that the kernel makes of A in its place.
void QuantizeA(Case& input, const Recipe& recipe) {
  Tensor a = BatchFirst(input, input.tensors.at("a"));
  if (a.dtype != DType::kF32 && a.dtype != DType::kBf16 && a.dtype != DType::kF16) {
    Fail(
        "a_recipe says that the kernel quantizes A, but \"a\" is {}, not F32, BF16 or F16. Remove "
        "the "
        "recipe if A is quantized already; for raw bf16 codes add --a-format bf16.",
        Describe(a));
  }
  if (input.tensors.contains("sfa")) {
    Fail(
        "a_recipe says that the kernel makes A's scales itself, but there is an \"sfa\". Remove "
        "one of them.");
  }
  const std::string declared = input.settings.Get("a_format").value_or("f32");
  if (FindByName(kBlockFormats, "format", declared).scaled() && declared != recipe.format.name) {
    Fail("the recipe {} makes {}, but a_format is {}. Remove one of them.", recipe.name,
         recipe.format.name, declared);
  }
  const std::string layout = input.settings.Get("a_layout").value_or("linear");
  if (layout == "transposed" && (a.rank() == 2 || a.rank() == 3)) {
    a = Permute(a, a.rank() == 2 ? std::vector{1, 0} : std::vector{0, 2, 1});
  } else if (layout != "linear") {
    Fail("with a_recipe, \"a\" must be a linear or transposed matrix, not {} in {}.", Describe(a),
         layout);
  }
  if (a.rank() == 0 || a.items() == 0 || a.shape.back() % recipe.format.block != 0) {
    Fail("\"a\" is {}, but {} needs a K that is a multiple of {}.", Describe(input.tensors.at("a")),
         recipe.name, recipe.format.block);
  }
  // That recipe transposes its input, and A's blocks must run along K.
  if (recipe.nv.hadamard) a = Transposed(a);
  const Quantized quantized = Quantize(a, recipe, {.amax = input.settings.GetFloat("a_amax")});
  const bool last = input.settings.Get("batch_axis") == "last" && a.rank() == 3;
  input.tensors["a"] = last ? Permute(quantized.codes, {1, 2, 0}) : quantized.codes;
  input.tensors["sfa"] = last ? Permute(quantized.scales, {1, 2, 0}) : quantized.scales;
  input.settings.Set("a_format", recipe.format.name)
      .Set("a_layout", "linear")
      .Set("sfa_layout", "linear");
  if (!quantized.global) return;
  // A given alpha carries every per-tensor scale. Without one, A's own is the only one.
  const Tensor multiplier =
      CopyTensor(DType::kF32, {}, std::vector{quantized.global->Multiplier()});
  for (const std::string& name : BranchNames(input))
    input.tensors.emplace("alpha" + name.substr(1), multiplier);
}

FloatFormat OutputFormat(const Case& input) {
  if (const std::optional<FloatFormat> declared = input.settings.GetFormat("out_dtype"))
    return *declared;
  const auto out = input.tensors.find("out");
  if (out == input.tensors.end()) {
    const auto acc = input.tensors.find("acc");
    const bool half = acc != input.tensors.end() && acc->second.dtype == DType::kF16;
    return input.settings.GetFormat("acc_dtype").value_or(half ? kF16 : kF32);
  }
  for (const FloatFormat& format : {kF32, kF16, kBf16}) {
    if (out->second.dtype == DTypeOf(format)) return format;
  }
  Fail(
      "\"out\" is {}, but kernels write F32, F16 or BF16. If it holds the raw codes of one of "
      "those, or "
      "was widened from one, say which with --out-dtype.",
      Describe(out->second));
}

Activation ActivationOf(const Settings& settings) {
  Activation activation;
  if (settings.Get("activation") == "silu_clamped") activation.limit = 10;
  if (settings.Get("activation") == "swiglu_oai")
    activation = {.slope = 1.702F, .limit = 7, .shift = 1};
  activation.limit = settings.GetFloat("activation_limit").value_or(activation.limit);
  activation.slope = settings.GetFloat("activation_slope").value_or(activation.slope);
  return activation;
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
  const bool last = input.settings.Get("batch_axis") == "last" && problem.out_shape.size() == 3 &&
                    !(name == "bias" && given.rank() == 1);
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
  if (input.settings.Get("batch_axis") != "last") {
    problem.out_shape.insert(problem.out_shape.begin(), sizes.batch);
    return;
  }
  problem.out_shape.push_back(sizes.batch);
  problem.out_placement = {StridedAxis(sizes.m, sizes.n * sizes.batch),
                           StridedAxis(sizes.n, sizes.batch), 1};
}

}  // namespace

void FailMissingTensor(const Case& input, const std::string& name) {
  constexpr size_t kMostShown = 8;
  std::vector<std::string> present;
  for (const auto& [key, tensor] : input.tensors) {
    if (present.size() < kMostShown) present.push_back(fmt::format("\"{}\"", key));
  }
  if (input.tensors.size() > kMostShown)
    present.push_back(fmt::format("{} more", input.tensors.size() - kMostShown));
  std::string advice = fmt::format("Add it as {0}=FILE, or rename one with {0}=FILE:TENSOR.", name);
  for (const std::string& key : UnusedTensors(input)) {
    const std::string plain = CanonicalName(key);
    if (plain == name || (name == "out" && (plain == "c" || plain == "d" || plain == "output"))) {
      advice = fmt::format("If \"{1}\" is {2}, add {0}=FILE:{1}.", name, key,
                           name == "out" ? "what the kernel wrote" : "that operand");
    }
  }
  Fail("the tensor \"{}\" is missing; the case has {}. {}", name,
       present.empty() ? "no tensors" : ListNames(present, "and"), advice);
}

std::vector<std::string> UnusedTensors(const Case& input) {
  std::vector<std::string> known = {"a", "sfa", "acc", "alpha", "bias", "out", "a_source"};
  for (const std::string& b : BranchNames(input)) {
    known.insert(known.end(), {b, "sf" + b, b + "_source", "alpha" + b.substr(1)});
  }
  std::vector<std::string> unused;
  for (const auto& [name, tensor] : input.tensors) {
    if (std::ranges::count(known, name) == 0) unused.push_back(name);
  }
  return unused;
}

Problem Resolve(const Case& given) {
  if (given.settings.Has("like")) return Resolve(ApplyLike(given));
  if (IsGrouped(given))
    Fail(
        "this takes one product, but the case is grouped. Choose a group with a=FILE:0.a and so "
        "on.");
  const FloatEnvironment environment;
  RequireOperands(given);
  RefuseWhatWouldBeIgnored(given);
  Case input = given;
  NarrowDeclaredOperands(input);
  if (const std::optional<std::string> recipe = input.settings.Get("a_recipe"))
    QuantizeA(input, FindRecipe(*recipe));

  Problem problem;
  problem.out_format = OutputFormat(input);
  problem.activation = ActivationOf(input.settings);
  for (auto& [name, tensor] : input.tensors) {
    if (name == "out") tensor = Typed(name, tensor, problem.out_format);
    if (name != "acc") continue;
    if (Info(tensor.dtype).is_integer)
      tensor = Typed(name, tensor, ArithmeticOf(given).accumulator);
    tensor = Converted(name, tensor, kF32, false);
  }

  const std::pair<Formats, Sizes> fit = InferFormats(input);
  const Formats& formats = fit.first;
  const Sizes& sizes = fit.second;
  problem.batch = sizes.batch;
  problem.m = sizes.m;
  problem.n = sizes.n;
  problem.k = sizes.k;
  ShapeOutput(input, sizes, problem);
  const auto locate = [&](const std::string& name) -> std::optional<Matrix> {
    if (!input.tensors.contains(name)) return std::nullopt;
    return Locate(input, formats, sizes, name);
  };
  const auto operand = [&](const std::string& name, const BlockFormat& format) {
    return Operand{format, locate(name).value(), locate("sf" + name).value_or(Matrix{})};
  };
  problem.a = operand("a", formats.a);
  for (const std::string& name : BranchNames(input)) {
    problem.branches.push_back(
        {operand(name, formats.b),
         name == "b" ? std::nullopt : Broadcast(input, "alpha" + name.substr(1), problem)});
  }
  problem.acc = locate("acc");
  problem.out = locate("out");
  problem.alpha = Broadcast(input, "alpha", problem);
  problem.bias = Broadcast(input, "bias", problem);
  return problem;
}

}  // namespace fpemu
