#include "fpemu/emu/arithmetic.h"

#include <algorithm>

#include "fpemu/formats/error.h"
#include "fpemu/formats/names.h"

namespace fpemu {
namespace {

std::optional<UnitChoice> ChooseFor(const Problem& problem, const Unit& unit,
                                    const Arithmetic& arithmetic) {
  const auto seen = [&](const Operand& operand) {
    const std::optional<FloatFormat>& rounded = arithmetic.preparation.operand_format;
    return rounded ? Unscaled(*rounded) : operand.format;
  };
  return Choose(unit, seen(problem.a), seen(problem.branches.front().b), arithmetic.accumulator,
                arithmetic.widen_to);
}

constexpr std::pair<std::string_view, Rounding> kRoundings[] = {{"nearest", Rounding::kNearestEven},
                                                                {"away", Rounding::kNearestAway},
                                                                {"zero", Rounding::kTowardZero}};

Rounding RoundingOf(const Settings& settings, const std::string& name) {
  const std::string value = settings.Get(name).value_or("nearest");
  return std::ranges::find(kRoundings, value, [](const auto& row) { return row.first; })->second;
}

std::string_view NameOf(Rounding rounding) {
  return std::ranges::find(kRoundings, rounding, [](const auto& row) { return row.second; })->first;
}

Preparation PreparationOf(const Settings& settings) {
  Preparation preparation = {
      settings.GetFormat("operand_dtype"), RoundingOf(settings, "operand_rounding"),
      settings.Get("alpha_in") == "operands", settings.GetFloat("a_multiplier")};
  if (preparation.folds_alpha)
    preparation.share_format = settings.GetFormat("alpha_dtype").value_or(kF32);
  preparation.adds_acc_last = settings.Get("acc_in") == "epilogue";
  if (preparation.a_multiplier && !preparation.folds_alpha)
    Fail("a_multiplier is A's share of alpha, so it needs --alpha-in operands");
  if (preparation.operand_format) return preparation;
  if (settings.Has("operand_rounding")) {
    if (settings.Get("a_format") != "tf32" && settings.Get("b_format") != "tf32")
      Fail("operand_rounding needs a format to round to: add --operand-dtype");
    preparation.operand_format = kTf32;
  } else if (preparation.folds_alpha) {
    preparation.operand_format = kF32;
  }
  return preparation;
}

// Why the path does not suit the datapath; empty if it does.
std::string PathObjection(const Datapath& datapath, const Arithmetic& arithmetic) {
  const Path& path = arithmetic.path;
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
  const auto format = [&](const char* name) { return settings.GetFormat(name).value_or(kF32); };
  return {
      .unit = &FindUnit(settings.Get("unit").value_or("exact")),
      .widen_to = settings.GetFormat("widen_to"),
      .accumulator = format("acc_dtype"),
      .path = {.k_slice = settings.GetInteger("k_slice").value_or(0),
               .k_ways = settings.GetInteger("k_ways").value_or(0),
               .k_width = static_cast<int>(settings.GetInteger("k_width").value_or(0)),
               .partial = format("partial_dtype"),
               .total = format("total_dtype"),
               .k_residue = static_cast<int>(settings.GetInteger("k_residue").value_or(0))},
      .fused_epilogue = settings.Get("epilogue") != "separate",
      .alpha_format = format("alpha_dtype"),
      .out_rounding = RoundingOf(settings, "out_rounding"),
      .preparation = PreparationOf(settings),
      .scales_slices = settings.Get("alpha_in") == "slices",
      .intermediates = {format("sum_dtype"), format("product_dtype"), format("sigmoid_dtype"),
                        format("activation_dtype"), format("gate_dtype"), format("up_dtype")},
  };
}

Settings SettingsOf(const Arithmetic& arithmetic) {
  const Path& path = arithmetic.path;
  Settings settings;
  settings.Set("unit", arithmetic.unit->name).Set("k_slice", std::to_string(path.k_slice));
  if (arithmetic.widen_to) settings.Set("widen_to", arithmetic.widen_to->name);
  if (path.k_ways != 0) settings.Set("k_ways", std::to_string(path.k_ways));
  if (path.k_width != 0) settings.Set("k_width", std::to_string(path.k_width));
  if (path.k_residue != 0) settings.Set("k_residue", std::to_string(path.k_residue));
  for (const auto& [name, format] : {std::pair("acc_dtype", arithmetic.accumulator),
                                     {"partial_dtype", path.partial},
                                     {"total_dtype", path.total},
                                     {"alpha_dtype", arithmetic.alpha_format},
                                     {"sum_dtype", arithmetic.intermediates.sum},
                                     {"product_dtype", arithmetic.intermediates.product},
                                     {"gate_dtype", arithmetic.intermediates.gate},
                                     {"up_dtype", arithmetic.intermediates.up},
                                     {"sigmoid_dtype", arithmetic.intermediates.sigmoid},
                                     {"activation_dtype", arithmetic.intermediates.activation}}) {
    if (format != kF32) settings.Set(name, format.name);
  }
  if (!arithmetic.fused_epilogue) settings.Set("epilogue", "separate");
  if (arithmetic.out_rounding == Rounding::kTowardZero) settings.Set("out_rounding", "zero");
  const Preparation& preparation = arithmetic.preparation;
  if (preparation.operand_format.value_or(kF32) != kF32) {
    settings.Set("operand_dtype", preparation.operand_format.value().name)
        .Set("operand_rounding", NameOf(preparation.operand_rounding));
  }
  if (preparation.folds_alpha) settings.Set("alpha_in", "operands");
  if (preparation.a_multiplier)
    settings.Set("a_multiplier", fmt::format("{}", *preparation.a_multiplier));
  if (preparation.adds_acc_last) settings.Set("acc_in", "epilogue");
  if (arithmetic.scales_slices) settings.Set("alpha_in", "slices");
  return settings;
}

Epilogue EpilogueOf(const Problem& problem, const Arithmetic& arithmetic) {
  Epilogue epilogue = {.dual = problem.dual(),
                       .activation = problem.activation,
                       .fused = arithmetic.fused_epilogue && problem.alpha && problem.bias,
                       .alpha = arithmetic.alpha_format,
                       .output = problem.out_format,
                       .rounding = arithmetic.out_rounding};
  if (arithmetic.intermediates.any()) epilogue.intermediates = arithmetic.intermediates;
  return epilogue;
}

std::optional<Plan> TryPlan(const Problem& problem, const Arithmetic& arithmetic) {
  const std::optional<UnitChoice> choice = ChooseFor(problem, *arithmetic.unit, arithmetic);
  if (!choice || !PathObjection(choice->datapath, arithmetic).empty()) return std::nullopt;
  return Plan{choice->datapath, arithmetic.path,    EpilogueOf(problem, arithmetic),
              choice->evidence, choice->widened_to, arithmetic.scales_slices};
}

Plan MakePlan(const Problem& problem, const Arithmetic& arithmetic) {
  if (const std::optional<Plan> plan = TryPlan(problem, arithmetic)) return *plan;
  if (const std::optional<UnitChoice> choice = ChooseFor(problem, *arithmetic.unit, arithmetic)) {
    throw Error(PathObjection(choice->datapath, arithmetic));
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
           ? " Matrix units read f32 data as tf32: try --operand-dtype tf32."
           : "");
}

}  // namespace fpemu
