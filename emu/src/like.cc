#include "fpemu/emu/like.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "fpemu/emu/groups.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/names.h"
#include "infer_formats.h"

namespace fpemu {
namespace {

// The group's number in "0.3.1", the path of an entry in a grouped tuple.
int GroupOfPath(std::string_view path) {
  const std::optional<GroupedName> entry = ParseGroupedName(path.substr(path.find('.') + 1));
  return entry ? entry->group : 0;
}

std::optional<size_t> ArgumentAt(const Preset& preset, std::string_view path) {
  for (size_t i = 0; i < preset.arguments.size(); ++i) {
    if (preset.PathOf(i, GroupOfPath(path)) == path) return i;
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

// torch._scaled_mm's f32 scales, [M, 1] and [1, N] or one each, become their product.
void FoldFloatScales(Case& input) {
  const auto is_float = [&](const char* name) {
    return input.tensors.contains(name) && (input.tensors.at(name).dtype == DType::kF32 ||
                                            input.tensors.at(name).dtype == DType::kF64);
  };
  if (!is_float("sfa") || !is_float("sfb")) return;
  const Tensor sfa = input.tensors.extract("sfa").mapped();
  const Tensor sfb = input.tensors.extract("sfb").mapped();
  if (input.tensors.contains("alpha"))
    Fail("f32 scales \"sfa\" and \"sfb\" make up alpha, but there is an \"alpha\" too. Remove it.");
  if ((sfa.rank() == 2 && sfa.shape[1] != 1) || (sfb.rank() == 2 && sfb.shape[0] != 1) ||
      sfa.rank() > 2 || sfb.rank() > 2) {
    Fail(
        "\"sfa\" is {} and \"sfb\" is {}, but f32 scales must be one for each tensor, or [M, 1] "
        "and [1, N]. fpemu does not model f32 scales along K.",
        Describe(sfa), Describe(sfb));
  }
  const FloatEnvironment environment;
  const NewTensor alpha(DType::kF32, {sfa.items(), sfb.items()});
  const std::vector<double> columns = Values(sfb);
  auto* to = alpha.as<float>();
  for (const double row : Values(sfa)) {
    for (const double column : columns)
      *to++ = static_cast<float>(row) * static_cast<float>(column);
  }
  input.tensors["alpha"] = alpha.tensor;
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
  std::vector<std::string> needed = BranchNames(input);
  needed.emplace_back("a");
  if (!std::ranges::all_of(needed, [&](auto& name) { return input.tensors.contains(name); }))
    return false;
  try {
    InferFormats(input);
    return true;
  } catch (const Error&) {
    return false;
  }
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
  if (preset.float_scales) FoldFloatScales(input);
  if (tensors.contains("b")) {
    const auto flipped =
        std::ranges::find(preset.arguments, Holding::kMatrixFlipped, &PresetArgument::holding);
    if (flipped != preset.arguments.end() && tensors.contains("sfb"))
      UnflipScales(tensors.at("b"), tensors.at("sfb"));
    // A shuffled B is still handed over as its transposed view.
    const bool shuffled =
        FindLayout(given.Get("b_layout").value_or("linear")).use != LayoutUse::kAny;
    if (shuffled && input.settings.Get("b_layout") == "transposed" && tensors.at("b").rank() == 2)
      tensors["b"] = Permute(tensors.at("b"), {1, 0});
  }
  if (!tensors.contains("out") || Info(tensors.at("out").dtype).is_integer)
    input.settings.Set("out_dtype", OutputDType(preset, input));
  for (const Metadata& variant : preset.variants) {
    Case trial = input;
    trial.settings.Update(Settings(variant)).Update(given);
    if (FitsAsItIs(trial)) return trial;
  }
  input.settings.Update(given);
  return input;
}

}  // namespace

bool Preset::Takes(std::string_view role) const {
  return std::ranges::count(arguments, role, &PresetArgument::role) > 0;
}

std::string Preset::PathOf(size_t argument, int group) const {
  std::string path(arguments[argument].path);
  return path.empty() ? std::to_string(argument)
                      : path.replace(path.find('#'), 1, std::to_string(group));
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
    if (!seen.contains(i) && preset.arguments[i].role != "out")
      FailTuple(preset, fmt::format("entry {} is missing", preset.PathOf(i, 0)));
  }
  return roles;
}

Settings SpelledOut(const Settings& given) {
  const std::optional<std::string> like = given.Get("like");
  if (!like) return given;
  const Preset& preset = FindPreset(*like);
  Settings settings(preset.settings);
  if (!given.Has("a_format") && !given.Has("b_format") && !given.Has("a_recipe"))
    settings.Update(Settings(preset.variants.front()));
  if (!preset.out_dtype.empty()) settings.Set("out_dtype", preset.out_dtype);
  settings.Update(given).Erase("like");
  return settings;
}

Case ApplyLike(const Case& input) {
  const std::optional<std::string> like = input.settings.Get("like");
  if (!like) return input;
  const Preset& preset = FindPreset(*like);
  std::vector<std::string> names;
  for (const auto& [name, tensor] : input.tensors) names.push_back(name);
  Case renamed = {{}, input.settings};
  renamed.settings.Erase("like");
  for (const auto& [name, role] : RolesOf(preset, names)) {
    if (!renamed.tensors.emplace(role, input.tensors.at(name)).second)
      Fail("the tensor \"{}\" is given twice, once as \"{}\". Keep one.", role, name);
  }
  if (!IsGrouped(renamed)) return Adapt(preset, renamed);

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
