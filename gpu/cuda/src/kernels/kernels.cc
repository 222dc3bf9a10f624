// The entry to the production kernels: what they accept, and the arithmetic that each declares.
#include <optional>

#include "backend.h"
#include "fpemu/emu/like.h"
#include "fpemu/emu/mma.h"
#include "fpemu/emu/outline.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/names.h"
#include "kernels/schedule.h"
#include "operands.h"

namespace fpemu::cuda {
namespace {

using enum Schedule::Family;

// None unless QuantizingReader gives the recipe's values. The sign of a zero changes no sum.
std::optional<ScaleRule> RuleOf(const Recipe& recipe) {
  const MxRules& mx = recipe.mx;
  if (recipe.format != kMxfp4 || recipe.element.tie != Rounding::kNearestEven || mx.t.text != "a" ||
      mx.subtract != 2 || mx.tiny != MxRules::Tiny::kPlain) {
    return std::nullopt;
  }
  if (mx.exponent == ExponentRule::kFrom175) return ScaleRule{0x20, mx.top};
  if (mx.exponent == ExponentRule::kCeil) return ScaleRule{0x7F, mx.top};
  return std::nullopt;
}

void RequireQuantizable(const Recipe& recipe) {
  if (RuleOf(recipe)) return;
  std::vector<std::string> able;
  for (const Recipe& other : Recipes()) {
    if (RuleOf(other)) able.emplace_back(other.name);
  }
  Fail("the CUDA kernel cannot quantize by {}. Use {}, or quantize A first with `fpemu quantize`.",
       recipe.name, ListNames(able));
}

KernelInfo Describe(const Problem& problem, Operands operands, const Schedule& schedule) {
  if (schedule.family == kGemv) return {"nvfp4 GEMV", {}};
  constexpr std::string_view kNames[] = {"nvfp4", "mxfp4", "bf16-to-mxfp4", "f16"};
  const bool wgmma = schedule.family == kWgmma;
  const int capability = CurrentCard().capability;
  const Unit* unit = UnitOf(capability, wgmma ? Opcode::kWgmma : Opcode::kMmaSync);
  if (unit == nullptr) {
    Fail("no unit describes a GPU of compute capability {}.{}, so no kernel can declare its bits",
         capability / 10, capability % 10);
  }
  Arithmetic arithmetic = {unit};
  // These units would otherwise take FP4 as it is, on the cards that have such an instruction.
  if (operands != Operands::kF16) {
    if (unit->name == "sm120") arithmetic.unit = &FindUnit("blackwell_mma");
    arithmetic.widen_to = kBf16;
  }
  Path& path = arithmetic.path;
  path.k_width = wgmma && operands == Operands::kF16 ? 0 : LaneWidth(operands);
  if (schedule.ways > 1) path = {4 * path.k_width, schedule.ways, path.k_width};
  return {fmt::format("{} {}GEMM on {}", kNames[static_cast<int>(operands)],
                      problem.dual() ? "dual " : "", wgmma ? "wgmma" : "mma.sync"),
          arithmetic};
}

// Each bit of a row's index adds its own share to the offset, whatever the other bits are.
void SetRowSteps(std::span<const Rows> branches, std::span<RowStep> steps) {
  const auto& [codes, scales] = branches.front();
  if (branches.size() == 2) {
    steps[0] = {branches[1].codes.data - codes.data, branches[1].scales.data - scales.data};
    steps = steps.subspan(1);
  }
  for (size_t bit = 0; bit < steps.size(); ++bit) {
    steps[bit] = {static_cast<int64_t>(codes.row.Offset(8 << bit)),
                  static_cast<int64_t>(scales.row.Offset(8 << bit))};
  }
}

void LaunchWgmmaF16(const Region& a, const Region& b, const Output& out, int tile_m,
                    Scratch& scratch) {
  const auto dense = [&](const Region& region) {
    const std::optional<Dense> as_it_lies = AsDense(region);
    return as_it_lies ? *as_it_lies : DenseCopy(region, scratch);
  };
  const std::optional<Dense> transposed = AsDense(Transposed(b));
  WgmmaF16(dense(a), transposed ? *transposed : dense(b), transposed.has_value(), a.columns, out,
           tile_m, scratch.stream());
}

}  // namespace

Operands OperandsOf(const Problem& problem, const Recipe* a_recipe) {
  RequireIndexable(problem);
  if (problem.acc) Fail("the CUDA kernels start from zero, so the case cannot have an \"acc\"");
  const BlockFormat& a = problem.a.format;
  const BlockFormat& b = problem.branches.front().b.format;
  if (a_recipe != nullptr) {
    RequireQuantizable(*a_recipe);
    if (a == Unscaled(kBf16) && b == kMxfp4) return Operands::kBf16ByMxfp4;
  } else if (a == b) {
    if (a == kNvfp4) return Operands::kNvfp4;
    if (a == kMxfp4) return Operands::kMxfp4;
    if (a == Unscaled(kF16)) return Operands::kF16;
  }
  Fail(
      "no CUDA kernel multiplies {} by {}. There are kernels for nvfp4, mxfp4 and f16, and for "
      "bf16 with an a_recipe by mxfp4. `fpemu emulate --device cuda` takes every format.",
      a.name, b.name);
}

KernelInfo LaunchScheduled(const Problem& problem, void* out, Stream stream,
                           const Schedule& schedule, const Recipe* a_recipe) {
  const Operands operands = OperandsOf(problem, a_recipe);
  KernelInfo info = Describe(problem, operands, schedule);
  const Window all = WholeOutput(problem);
  const Epilogue epilogue = {.dual = problem.dual(),
                             .activation = problem.activation,
                             .fused = problem.alpha && problem.bias,
                             .output = problem.out_format};
  const Output output = OutputOf(problem, epilogue, all, DestinationOf(problem, out));
  const RawOperand a = RawOf(problem.a, all.batches, all.rows, problem.k);
  std::vector<RawOperand> b;
  b.reserve(problem.branches.size());
  for (const Branch& branch : problem.branches) {
    b.push_back(RawOf(branch.b, all.batches, all.columns, problem.k));
  }
  Scratch scratch(stream);
  if (schedule.family == kWgmma && operands == Operands::kF16) {
    LaunchWgmmaF16(a.codes, b.front().codes, output, schedule.tile.m, scratch);
    return info;
  }
  const std::vector<Rows> b_rows =
      RowsOf(b, problem.branches.front().b.format, scratch, schedule.family == kWgmma);
  Product product = {.operands = operands,
                     .k = static_cast<int>(problem.k),
                     .rule = a_recipe != nullptr ? RuleOf(*a_recipe).value() : ScaleRule{},
                     .b = b_rows.front(),
                     .a = RowsOf({&a, 1}, problem.a.format, scratch).front(),
                     .out = output};
  SetRowSteps(b_rows, product.steps);
  if (schedule.family == kGemv) Gemv(product, schedule.ways, stream);
  if (schedule.family == kMma) MmaGemm(product, schedule.tile, schedule.ways, stream);
  if (schedule.family == kWgmma)
    WgmmaFp4(product, schedule.tile.m, schedule.tile.n, schedule.ways, scratch);
  return info;
}

KernelInfo LaunchKernel(const Problem& problem, void* out, Stream stream,
                        const KernelOptions& options, const Recipe* a_recipe) {
  const Operands operands = OperandsOf(problem, a_recipe);
  const Card card = CurrentCard();
  if (card.capability < 80) {
    Fail("the CUDA kernels need compute capability 8.0 (Ampere), but this GPU has {}.{}",
         card.capability / 10, card.capability % 10);
  }
  return LaunchScheduled(problem, out, stream, ChooseSchedule(problem, operands, card, options),
                         a_recipe);
}

KernelProblem ResolveForKernel(const Case& input) {
  const Recipe* recipe = input.settings.Get(key::kARecipe);
  if (recipe != nullptr) RequireQuantizable(*recipe);
  return {ResolveUnquantized(OutlineOf(ApplyLike(input))), recipe};
}

}  // namespace fpemu::cuda
