#include "fpemu/emu/scalars.h"

#include <algorithm>
#include <filesystem>
#include <optional>

#include "fpemu/formats/error.h"
#include "fpemu/formats/files.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/numbers.h"

namespace fpemu {
namespace {

constexpr const char* kScalars[] = {"alpha", "alpha1",           "alpha2",
                                    "eps",   "out_global_scale", "h_global_scale"};

std::optional<Tensor> Scalar(std::string_view text) {
  const FloatEnvironment environment;
  const std::optional<double> number = ParseNumber<double>(text);
  if (!number) return std::nullopt;
  return CopyTensor(DType::kF32, {}, std::vector{static_cast<float>(*number)});
}

}  // namespace

void TakeScalarsFromMetadata(TensorFile& file) {
  for (const auto& [key, text] : file.metadata) {
    const std::string name = CanonicalName(key);
    if (std::ranges::count(kScalars, name) == 0 || file.tensors.contains(name)) continue;
    const std::optional<Tensor> scalar = Scalar(text);
    if (!scalar) {
      Fail(
          "the metadata gives {0} as \"{1:.40}\", which is no number such as 0.5 or 1e-3. Mend it, "
          "or "
          "override it with {0}=NUMBER.",
          name, text);
    }
    file.tensors.emplace(name, *scalar);
  }
}

TensorFile ReadWithScalars(const std::vector<std::string>& arguments,
                           std::vector<std::string> strict_keys) {
  std::vector<std::string> sources;
  TensorMap typed;
  for (const std::string& argument : arguments) {
    const std::string name = argument.substr(0, argument.find('='));
    const bool named = name != argument && std::ranges::count(kScalars, name) > 0;
    const std::string value = named ? argument.substr(name.size() + 1) : "";
    if (const auto scalar = Scalar(value)) {
      typed[name] = *scalar;
    } else if (named && value.find_first_not_of("0123456789+-.,eEf ") == std::string::npos &&
               !std::filesystem::exists(value)) {
      Fail("{} is neither a file nor a number such as 0.5 or 1e-3", argument);
    } else {
      sources.push_back(argument);
    }
  }
  for (const char* name : kScalars) {
    if (!typed.contains(name)) strict_keys.emplace_back(name);
  }
  TensorFile file = ReadTensorSources(sources, strict_keys);
  for (const auto& [name, scalar] : typed) file.tensors[name] = scalar;
  TakeScalarsFromMetadata(file);
  return file;
}

}  // namespace fpemu
