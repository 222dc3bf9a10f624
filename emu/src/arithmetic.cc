#include "fpemu/emu/arithmetic.h"

#include "fpemu/formats/error.h"
#include "fpemu/formats/names.h"

namespace fpemu {
namespace {

std::optional<UnitChoice> ChooseFor(const Problem& problem, const Unit& unit,
                                    const Arithmetic& arithmetic) {
  return Choose(unit, problem.a.format, problem.branches.front().b.format, arithmetic.accumulator,
                arithmetic.widen_to);
}

// Why the path does not suit the datapath; empty if it does.
std::string PathObjection(const Datapath& datapath, const Path& path) {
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

Arithmetic ArithmeticOf(const Case& input) {
  const Settings& settings = input.settings;
  const auto acc = input.tensors.find("acc");
  const bool half = acc != input.tensors.end() && acc->second.dtype == DType::kF16;
  return {
      .unit = &FindUnit(settings.Get("unit").value_or("exact")),
      .widen_to = settings.GetFormat("widen_to"),
      .accumulator = settings.GetFormat("acc_dtype").value_or(half ? kF16 : kF32),
      .path = {.k_slice = settings.GetInteger("k_slice").value_or(0),
               .k_ways = settings.GetInteger("k_ways").value_or(0),
               .k_width = static_cast<int>(settings.GetInteger("k_width").value_or(0)),
               .partial = settings.GetFormat("partial_dtype").value_or(kF32),
               .total = settings.GetFormat("total_dtype").value_or(kF32),
               .k_residue = static_cast<int>(settings.GetInteger("k_residue").value_or(0))},
      .fused_epilogue = settings.Get("epilogue") != "separate",
      .alpha_format = settings.GetFormat("alpha_dtype").value_or(kF32),
      .out_rounding =
          settings.Get("out_rounding") == "zero" ? Rounding::kTowardZero : Rounding::kNearestEven,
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
                                     {"alpha_dtype", arithmetic.alpha_format}}) {
    if (format != kF32) settings.Set(name, format.name);
  }
  if (!arithmetic.fused_epilogue) settings.Set("epilogue", "separate");
  if (arithmetic.out_rounding == Rounding::kTowardZero) settings.Set("out_rounding", "zero");
  return settings;
}

std::optional<Plan> TryPlan(const Problem& problem, const Arithmetic& arithmetic) {
  const std::optional<UnitChoice> choice = ChooseFor(problem, *arithmetic.unit, arithmetic);
  if (!choice || !PathObjection(choice->datapath, arithmetic.path).empty()) return std::nullopt;
  const Epilogue epilogue = {.dual = problem.dual(),
                             .activation = problem.activation,
                             .fused = arithmetic.fused_epilogue && problem.alpha && problem.bias,
                             .alpha = arithmetic.alpha_format,
                             .output = problem.out_format,
                             .rounding = arithmetic.out_rounding};
  return Plan{choice->datapath, arithmetic.path, epilogue, choice->evidence, choice->widened_to};
}

Plan MakePlan(const Problem& problem, const Arithmetic& arithmetic) {
  if (const std::optional<Plan> plan = TryPlan(problem, arithmetic)) return *plan;
  if (const std::optional<UnitChoice> choice = ChooseFor(problem, *arithmetic.unit, arithmetic)) {
    throw Error(PathObjection(choice->datapath, arithmetic.path));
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
           ? " Matrix units read f32 data as tf32: try --a-format tf32 --b-format tf32."
           : "");
}

}  // namespace fpemu
