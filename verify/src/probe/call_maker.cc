#include "probe/call_maker.h"

#include <algorithm>
#include <numeric>

#include "fpemu/emu/generate.h"
#include "fpemu/emu/groups.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/names.h"
#include "fpemu/formats/recipe.h"
#include "fpemu/ops/emulate.h"

namespace fpemu::probe {
namespace {

constexpr uint8_t kPoison = 0xFF;  // a NaN in every format that has one, but for fnuz

Preset OwnConventions(bool dual) {
  if (dual) return {.arguments = {{"a"}, {"b1"}, {"b2"}, {"sfa"}, {"sfb1"}, {"sfb2"}, {"alpha"}}};
  return {.arguments = {{"a"}, {"b"}, {"sfa"}, {"sfb"}, {"alpha"}}};
}

// The matrices in a layout, with NaNs in the padding if asked. Where the layout's library fills the
// padding along K, that part keeps its fill: kernels multiply it by zeros, which a NaN would spoil.
Tensor LaidOut(const Tensor& matrices, const Layout& layout,
               const std::function<Tensor(const Tensor&)>& lay_out, bool poisoned) {
  Tensor stored = lay_out(matrices);
  if (!poisoned || stored.items() == matrices.items()) return stored;
  Shape read = matrices.shape;
  if (layout.fill) read.back() = Padded(layout.columns, read.back());
  const Tensor blank = {matrices.dtype, read, RowMajorStrides(read)};
  const Tensor used = lay_out(Refilled(blank, [](int64_t) { return kPoison; }));
  return Refilled(stored,
                  [&](int64_t i) { return used.data[i] == kPoison ? stored.data[i] : kPoison; });
}

}  // namespace

Tensor Refilled(const Tensor& tensor, const std::function<uint8_t(int64_t offset)>& fill) {
  NewTensor result(tensor.dtype, tensor.shape);
  for (int64_t i = 0, count = tensor.byte_count(); i < count; ++i) result.data[i] = fill(i);
  result.tensor.strides = tensor.strides;
  return result.tensor;
}

KernelReply CallOnCopies(const CallableKernel& kernel, const KernelCall& call) {
  KernelCall copies = call;
  for (KernelArgument& argument : copies.arguments) {
    const uint8_t* original = argument.tensor.data;
    argument.tensor = Refilled(argument.tensor, [original](int64_t i) { return original[i]; });
  }
  KernelReply reply = kernel.call(copies);
  for (size_t i = 0; i < call.arguments.size() && reply.fault.empty(); ++i) {
    const Tensor& original = call.arguments[i].tensor;
    if (!call.arguments[i].is_output &&
        !std::equal(original.data, original.data + original.byte_count(),
                    copies.arguments[i].tensor.data)) {
      return {.fault = fmt::format("overwrote its input \"{}\"", call.arguments[i].role)};
    }
  }
  // A kernel may use the same memory for its next result.
  for (Tensor& out : reply.outputs) out = CopyTensor(out.dtype, out.shape, Contiguous(out).bytes());
  return reply;
}

CallMaker::CallMaker(const CallableKernel& kernel)
    : given_(kernel.settings), takes_residual_(kernel.takes_residual) {
  const Preset* like = given_.Get(key::kLike);
  preset_ = like ? *like : OwnConventions(kernel.dual);
  dual_ = preset_.Takes("b1");
  settings_ = SpelledOut(given_);
  is_layer_ = !ops::IsPlainProduct({{}, settings_});
  for (const char* role : {"offsets", "group_ids", "counts"}) {
    if (preset_.Takes(role)) groups_role_ = role;
  }
  if (!like && is_layer_) preset_.arguments = {{"x"}};
  // Generate has the rule for the recipe and the formats that are left open.
  if (const Op op = ops::OperationOf({{}, settings_}).op; op == Op::kMoe && !like) {
    const std::array<int64_t, 3> sizes = WholeMultiples(settings_);
    given_ = settings_ =
        ops::Generate({1, 1, sizes[1], sizes[2], "gaussian", 0, false, settings_, 1, 1}).settings;
  } else if (op == Op::kGemm && is_layer_) {
    Settings formats = Generate({.k = 128, .settings = settings_}).settings;
    given_ = settings_ = formats;
  }
  if (is_layer_ || is_stacked()) return;
  // Generate has the rule for formats that are left open.
  Settings formats;
  for (const Key<BlockFormat>& operand : {key::kAFormat, key::kBFormat}) {
    if (const auto format = settings_.Get(operand)) formats.Set(operand, *format);
  }
  for (const Key<Scaling>& operand : {key::kAScaling, key::kBScaling}) {
    if (const auto scaling = settings_.Get(operand)) formats.Set(operand, *scaling);
  }
  if (const Recipe* recipe = settings_.Get(key::kARecipe)) formats.Set(key::kARecipe, recipe);
  formats = Generate({.settings = formats}).settings;
  settings_.Update(formats);
  given_.Update(formats);
  if (!settings_.Has(key::kOutDtype)) {
    const BlockFormat a = settings_.Get(key::kAFormat).value();
    const bool half = like && (a == Unscaled(kF16) || a == Unscaled(kBf16));
    settings_.Set(key::kOutDtype, half ? a.element : kF32);
  }
}

BlockFormat CallMaker::FormatOf(const std::string& role) const {
  const BlockFormat format = settings_.Get(FormatKey(role)).value();
  return role == "a" && settings_.Has(key::kARecipe) && format.scaled() ? Unscaled(kBf16) : format;
}

std::array<int64_t, 3> CallMaker::Multiples(bool own_multiples) const {
  std::array<int64_t, 3> multiples = {1, 1, 1};
  if (!own_multiples) multiples = preset_.multiples;
  const auto need = [&](int dimension, int64_t multiple) {
    multiples[dimension] = std::lcm(multiples[dimension], multiple);
  };
  if (is_layer_ || is_stacked()) {
    const std::array<int64_t, 3> own = WholeMultiples(settings_);
    for (int i = 0; i < 3; ++i) need(i, own[i]);
    return multiples;
  }
  if (const Recipe* recipe = settings_.Get(key::kARecipe))
    need(2, std::max(recipe->format.block, 1));
  for (const std::string side : {"a", "b"}) {
    const BlockFormat format = FormatOf(side);
    for (const bool scales : {false, true}) {
      if (scales && !format.scaled()) continue;
      const Layout& layout = settings_.LayoutOf(LayoutKey(scales ? "sf" + side : side));
      if (!layout.rows.pads) need(side == "a" ? 0 : 1, layout.rows.of);
      need(2, (scales ? format.block : format.elements_per_item()) *
                  (layout.columns.pads ? 1 : layout.columns.of));
    }
  }
  return multiples;
}

TensorMap CallMaker::Generated(const Shape& sizes, const std::string& profile,
                               uint64_t seed) const {
  if (is_layer_ || is_stacked()) return GeneratedWhole(sizes, profile, seed);
  GenerateOptions options = {sizes[3], sizes[0], sizes[1], sizes[2], profile, seed, dual_};
  for (const Key<Scaling>& operand : {key::kAScaling, key::kBScaling}) {
    if (const auto scaling = settings_.Get(operand)) options.settings.Set(operand, *scaling);
  }
  options.settings.Set(key::kAFormat, FormatOf("a")).Set(key::kBFormat, FormatOf("b"));
  TensorMap tensors = Generate(options).tensors;
  for (auto& [role, tensor] : tensors)
    tensor =
        Reinterpret(tensor, tensor.dtype, {sizes[3], tensor.shape.end()[-2], tensor.shape.back()});
  return tensors;
}

Tensor CallMaker::Unbatched(const Tensor& matrices) const {
  if (settings_.Get(key::kBatchAxis) == BatchAxis::kLast) return Permute(matrices, {1, 2, 0});
  if (matrices.shape[0] > 1) return matrices;
  return Reinterpret(matrices, matrices.dtype, {matrices.shape[1], matrices.shape[2]});
}

Tensor CallMaker::Held(const PresetArgument& argument, Tensor matrices, bool poisoned) const {
  using enum Holding;
  const Holding holding = argument.holding;
  const bool scales = argument.role.starts_with("sf");
  if (preset_.raw_e8m0 && matrices.dtype == DTypeOf(kE8M0)) matrices.dtype = DType::kU8;
  if (!scales && preset_.typed_fp4 && FormatOf(std::string(argument.role)).element == kE2M1)
    matrices.dtype = DType::kF4;
  if (holding == kSixDimensional)
    return LaidOut(matrices, FindLayout("blocked_128x4"), ToSixDimensionalView, poisoned);

  std::string_view name = settings_.LayoutOf(LayoutKey(argument.role)).name;
  if (holding == kByColumns) return Transposed(Contiguous(Transposed(Unbatched(matrices))));
  if (scales && matrices.dtype == DType::kF32 && preset_.float_scales) {
    // PyTorch wants B's scales K x N, and scales along K in column-major order.
    const Tensor own = Unbatched(matrices);
    if (argument.role == "sfb") return Transposed(own);
    return own.shape[1] > 1 ? Transposed(Contiguous(Transposed(own))) : own;
  }
  const bool flipped = holding == kMatrixFlipped || (holding == kColumnMajor && name != "linear");
  if (holding == kSpare || (holding == kColumnMajor && name == "transposed")) name = "linear";
  const Layout& layout = FindLayout(name);
  const Shape shape = matrices.shape;
  if (name != "linear" && shape[0] == 1 && settings_.Get(key::kBatchAxis) != BatchAxis::kLast)
    matrices = Unbatched(matrices);
  Tensor held = name == "linear"
                    ? matrices
                    : LaidOut(
                          matrices, layout, [&](const Tensor& x) { return ToLayout(x, layout); },
                          poisoned && scales);
  if (held.rank() == 3) held = Unbatched(held);
  const int64_t rows = holding == kStripes ? shape[1] / 16
                       : holding == kMatrix || holding == kMatrixFlipped
                           ? Padded(layout.rows, shape[1])
                           : 0;
  if (rows > 0 && held.items() % rows == 0)
    held = Reinterpret(held, held.dtype, {rows, held.items() / rows});
  return flipped && held.rank() == 2 ? Permute(held, {1, 0}) : held;
}

KernelCall CallMaker::Make(const std::vector<TensorMap>& groups, bool poisoned) const {
  if (is_layer_ || is_stacked()) return MakeWhole(groups.front(), poisoned);
  KernelCall call = {.poisoned = poisoned};
  std::vector<PresetArgument> arguments = preset_.arguments;
  for (const char* role : {"alpha", "out"}) {
    if (!preset_.Takes(role)) arguments.push_back({role});
  }
  if (preset_.two_levels && FormatOf("a") == kNvfp4 && !groups.front().contains("alpha"))
    arguments.insert(arguments.end(), {{"sfa.1"}, {"sfb.1"}});
  for (int group = 0; group < std::ssize(groups); ++group) {
    const TensorMap& tensors = groups[group];
    const Shape& a = tensors.at("a").shape;
    const int64_t n = settings_.Get(key::kN).value_or(tensors.at(dual_ ? "b1" : "b").shape[1]);
    call.sizes.push_back({a[1], n, a[2] * FormatOf("a").elements_per_item(), a[0]});
    const auto make = [&](const PresetArgument& argument) -> std::optional<Tensor> {
      const std::string role(argument.role);
      if (role == "out") {
        const Tensor blank = {DTypeOf(settings_.Get(key::kOutDtype).value()),
                              {a[0], a[1], n},
                              RowMajorStrides({a[0], a[1], n})};
        return Unbatched(Refilled(blank, [&](int64_t) { return poisoned ? kPoison : 0; }));
      }
      if (role == "b_source") {
        return Unbatched(
            Dequantize({FormatOf("b"), tensors.at("b"), tensors.at("sfb")}, DType::kBf16));
      }
      if (tensors.contains(role))
        return role == "alpha" ? tensors.at(role) : Held(argument, tensors.at(role), poisoned);
      if (role.starts_with("sf") && preset_.float_scales)
        return CopyTensor(DType::kF32, {}, std::vector{role.starts_with("sfa") ? 0.37F : 1.3F});
      return std::nullopt;
    };
    for (size_t i = 0; i < arguments.size(); ++i) {
      const std::optional<Tensor> tensor = make(arguments[i]);
      if (!tensor) continue;
      call.arguments.push_back({std::string(arguments[i].role),
                                i < preset_.arguments.size() ? preset_.PathOf(i, group) : "", group,
                                arguments[i].role == "out", arguments[i].holding == Holding::kSpare,
                                *tensor});
    }
  }
  return call;
}

Case CallMaker::CaseOf(const KernelCall& call, const KernelReply& reply) const {
  const int64_t wanted = std::ranges::count(call.arguments, true, &KernelArgument::is_output);
  if (std::ssize(reply.outputs) != wanted)
    Fail("it gave {} outputs, not {}", reply.outputs.size(), wanted);
  auto output = reply.outputs.begin();
  Case result = {{}, given_};
  for (const KernelArgument& argument : call.arguments) {
    // The source of B was made from B, so it says nothing of its own.
    if (argument.spare || argument.role == "b_source") continue;
    const std::string name =
        preset_.grouped() ? GroupedName{argument.group, argument.role}.Prefixed() : argument.role;
    result.tensors[name] = argument.is_output ? *output++ : argument.tensor;
  }
  return ApplyLike(result);
}

}  // namespace fpemu::probe
