#include "case/quantized_a.h"

#include "case/fit.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/recipe.h"

namespace fpemu::cases {

Tensor RowsToQuantize(const Case& input) {
  const Recipe& recipe = *input.settings.Get(key::kARecipe);
  Tensor a = BatchFirst(input, input.tensors.at("a"));
  if (a.dtype != DType::kF32 && a.dtype != DType::kBf16 && a.dtype != DType::kF16) {
    Fail(
        "a_recipe says that the kernel quantizes A, but \"a\" is {}, not F32, BF16 or F16. Remove "
        "the "
        "recipe if A is quantized already; for raw bf16 codes add {}.",
        Describe(a), advice::Option(key::kAFormat, "bf16"));
  }
  if (input.tensors.contains("sfa")) {
    Fail(
        "a_recipe says that the kernel makes A's scales itself, but there is an \"sfa\". Remove "
        "one of them.");
  }
  const BlockFormat declared = input.settings.Get(key::kAFormat).value_or(recipe.format);
  if (declared.scaled() && declared != recipe.format) {
    Fail("the recipe {} makes {}, but a_format is {}. Remove one of them.", recipe.name,
         recipe.format.name, declared.name);
  }
  const std::string_view layout = input.settings.LayoutOf(key::kALayout).name;
  if (layout == "transposed" && (a.rank() == 2 || a.rank() == 3)) {
    a = Permute(a, a.rank() == 2 ? std::vector{1, 0} : std::vector{0, 2, 1});
  } else if (layout != "linear") {
    Fail("with a_recipe, \"a\" must be a linear or transposed matrix, not {} in {}.", Describe(a),
         layout);
  }
  const int block = std::max(recipe.format.block, 1);
  if (a.rank() == 0 || a.items() == 0 || a.shape.back() % block != 0) {
    Fail("\"a\" is {}, but {} needs a K that is a multiple of {}.", Describe(input.tensors.at("a")),
         recipe.name, block);
  }
  return a;
}

void ReplaceA(Case& input, const Tensor& codes, const Tensor& scales) {
  const bool last = input.settings.Get(key::kBatchAxis) == BatchAxis::kLast && codes.rank() == 3;
  input.tensors["a"] = last ? Permute(codes, {1, 2, 0}) : codes;
  input.tensors["sfa"] = last && scales.rank() == 3 ? Permute(scales, {1, 2, 0}) : scales;
  input.settings.Set(key::kAFormat, input.settings.Get(key::kARecipe)->format);
  input.settings.Erase(key::kALayout);
  input.settings.Erase(key::kSfaLayout);
}

void QuantizeA(Case& input) {
  const Recipe& recipe = *input.settings.Get(key::kARecipe);
  const Tensor rows = RowsToQuantize(input);
  rows.RequireOnHost();
  // The Hadamard recipe transposes its input, and A's blocks must run along K.
  const Quantized quantized = Quantize(recipe.nv.hadamard ? Transposed(rows) : rows, recipe,
                                       {.amax = input.settings.Get(key::kAAmax)});
  ReplaceA(input, CodesAsOperand(quantized), quantized.scales);
  if (!quantized.global) return;
  // A given alpha carries every per-tensor scale. Without one, A's own is the only one.
  const Tensor multiplier =
      CopyTensor(DType::kF32, {}, std::vector{quantized.global->Multiplier()});
  for (const std::string& name : BranchNames(input))
    input.tensors.emplace("alpha" + name.substr(1), multiplier);
}

}  // namespace fpemu::cases
