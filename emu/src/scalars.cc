#include "fpemu/emu/scalars.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "fpemu/formats/files.h"
#include "fpemu/formats/float_environment.h"

namespace fpemu {
namespace {

constexpr const char* kScalars[] = {"alpha", "alpha1", "alpha2"};

std::optional<Tensor> Scalar(std::string_view text) {
  const FloatEnvironment environment;
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return CopyTensor(DType::kF32, {}, std::vector{static_cast<float>(number)});
}

}  // namespace

void TakeScalarsFromMetadata(TensorFile& file) {
  for (const char* name : kScalars) {
    if (!file.metadata.contains(name)) continue;
    if (const auto scalar = Scalar(file.metadata.at(name))) file.tensors.emplace(name, *scalar);
  }
}

TensorFile ReadWithScalars(const std::vector<std::string>& arguments,
                           std::vector<std::string> strict_keys) {
  std::vector<std::string> sources;
  TensorMap typed;
  for (const std::string& argument : arguments) {
    const std::string name = argument.substr(0, argument.find('='));
    const bool named = name != argument && std::ranges::count(kScalars, name) > 0;
    if (const auto scalar = named ? Scalar(argument.substr(name.size() + 1)) : std::nullopt) {
      typed[name] = *scalar;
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
