#include "fpemu/emu/outline.h"

#include <algorithm>

#include "case/fit.h"
#include "case/float_scales.h"
#include "case/ignored.h"
#include "case/infer_formats.h"
#include "case/quantized_a.h"
#include "fpemu/emu/groups.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/names.h"
#include "fpemu/formats/recipe.h"

namespace fpemu {
namespace {

void RequireOperands(const Case& input) {
  const std::vector<std::string> branches = cases::BranchNames(input);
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

FloatFormat OutputFormat(const Case& input) {
  if (const std::optional<FloatFormat> declared = input.settings.Get(key::kOutDtype)) {
    if (CodeBits(*declared) < 16)
      Fail("a plain product is f32, f16 or bf16, not {}", declared->name);
    return *declared;
  }
  const auto out = input.tensors.find("out");
  if (out == input.tensors.end()) {
    const auto acc = input.tensors.find("acc");
    const bool half = acc != input.tensors.end() && acc->second.dtype == DType::kF16;
    return input.settings.Get(key::kAccDtype).value_or(half ? kF16 : kF32);
  }
  for (const FloatFormat& format : {kF32, kF16, kBf16}) {
    if (out->second.dtype == DTypeOf(format)) return format;
  }
  Fail(
      "\"out\" is {}, but kernels write F32, F16 or BF16. If it holds the raw codes of one of "
      "those, or "
      "was widened from one, say which with {}.",
      Describe(out->second), advice::Option(key::kOutDtype));
}

// A tensor with a dtype and a shape, but no data.
Tensor Blank(DType dtype, const Shape& shape) { return {dtype, shape, RowMajorStrides(shape)}; }

// Raw codes get the dtype of `format`. Other floats are noted for conversion.
void Expect(Outline& outline, const std::string& name, const FloatFormat& format) {
  Tensor& tensor = outline.input.tensors.at(name);
  if (!Info(tensor.dtype).is_integer) {
    if (tensor.dtype != DTypeOf(format)) outline.conversions[name] = format;
    return;
  }
  if (tensor.item_bytes() * 8 != CodeBits(format)) {
    Fail("\"{}\" is {}, but raw codes of {} have {} bits.", name, Describe(tensor), format.name,
         CodeBits(format));
  }
  tensor.dtype = DTypeOf(format);
}

void ExpectDeclaredFormats(Outline& outline) {
  const Case& input = outline.input;
  for (const std::string name : {"a", "b", "b1", "b2"}) {
    const std::optional<BlockFormat> format = input.settings.Get(FormatKey(name));
    if (!format && cases::HasFloatScales(input, name) &&
        input.tensors.at(name).dtype == DType::kI8) {
      outline.conversions[name] = kBf16;  // which holds every such integer
      outline.input.settings.Set(FormatKey(name), Unscaled(kBf16));
    }
    if (!input.tensors.contains(name) || !format || format->scaled()) continue;
    const DType dtype = input.tensors.at(name).dtype;
    const bool widened = dtype == DType::kF32 || dtype == DType::kF64;
    if (widened || (name == "a" && input.settings.Has(key::kARecipe)))
      Expect(outline, name, format->element);
  }
  if (input.tensors.contains("out")) Expect(outline, "out", outline.out_format);
  if (!input.tensors.contains("acc")) return;
  if (Info(input.tensors.at("acc").dtype).is_integer)
    Expect(outline, "acc", input.settings.Get(key::kAccDtype).value_or(kF32));
  Expect(outline, "acc", kF32);
}

// The dtypes and shapes that the case will have once it is converted and A is quantized.
Case ShapesOf(const Outline& outline) {
  Case shapes = outline.input;
  for (const auto& [name, format] : outline.conversions)
    shapes.tensors[name] = Blank(DTypeOf(format), shapes.tensors[name].shape);
  if (const Recipe* recipe = shapes.settings.Get(key::kARecipe)) {
    const BlockFormat& format = recipe->format;
    const Shape shape = cases::RowsToQuantize(shapes).shape;
    const DType codes = CodeBits(format.element) < 8 ? DType::kU8 : DTypeOf(format.element);
    cases::ReplaceA(shapes, Blank(codes, CodesShape(format, shape)),
                    Blank(recipe->has_float_scales() ? DType::kF32 : DTypeOf(format.scale),
                          ScalesShape(*recipe, shape)));
  }
  return shapes;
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
  std::string remedy = fmt::format("Add it as {}.", advice::Tensor(name));
  for (const std::string& key : UnusedTensors(input)) {
    const std::string plain = CanonicalName(key);
    if (plain == name || (name == "out" && (plain == "c" || plain == "d" || plain == "output"))) {
      remedy = fmt::format("If \"{}\" is {}, give it as {}.", key,
                           name == "out" ? "what the kernel wrote" : "that operand",
                           advice::Tensor(name, key));
    }
  }
  Fail("the tensor \"{}\" is missing; the case has {}. {}", name,
       present.empty() ? "no tensors" : ListNames(present, "and"), remedy);
}

std::vector<std::string> UnusedTensors(const Case& input) {
  std::vector<std::string> known = {"a", "sfa", "acc", "alpha", "bias", "out", "a_source"};
  for (const std::string& b : cases::BranchNames(input)) {
    known.insert(known.end(), {b, "sf" + b, b + "_source", "alpha" + b.substr(1)});
  }
  std::vector<std::string> unused;
  for (const auto& [name, tensor] : input.tensors) {
    if (std::ranges::count(known, name) == 0) unused.push_back(name);
  }
  return unused;
}

Outline OutlineOf(const Case& input) {
  if (input.settings.Has(key::kLike)) throw std::logic_error("OutlineOf needs ApplyLike first");
  if (IsGrouped(input)) {
    Fail("this takes one product, but the case is grouped. Choose a group with {} and so on.",
         advice::Tensor("a", "0.a"));
  }
  if (const Op op = input.settings.Get(key::kOp).value_or(Op::kGemm); op != Op::kGemm)
    Fail("this takes a matrix product, but the case's operation is {}", Name(op));
  RequireOperands(input);
  cases::RefuseWhatWouldBeIgnored(input);
  Outline outline = {.input = input, .out_format = OutputFormat(input)};
  ExpectDeclaredFormats(outline);
  std::tie(outline.formats, outline.sizes) = cases::InferFormats(ShapesOf(outline));
  return outline;
}

}  // namespace fpemu
