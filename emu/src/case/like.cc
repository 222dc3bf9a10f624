#include "fpemu/emu/like.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "case/infer_formats.h"
#include "fpemu/emu/groups.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/names.h"

namespace fpemu {
namespace {

// The group's number in "0.3.1", the path of an entry in a grouped tuple.
int GroupOfPath(std::string_view path) {
  const std::optional<GroupedName> entry = ParseGroupedName(path.substr(path.find('.') + 1));
  return entry ? entry->group : 0;
}

std::optional<size_t> ArgumentAt(const Preset& preset, std::string_view path) {
  for (size_t i = 0; i < preset.arguments.size(); ++i) {
    if (preset.PathOf(i, GroupOfPath(path)) == path || preset.arguments[i].keyword == path)
      return i;
  }
  return std::nullopt;
}

[[noreturn]] void FailTuple(const Preset& preset, const std::string& problem) {
  std::vector<std::string> roles;
  for (const PresetArgument& argument : preset.arguments) {
    roles.push_back(
        fmt::format("{}{}", argument.role, argument.holding == Holding::kSpare ? " (linear)" : ""));
  }
  Fail("{} takes {}{}, but {}. Check that it is the right preset, or name the tensors.",
       preset.name, preset.grouped() ? "three lists that hold each group's " : "",
       ListNames(roles, "and"), problem);
}

bool IsNumber(std::string_view text) {
  return !text.empty() && text.find_first_not_of("0123456789") == std::string_view::npos;
}

bool IsFloat(const Tensor& tensor) {
  return tensor.dtype == DType::kF32 || tensor.dtype == DType::kF64;
}

// M, or N of a B that is K x N. None unless the operand is a matrix laid out as the preset has it.
std::optional<int64_t> OuterSize(const Case& input, const Settings& given,
                                 const std::string& name) {
  const auto found = input.tensors.find(name);
  if (found == input.tensors.end() || found->second.rank() != 2 || given.Has(LayoutKey(name)))
    return std::nullopt;
  return found->second.shape[name == "a" ? 0 : 1];
}

// The products of two operands' f32 scales become alpha.
void SetAlpha(Case& input, const Tensor& of_rows, const Tensor& of_columns) {
  if (input.tensors.contains("alpha"))
    Fail("the f32 scales of A and B make up alpha, but there is an \"alpha\" too. Remove it.");
  const FloatEnvironment environment;
  const NewTensor alpha(DType::kF32, {of_rows.items(), of_columns.items()});
  const std::vector<double> columns = Values(of_columns);
  auto* to = alpha.as<float>();
  for (const double row : Values(of_rows)) {
    for (const double column : columns)
      *to++ = static_cast<float>(row) * static_cast<float>(column);
  }
  input.tensors["alpha"] = alpha.tensor;
}

// A list of scales arrives as "0.sfa" and "1.sfa", or as "sfa.0" and "sfa.1". The first entry
// becomes "sfa", and the second, the global scale, goes into alpha.
void FoldGlobalScales(Case& input) {
  TensorMap globals;
  for (const auto& [name, tensor] : TensorMap(input.tensors)) {
    const std::optional<GroupedName> entry = ParseGroupedName(name);
    if (!entry || (entry->role != "sfa" && entry->role != "sfb")) continue;
    if (entry->group > 1 || (entry->group == 1 && (!IsFloat(tensor) || tensor.items() != 1))) {
      Fail("entry {} of \"{}\" is {}, but a list of scales is [block scales, one f32 number].",
           entry->group, entry->role, Describe(tensor));
    }
    input.tensors.erase(name);
    if (!(entry->group == 0 ? input.tensors : globals).emplace(entry->role, tensor).second)
      Fail("the tensor \"{}\" is given twice, once as \"{}\". Keep one.", entry->role, name);
  }
  if (globals.size() == 1)
    Fail("give both operands a global scale after their block scales, or neither.");
  if (globals.size() == 2) SetAlpha(input, globals.at("sfa"), globals.at("sfb"));
}

// F32 scales in place of block scales are laid out as their operand is, so B's are K x N.
void ShapeFloatScales(Case& input, const Settings& given) {
  for (const char* name : {"sfa", "sfb"}) {
    if (!input.tensors.contains(name) || !IsFloat(input.tensors.at(name))) return;
  }
  if (input.tensors.contains("alpha"))
    Fail("the f32 scales of A and B make up alpha, but there is an \"alpha\" too. Remove it.");
  input.settings.Erase(key::kSfaLayout);
  input.settings.Erase(key::kSfbLayout);
  Tensor& sfb = input.tensors.at("sfb");
  if (sfb.rank() != 2 || given.Has(key::kSfbLayout) || IsStacked(input)) return;
  // For tiles of 128 x 128, PyTorch pads the blocks of K to a multiple of 4.
  const Tensor& sfa = input.tensors.at("sfa");
  if (sfa.rank() == 2 && sfb.shape[0] == CeilDiv(sfa.shape[1], 4) * 4)
    sfb = Narrow(sfb, 0, 0, sfa.shape[1]);
  // `scaled_mm` takes B's scales for each 1 x 128 as N x K / 128.
  const bool by_rows = sfa.rank() == 2 && sfb.shape[1] == sfa.shape[1] &&
                       sfb.shape[0] == OuterSize(input, given, "b") && sfb.shape[0] != sfb.shape[1];
  if (!by_rows) sfb = Transposed(sfb);
}

// The library reads a vector whatever its shape, where broadcasting would go by the shape.
void FlattenBias(const Preset& preset, Case& input, const Settings& given) {
  const auto bias = input.tensors.find("bias");
  if (bias == input.tensors.end()) return;
  const int64_t count = bias->second.items();
  if (const auto n = OuterSize(input, given, "b"); n && count != *n) {
    Fail("\"bias\" is {}, but {} takes N = {} numbers.", Describe(bias->second), preset.name, *n);
  }
  bias->second = Reinterpret(bias->second, bias->second.dtype, {count});
}

void ShapeAlpha(const Preset& preset, Case& input, const Settings& given) {
  const auto alpha = input.tensors.find("alpha");
  if (preset.alphas == Alphas::kNone || alpha == input.tensors.end()) return;
  const int64_t count = alpha->second.items();
  if (count == 1) return;
  if (preset.alphas == Alphas::kOne)
    Fail("\"alpha\" is {}, but {} takes one number.", Describe(alpha->second), preset.name);
  if (const auto m = OuterSize(input, given, "a"); m && count != *m) {
    Fail("\"alpha\" is {}, but {} takes one number, or one for each of the M = {} rows of A.",
         Describe(alpha->second), preset.name, *m);
  }
  alpha->second = Reinterpret(alpha->second, alpha->second.dtype, {count, 1});
}

// The kernel would read such a view's memory and fpemu its indices, so the two would disagree.
void RefuseTransposedScales(const Preset& preset, const Case& input, const Settings& given) {
  for (const std::string name : {"sfa", "sfb"}) {
    const auto found = input.tensors.find(name);
    if (found == input.tensors.end() || given.Has(LayoutKey(name))) continue;
    const Tensor& scales = found->second;
    if (IsFloat(scales)) continue;
    if (scales.rank() == 2 && !scales.is_contiguous() && Transposed(scales).is_contiguous()) {
      Fail("\"{}\" is a transposed view, but {} takes the scales as the quantizer wrote them.",
           name, preset.name);
    }
  }
}

// The kernel reads the scales' memory. A copy of the transposed view has lost its strides, so its
// shape has to say which way round it is.
void UnflipScales(const Tensor& b, Tensor& scales) {
  if (scales.rank() != 2 || b.rank() != 2) return;
  const int64_t rows = Padded(FindLayout("blocked_128x4").rows, b.shape[1]);
  if (scales.is_contiguous() && scales.shape == Shape{rows, rows}) {
    Fail(
        "\"sfb\" is {} and row-major, so it could be the quantizer's result or a copy of its "
        "transpose. Give the quantizer's result flattened, or its transposed view.",
        Describe(scales));
  }
  if (scales.strides[0] < scales.strides[1] || (scales.shape[1] == rows && scales.shape[0] != rows))
    scales = Permute(scales, {1, 0});
}

bool FitsAsItIs(const Case& input) {
  std::vector<std::string> needed = cases::BranchNames(input);
  needed.emplace_back("a");
  if (!std::ranges::all_of(needed, [&](auto& name) { return input.tensors.contains(name); }))
    return false;
  try {
    cases::InferFormats(input);
    return true;
  } catch (const Error&) {
    return false;
  }
}

Settings WithFittingVariant(const Preset& preset, const Case& input, const Settings& given) {
  std::vector<Settings> fits;
  for (const Metadata& variant : preset.variants) {
    Case trial = input;
    trial.settings.Update(Settings(variant)).Update(given);
    if (FitsAsItIs(trial)) fits.push_back(trial.settings);
  }
  if (fits.empty()) return Settings(input.settings).Update(given);
  // Where the case names one operand's format, the other is taken to be like it.
  const auto mixed = [](const Settings& fit) {
    return fit.Get(key::kAFormat) != fit.Get(key::kBFormat);
  };
  if (!std::ranges::all_of(fits, mixed)) std::erase_if(fits, mixed);
  // Tiled scales in plain bytes are padded to the same size for either format if K <= 64.
  for (const Key<BlockFormat>& operand : {key::kAFormat, key::kBFormat}) {
    const BlockFormat first = fits.front().Get(operand).value_or(BlockFormat{});
    const BlockFormat last = fits.back().Get(operand).value_or(BlockFormat{});
    if (first == last) continue;
    Fail("the scales are plain bytes, and could be those of {} or of {}. Say which with {}.",
         first.name, last.name, advice::Option(operand));
  }
  return fits.front();
}

std::string OutputDType(const Preset& preset, const Case& input) {
  if (!preset.out_dtype.empty()) return std::string(preset.out_dtype);
  const auto a = input.tensors.find("a");
  const DType dtype = a == input.tensors.end() ? DType::kF32 : a->second.dtype;
  return dtype == DType::kF16 ? "f16" : dtype == DType::kBf16 ? "bf16" : "f32";
}

// One product, whose tensors have their roles.
Case Adapt(const Preset& preset, Case input) {
  TensorMap& tensors = input.tensors;
  const Settings given = input.settings;
  input.settings = Settings(preset.settings);
  if (preset.adapt != nullptr) {
    preset.adapt(input, given);
    input.settings.Update(given);
    return input;
  }
  ShapeAlpha(preset, input, given);
  if (preset.float_scales) {
    FoldGlobalScales(input);
    ShapeFloatScales(input, given);
    FlattenBias(preset, input, given);
  }
  if (preset.contiguous_scales) RefuseTransposedScales(preset, input, given);
  if (tensors.contains("b")) {
    const auto flipped =
        std::ranges::find(preset.arguments, Holding::kMatrixFlipped, &PresetArgument::holding);
    if (flipped != preset.arguments.end() && tensors.contains("sfb"))
      UnflipScales(tensors.at("b"), tensors.at("sfb"));
    // A shuffled B is still handed over as its transposed view.
    const bool shuffled = given.LayoutOf(key::kBLayout).use != LayoutUse::kAny;
    if (shuffled && input.settings.LayoutOf(key::kBLayout).name == "transposed" &&
        tensors.at("b").rank() == 2)
      tensors["b"] = Permute(tensors.at("b"), {1, 0});
  }
  if (!tensors.contains("out") || Info(tensors.at("out").dtype).is_integer)
    input.settings.Set(key::kOutDtype, OutputDType(preset, input));
  input.settings = WithFittingVariant(preset, input, given);
  return input;
}

}  // namespace

bool Preset::Takes(std::string_view role) const {
  return std::ranges::count(arguments, role, &PresetArgument::role) > 0;
}

std::string Preset::PathOf(size_t argument, int group) const {
  std::string path(arguments[argument].path);
  if (!arguments[argument].by_position) return std::string(arguments[argument].keyword);
  if (path.empty()) return std::to_string(argument);
  return grouped() ? path.replace(path.find('#'), 1, std::to_string(group)) : path;
}

std::map<std::string, std::string> RolesOf(const Preset& preset,
                                           const std::vector<std::string>& names) {
  std::map<std::string, std::string> roles;
  std::set<std::string> taken;
  std::map<std::string, size_t> entries;
  const auto path_of = [](std::string_view name) {
    return name.substr(name.starts_with("data.") ? 5 : 0);
  };
  for (const std::string& name : names) {
    if (const std::optional<size_t> argument = ArgumentAt(preset, path_of(name))) {
      entries[name] = *argument;
      continue;
    }
    if (IsNumber(name) && !preset.grouped()) FailTuple(preset, "there is an entry number " + name);
    // The list that a grouped kernel returns.
    const std::string role = IsNumber(name) ? "out." + name : name;
    const std::optional<GroupedName> grouped = ParseGroupedName(role);
    taken.insert(roles[name] = grouped && preset.grouped() ? grouped->Prefixed() : role);
  }
  std::set<size_t> seen;
  for (const auto& [name, index] : entries) {
    seen.insert(index);
    const PresetArgument& argument = preset.arguments[index];
    std::string role(argument.role);
    if (preset.grouped()) role = GroupedName{GroupOfPath(path_of(name)), role}.Prefixed();
    // The tuple's own output buffer counts only where no `out` is given.
    if (argument.holding == Holding::kSpare || (argument.role == "out" && taken.contains(role)))
      continue;
    if (taken.contains(role))
      Fail("\"{}\" is given by name and as entry {} of {}. Keep one.", role, name, preset.name);
    roles[name] = role;
  }
  for (size_t i = 0; preset.one_tuple && !seen.empty() && i < preset.arguments.size(); ++i) {
    if (!seen.contains(i) && preset.arguments[i].role != "out" && preset.arguments[i].by_position)
      FailTuple(preset, fmt::format("entry {} is missing", preset.PathOf(i, 0)));
  }
  return roles;
}

Settings SpelledOut(const Settings& given) {
  const Preset* like = given.Get(key::kLike);
  if (!like) return given;
  const Preset& preset = *like;
  Settings settings(preset.settings);
  if (!given.Has(key::kBFormat) && !given.Has(key::kARecipe) && !given.Has(key::kBScaling) &&
      (!given.Has(key::kAFormat) || settings.Has(key::kOp)))
    settings.Update(Settings(preset.variants.front()));
  if (!preset.out_dtype.empty()) settings.Set(key::kOutDtype, preset.out_dtype);
  settings.Update(given).Erase(key::kLike);
  return settings;
}

Case ApplyLike(const Case& input) {
  const Preset* like = input.settings.Get(key::kLike);
  if (!like) return input;
  const Preset& preset = *like;
  std::vector<std::string> names;
  for (const auto& [name, tensor] : input.tensors) names.push_back(name);
  Case renamed = {{}, input.settings};
  renamed.settings.Erase(key::kLike);
  for (const auto& [name, role] : RolesOf(preset, names)) {
    if (!renamed.tensors.emplace(role, input.tensors.at(name)).second)
      Fail("the tensor \"{}\" is given twice, once as \"{}\". Keep one.", role, name);
  }
  if (!IsGrouped(renamed) || IsStacked(renamed)) return Adapt(preset, renamed);

  Case result = {{}, Settings(preset.settings).Update(renamed.settings)};
  const std::vector<Case> groups = SplitGroups(renamed);
  // Backwards, so that the first group that has rows settles what the tensors leave open.
  for (int i = static_cast<int>(groups.size()) - 1; i >= 0; --i) {
    InGroup(i, [&] {
      const Case group = Adapt(preset, groups[i]);
      if (!IsEmptyGroup(group)) result.settings = group.settings;
      for (const auto& [role, tensor] : group.tensors)
        result.tensors[GroupedName{i, role}.Prefixed()] = tensor;
    });
  }
  return result;
}

}  // namespace fpemu
