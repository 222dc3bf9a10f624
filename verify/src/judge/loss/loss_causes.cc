// The words for each step that loses precision.
#include <fmt/core.h>

#include <cmath>

#include "judge/loss/losses.h"

namespace fpemu::judge {
namespace {

Cause NarrowPartialsCause(const Problem& problem, const Arithmetic& arithmetic) {
  const Path& path = arithmetic.path;
  const std::string_view narrow = (path.partial != kF32 ? path.partial : path.total).name;
  const std::string split =
      path.k_slice == 0 ? "K is split"
      : path.k_ways == 0
          ? fmt::format("K is split into slices of {}", path.k_slice)
          : fmt::format("K is dealt in slices of {} to {} parts", path.k_slice, path.k_ways);
  Cause cause = {.id = "narrow-partials",
                 .fix = "Keep accumulators and split-K partials in f32 until the last cast."};
  if (path.partial == kF32 && path.k_ways == 0 && !arithmetic.scales_slices) {
    cause.text =
        fmt::format("The accumulator is rounded to {} after every {} of K.", narrow, path.k_slice);
  } else {
    cause.text = fmt::format("{}, {} sums are {}{} in {}.", split,
                             path.k_slice == 0 ? "and the parts'" : "whose",
                             arithmetic.scales_slices ? "multiplied by alpha and " : "",
                             path.partial == kF32 ? "added"
                             : path.total == kF32 ? "stored"
                                                  : "stored and added",
                             narrow);
  }
  if (problem.a.format.item_bytes() == 2 && problem.out_format != kF32) {
    cause.fix += fmt::format(
        " In PyTorch, set torch.backends.cuda.matmul.allow_{}_reduced_precision_reduction to "
        "False.",
        problem.out_format == kF16 ? "fp16" : "bf16");
  }
  return cause;
}

Cause OperandRoundingCause(const Preparation& preparation) {
  const FloatFormat format = preparation.operand_format.value();
  if (preparation.folds_alpha) {
    return {
        .id = "operand-rounding",
        .text = fmt::format("Alpha is multiplied into the operands, which are then rounded to {}.",
                            format.name),
        .fix = "Apply per-tensor scales to the f32 sum, not while dequantizing."};
  }
  return {.id = "operand-rounding",
          .text = fmt::format(
              "The operands are {} to {} before they are multiplied.",
              preparation.operand_rounding == Rounding::kTowardZero ? "truncated" : "rounded",
              format.name),
          .fix = format == kTf32
                     ? "For all the bits of f32, turn TF32 off: in PyTorch "
                       "torch.backends.cuda.matmul.allow_tf32, in Triton input_precision."
                     : "Multiply the operands as they are stored."};
}

std::string Precision(const FloatFormat& format) {
  return format == kTf32 ? "the 11 bits of f16" : std::string(format.name);
}

}  // namespace

std::vector<Cause> CausesOfLoss(const Problem& problem, const Settings& steps) {
  const Arithmetic arithmetic = ArithmeticOf(steps);
  const Intermediates& formats = arithmetic.intermediates;
  std::vector<Cause> causes;
  if (steps.Has(key::kOperandDtype)) causes.push_back(OperandRoundingCause(arithmetic.preparation));
  if (steps.Has(key::kAccDtype)) {
    causes.push_back({.id = "narrow-partials",
                      .text = "The matrix unit accumulates in f16.",
                      .fix = "Use the instruction's f32 accumulator."});
  }
  if (steps.Has(key::kPartialDtype) || steps.Has(key::kTotalDtype))
    causes.push_back(NarrowPartialsCause(problem, arithmetic));
  if (steps.Has(key::kSumDtype)) {
    causes.push_back(
        {.id = "narrow-partials",
         .text = fmt::format("The sum is narrowed to {} before the epilogue or the last cast.",
                             Precision(formats.sum)),
         .fix = "Keep the sum in f32 until the last cast."});
  }
  if (steps.Has(key::kAlphaDtype)) {
    causes.push_back({.id = "alpha-rounding",
                      .operand = problem.alpha ? "alpha" : "alpha1",
                      .text = fmt::format("Alpha is rounded to {} before it is applied.",
                                          Precision(arithmetic.alpha_format)),
                      .fix = "Keep per-tensor scales in f32."});
  }
  const auto intermediate = [&](AnyKey setting, const FloatFormat& format, std::string_view text) {
    if (!steps.Has(setting)) return;
    causes.push_back({.id = "intermediate-rounding",
                      .text = fmt::format(fmt::runtime(text), format.name),
                      .fix = "Fuse the epilogue, and keep its values in f32 until the last cast."});
  };
  intermediate(key::kProductDtype, formats.product,
               problem.dual() ? "Both products are rounded to {} before the activation."
               : problem.bias || problem.acc
                   ? "The product is rounded to {} before the bias is added."
               : problem.activates ? "The product is rounded to {} before the activation."
                                   : "The product is rounded to {} before the last cast.");
  intermediate(key::kGateDtype, formats.gate,
               problem.dual()
                   ? "The gate is rounded to {} before the activation."
                   : "The product and its bias are rounded to {} before the activation.");
  intermediate(key::kUpDtype, formats.up, "Up is rounded to {} before it meets the gate.");
  intermediate(key::kSigmoidDtype, formats.sigmoid, "The gate's sigmoid is rounded to {}.");
  intermediate(key::kActivationDtype, formats.activation,
               "The activated gate is rounded to {} before it meets up.");
  if (steps.Has(key::kOutRounding)) {
    causes.push_back({.id = "output-rounding",
                      .operand = "out",
                      .text = "The output is truncated toward zero, not rounded to nearest.",
                      .fix = "Cast with round-to-nearest-even (cvt.rn), not by dropping bits."});
  }
  if (const auto format = steps.Get(key::kOutDtype)) {
    causes.push_back(
        {.id = "output-rounding",
         .operand = "out",
         .text = fmt::format("The output is f32, but was rounded to {} on the way.", format->name),
         .fix = "Write the f32 sums without a 16-bit step."});
    // A power of two moves no bits, so the sum may just as well have been narrowed before alpha.
    int exponent = 0;
    const bool moves_bits =
        std::abs(std::frexp(EpilogueInputsAt(problem, 0, 0, 0).alpha, &exponent)) != 0.5F;
    if (causes.size() == 1 && !moves_bits) causes.back().alternatives = {"narrow-partials"};
    // A narrowed sum times a short alpha has few bits, with no cast after it.
    if (problem.alpha && steps.Has(key::kSumDtype)) causes.back().alternatives = {"alpha-rounding"};
  }
  return causes;
}

}  // namespace fpemu::judge
