#include "fpemu/emu/arithmetic.h"

#include <algorithm>

#include "fpemu/emu/host_steps.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/names.h"

namespace fpemu {
namespace {

std::optional<UnitChoice> ChooseFor(const Problem& problem, const Unit& unit,
                                    const Arithmetic& arithmetic) {
  const auto seen = [&](const Operand& operand) {
    const std::optional<FloatFormat>& rounded = arithmetic.preparation.operand_format;
    if (rounded) return Unscaled(*rounded);
    const bool to_mx = arithmetic.preparation.scales_in_unit && FloatScaleBlock(problem) != 0;
    return to_mx ? MxFormatOf(operand.format) : operand.format;
  };
  return Choose(unit, seen(problem.a), seen(problem.branches.front().b), arithmetic.accumulator,
                arithmetic.widen_to);
}

Preparation PreparationOf(const Settings& settings) {
  Preparation preparation = {settings.Get(key::kOperandDtype),
                             settings.Get(key::kOperandRounding).value_or(Rounding::kNearestEven),
                             settings.Get(key::kAlphaIn) == AlphaIn::kOperands,
                             settings.Get(key::kAMultiplier)};
  if (preparation.folds_alpha)
    preparation.share_format = settings.Get(key::kAlphaDtype).value_or(kF32);
  preparation.adds_acc_last = settings.Get(key::kAccIn) == AccIn::kEpilogue;
  preparation.scales_in_unit = settings.Get(key::kScaleOrder) == ScaleOrder::kUnit;
  if (preparation.a_multiplier && !preparation.folds_alpha)
    Fail("a_multiplier is A's share of alpha, so it needs {}",
         advice::Option(key::kAlphaIn, "operands"));
  if (preparation.operand_format) return preparation;
  if (settings.Has(key::kOperandRounding)) {
    if (settings.Get(key::kAFormat) != Unscaled(kTf32) &&
        settings.Get(key::kBFormat) != Unscaled(kTf32))
      Fail("operand_rounding needs a format to round to: add {}",
           advice::Option(key::kOperandDtype));
    preparation.operand_format = kTf32;
  } else if (preparation.folds_alpha) {
    preparation.operand_format = kF32;
  }
  return preparation;
}

Promotion PromotionOf(const Problem& problem, const Arithmetic& arithmetic) {
  const int64_t block = FloatScaleBlock(problem);
  if (block == 0 || arithmetic.preparation.operand_format || arithmetic.preparation.scales_in_unit)
    return {};
  return {block, arithmetic.scale_order, arithmetic.fused_epilogue};
}

// Why the path does not suit the datapath; empty if it does.
std::string PathObjection(const Problem& problem, const Datapath& datapath,
                          const Arithmetic& arithmetic) {
  const Path& path = arithmetic.path;
  if (const int64_t block = PromotionOf(problem, arithmetic).block;
      block != 0 && path.k_slice % block != 0 &&
      (block % path.k_slice != 0 || path.k_slice % 32 != 0 || arithmetic.scales_slices)) {
    return fmt::format(
        "k_slice is {}, but the scales change every {} elements. Use a multiple of that, or a "
        "multiple of 32 that divides it.",
        path.k_slice, block);
  }
  const int block = std::max({datapath.a.format.block, datapath.b.format.block, 1});
  if (arithmetic.scales_slices && path.k_slice % block != 0) {
    return fmt::format("k_slice is {}, but slices that alpha multiplies must be whole blocks of {}",
                       path.k_slice, block);
  }
  if (datapath.algorithm == Algorithm::kG && path.k_slice % kGroupSize != 0) {
    return fmt::format("k_slice is {}, but the FP4 instructions need a multiple of {}",
                       path.k_slice, kGroupSize);
  }
  if (path.k_width != 0 && datapath.algorithm != Algorithm::kT) {
    return "k_width applies only where the unit adds single products (algorithm T): leave it out";
  }
  if (path.k_residue != 0 && (datapath.algorithm != Algorithm::kT || path.k_width != 0)) {
    return "k_residue applies only where the unit adds single products (algorithm T), and not with "
           "k_width: leave it out";
  }
  if (path.k_ways != 0 && path.k_slice == 0) return "k_ways needs a k_slice to deal out";
  return "";
}

}  // namespace

Arithmetic ArithmeticOf(const Settings& settings) {
  const auto format = [&](Key<FloatFormat> step) { return settings.Get(step).value_or(kF32); };
  const ScaleOrder order = settings.Get(key::kScaleOrder).value_or(ScaleOrder::kProduct);
  return {
      .unit = settings.Has(key::kUnit) ? settings.Get(key::kUnit) : &FindUnit("exact"),
      .widen_to = settings.Get(key::kWidenTo),
      .accumulator = format(key::kAccDtype),
      .path = {.k_slice = settings.Get(key::kKSlice).value_or(0),
               .k_ways = settings.Get(key::kKWays).value_or(0),
               .k_width = static_cast<int>(settings.Get(key::kKWidth).value_or(0)),
               .partial = format(key::kPartialDtype),
               .total = format(key::kTotalDtype),
               .k_residue = static_cast<int>(settings.Get(key::kKResidue).value_or(0))},
      .fused_epilogue = settings.Get(key::kEpilogue) != EpilogueForm::kSeparate,
      .alpha_format = format(key::kAlphaDtype),
      .out_rounding = settings.Get(key::kOutRounding).value_or(Rounding::kNearestEven),
      .preparation = PreparationOf(settings),
      .scales_slices = settings.Get(key::kAlphaIn) == AlphaIn::kSlices,
      .intermediates = {format(key::kSumDtype), format(key::kProductDtype),
                        format(key::kSigmoidDtype), format(key::kActivationDtype),
                        format(key::kGateDtype), format(key::kUpDtype)},
      .scale_order = order == ScaleOrder::kUnit ? ScaleOrder::kProduct : order,
      .activation_form = settings.Get(key::kActivationForm).value_or(ActivationForms().front()),
  };
}

Settings SettingsOf(const Arithmetic& arithmetic) {
  const Path& path = arithmetic.path;
  Settings settings;
  settings.Set(key::kUnit, arithmetic.unit).Set(key::kKSlice, path.k_slice);
  if (arithmetic.widen_to) settings.Set(key::kWidenTo, *arithmetic.widen_to);
  if (path.k_ways != 0) settings.Set(key::kKWays, path.k_ways);
  if (path.k_width != 0) settings.Set(key::kKWidth, path.k_width);
  if (path.k_residue != 0) settings.Set(key::kKResidue, path.k_residue);
  for (const auto& [step, format] :
       {std::pair(key::kAccDtype, arithmetic.accumulator),
        {key::kPartialDtype, path.partial},
        {key::kTotalDtype, path.total},
        {key::kAlphaDtype, arithmetic.alpha_format},
        {key::kSumDtype, arithmetic.intermediates.sum},
        {key::kProductDtype, arithmetic.intermediates.product},
        {key::kGateDtype, arithmetic.intermediates.gate},
        {key::kUpDtype, arithmetic.intermediates.up},
        {key::kSigmoidDtype, arithmetic.intermediates.sigmoid},
        {key::kActivationDtype, arithmetic.intermediates.activation}}) {
    if (format != kF32) settings.Set(step, format);
  }
  if (!arithmetic.fused_epilogue) settings.Set(key::kEpilogue, EpilogueForm::kSeparate);
  if (arithmetic.out_rounding == Rounding::kTowardZero)
    settings.Set(key::kOutRounding, Rounding::kTowardZero);
  const Preparation& preparation = arithmetic.preparation;
  if (preparation.operand_format.value_or(kF32) != kF32) {
    settings.Set(key::kOperandDtype, preparation.operand_format.value())
        .Set(key::kOperandRounding, preparation.operand_rounding);
  }
  if (preparation.folds_alpha) settings.Set(key::kAlphaIn, AlphaIn::kOperands);
  if (preparation.a_multiplier) settings.Set(key::kAMultiplier, *preparation.a_multiplier);
  if (preparation.adds_acc_last) settings.Set(key::kAccIn, AccIn::kEpilogue);
  if (arithmetic.scale_order != ScaleOrder::kProduct)
    settings.Set(key::kScaleOrder, arithmetic.scale_order);
  if (preparation.scales_in_unit) settings.Set(key::kScaleOrder, ScaleOrder::kUnit);
  if (arithmetic.activation_form != ActivationForm{})
    settings.Set(key::kActivationForm, arithmetic.activation_form);
  if (arithmetic.scales_slices) settings.Set(key::kAlphaIn, AlphaIn::kSlices);
  return settings;
}

Epilogue EpilogueOf(const Problem& problem, const Arithmetic& arithmetic) {
  Epilogue epilogue = {.dual = problem.dual(),
                       .activation = problem.activation,
                       .fused = arithmetic.fused_epilogue && problem.alpha && problem.bias,
                       .alpha = arithmetic.alpha_format,
                       .output = problem.out_format,
                       .rounding = arithmetic.out_rounding};
  epilogue.activates = problem.activates;
  if (problem.dual() || problem.activates) epilogue.form = arithmetic.activation_form;
  // A step that takes alpha as a whole leaves the two scales no order.
  if (problem.scale_a && arithmetic.alpha_format == kF32 && !arithmetic.scales_slices)
    epilogue.scale_order = arithmetic.scale_order;
  const bool other_function =
      problem.dual() && problem.activation.function != Activation::Function::kSigmoid;
  if (arithmetic.intermediates.any() || epilogue.activates || other_function ||
      epilogue.form != ActivationForm{} || epilogue.scale_order != ScaleOrder::kProduct) {
    epilogue.intermediates = arithmetic.intermediates;
  }
  return epilogue;
}

std::optional<Plan> TryPlan(const Problem& problem, const Arithmetic& arithmetic) {
  const std::optional<UnitChoice> choice = ChooseFor(problem, *arithmetic.unit, arithmetic);
  if (!choice || !PathObjection(problem, choice->datapath, arithmetic).empty()) return std::nullopt;
  return Plan{choice->datapath,
              arithmetic.path,
              EpilogueOf(problem, arithmetic),
              choice->evidence,
              choice->widened_to,
              arithmetic.scales_slices,
              PromotionOf(problem, arithmetic)};
}

Plan MakePlan(const Problem& problem, const Arithmetic& arithmetic) {
  if (const std::optional<Plan> plan = TryPlan(problem, arithmetic)) return *plan;
  if (const std::optional<UnitChoice> choice = ChooseFor(problem, *arithmetic.unit, arithmetic)) {
    throw Error(PathObjection(problem, choice->datapath, arithmetic));
  }
  std::vector<std::string> able;
  for (const Unit& unit : Units()) {
    if (ChooseFor(problem, unit, arithmetic)) able.emplace_back(unit.name);
  }
  Fail("the unit {} cannot multiply {} by {}{} with an {} accumulator. {} can.{}",
       arithmetic.unit->name, problem.a.format.name, problem.branches.front().b.format.name,
       arithmetic.widen_to ? fmt::format(", widened to {},", arithmetic.widen_to->name) : "",
       arithmetic.accumulator.name, ListNames(able, "and"),
       problem.a.format == Unscaled(kF32)
           ? fmt::format(" Matrix units read f32 data as tf32: try {}.",
                         advice::Option(key::kOperandDtype, "tf32"))
           : "");
}

}  // namespace fpemu
