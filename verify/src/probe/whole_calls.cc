// The part of CallMaker for layers and for stacked groups, whose tensors Generate lays out itself.
#include <algorithm>
#include <numeric>
#include <utility>

#include "fpemu/emu/groups.h"
#include "fpemu/emu/random.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/recipe.h"
#include "fpemu/ops/emulate.h"
#include "probe/call_maker.h"

namespace fpemu::probe {
namespace {

constexpr int64_t kGroupTile = 128;

// Each group has up to `options.m` rows, in multiples of `multiple`, and some have none.
Case GenerateStack(GenerateOptions options, const std::string& role, int64_t multiple) {
  const int64_t groups = std::exchange(options.batch, 1);
  Random random(options.seed, 1);
  std::vector<int32_t> counts(groups);
  for (int32_t& count : counts)
    count =
        static_cast<int32_t>(random.Below(static_cast<int>(options.m / multiple) + 1) * multiple);
  counts[random.Below(static_cast<int>(groups))] = static_cast<int32_t>(options.m);

  std::vector<int32_t> ids;
  for (int32_t group = 0; group < groups; ++group) {
    ids.insert(ids.end(), counts[group], group);
    if (role == "group_ids") ids.resize(CeilDiv(ids.size(), kGroupTile) * kGroupTile, -1);
  }
  GenerateOptions of_b = options;
  of_b.batch = groups;
  if (role != "counts") options.m = std::ssize(ids);
  Case input = Generate(of_b);
  for (auto& [name, tensor] : input.tensors) {
    if (groups > 1) break;
    tensor.shape.insert(tensor.shape.begin(), 1);
    tensor.strides.insert(tensor.strides.begin(), 0);
  }
  if (role != "counts") {
    const TensorMap rows = Generate(options).tensors;
    for (const char* name : {"a", "sfa"}) input.tensors[name] = rows.at(name);
  }
  if (role == "offsets") std::partial_sum(counts.begin(), counts.end(), counts.begin());
  const std::vector<int32_t>& numbers = role == "group_ids" ? ids : counts;
  input.tensors[role] = CopyTensor(DType::kI32, {std::ssize(numbers)}, numbers);
  return input;
}

}  // namespace

std::array<int64_t, 3> WholeMultiples(const Settings& settings) {
  const Op op = settings.Get(key::kOp).value_or(Op::kGemm);
  const auto block_of = [&](Key<const Recipe*> own) -> int64_t {
    const Recipe* recipe = settings.Get(own);
    if (recipe == nullptr) return 1;
    if (!recipe->has_float_scales()) return recipe->format.block;
    return recipe->floats.columns == kWhole ? 1 : recipe->floats.columns;
  };
  const int64_t run = std::max<int64_t>(settings.Get(key::kGateOrder).value_or(GateOrder()).run, 1);
  const int64_t result = std::lcm(block_of(key::kOutRecipe), run);
  if (op == Op::kQuantize)
    return {1, settings.Has(key::kARecipe) ? block_of(key::kARecipe) : 16, 1};
  if (op == Op::kGate || op == Op::kRmsNorm) return {1, result, 1};

  // Enough for every format's blocks, and for the tiles that the weights' layouts need.
  int64_t rows = 1;
  int64_t depth = std::lcm<int64_t>(block_of(key::kARecipe), 32);
  for (const Key<const Layout*>& own : {key::kBLayout, key::kSfbLayout}) {
    const Layout& layout = settings.LayoutOf(own);
    if (!layout.rows.pads) rows = std::lcm(rows, layout.rows.of);
    if (!layout.columns.pads && layout.columns.of > 1)
      depth = std::lcm(depth, layout.columns.of * (layout.use == LayoutUse::kData ? 2 : 32));
  }
  if (op == Op::kGemm) return {1, std::lcm(result, rows), depth};
  return {1, std::lcm(depth, rows), std::lcm(std::lcm(depth, rows), run)};
}

TensorMap CallMaker::GeneratedWhole(const Shape& sizes, const std::string& profile,
                                    uint64_t seed) const {
  GenerateOptions options = {1, sizes[0], sizes[1], sizes[2], profile, seed, dual_, settings_};
  options.experts = sizes[3];
  options.topk = 1 + Random(seed, 2).Below(static_cast<int>(std::min<int64_t>(sizes[3], 4)));
  options.residual = takes_residual_;
  if (preset_.Takes("up_scale") ||
      (is_stacked() && settings_.LayoutOf(key::kSfaLayout).use != LayoutUse::kAny)) {
    Fail("fuzz cannot make the arguments of {}. Check its calls with verify.", preset_.name);
  }
  if (is_stacked()) options.batch = sizes[3];
  const bool by_columns = settings_.LayoutOf(key::kBLayout).name == "transposed" && is_stacked();
  if (by_columns) options.settings.Erase(key::kBLayout);
  const Case input = is_stacked() ? GenerateStack(options, groups_role_, preset_.multiples[0])
                                  : ops::Generate(options);

  TensorMap tensors = input.tensors;
  for (const auto& [role, tensor] : ops::Emulate(input, *MakeCpuEngine()).outputs)
    tensors["blank " + role] = tensor;
  if (by_columns) {
    tensors["b"] = Transposed(tensors.at("b"));
    for (const char* name : {"sfa", "sfb"}) {
      Tensor& scales = tensors.at(name);
      scales = Reinterpret(scales, scales.dtype, {scales.shape.begin(), scales.shape.end() - 1});
    }
  }
  if (std::ranges::count(preset_.arguments, Holding::kSpare, &PresetArgument::holding) == 0)
    return tensors;
  options.settings.Erase(key::kBLayout);
  options.settings.Erase(key::kSfbLayout);
  for (const auto& [role, tensor] : ops::Generate(options).tensors)
    tensors["spare " + role] = tensor;
  return tensors;
}

KernelCall CallMaker::MakeWhole(const TensorMap& tensors, bool poisoned) const {
  KernelCall call = {.poisoned = poisoned};
  const auto add = [&](const std::string& role, const std::string& path, bool spare) {
    const bool is_output = tensors.contains("blank " + role);
    const auto found = tensors.find((is_output ? "blank " : spare ? "spare " : "") + role);
    if (found == tensors.end()) return;
    Tensor tensor = found->second;
    if (is_output) tensor = Refilled(tensor, [&](int64_t) { return poisoned ? 0xFF : 0; });
    if (preset_.typed_fp4 && (role == "w1" || role == "w2")) tensor.dtype = DType::kF4;
    call.arguments.push_back({role, path, 0, is_output, spare, tensor});
  };
  for (size_t i = 0; given_.Has(key::kLike) && i < preset_.arguments.size(); ++i) {
    const PresetArgument& argument = preset_.arguments[i];
    add(std::string(argument.role), preset_.PathOf(i, 0), argument.holding == Holding::kSpare);
  }
  // The others go by their roles, in the order of the operation's table.
  const ops::Operation& operation = ops::OperationOf({{}, settings_});
  std::vector<std::string> roles(operation.outputs.begin(), operation.outputs.end());
  for (const auto& [name, tensor] : tensors) {
    if (name.find(' ') == std::string::npos) roles.push_back(name);
  }
  for (const std::string& role : roles) {
    if (std::ranges::count(call.arguments, role, &KernelArgument::role) == 0) add(role, "", false);
  }
  return call;
}

}  // namespace fpemu::probe
