#include "fpemu/formats/advice.h"

#include <fmt/format.h>

#include <algorithm>

#include "fpemu/formats/names.h"

namespace fpemu::advice {
namespace {

class Flags : public Wording {
 public:
  std::string Option(std::string_view name, const std::vector<std::string>& values) const override {
    return values.empty() ? Switch(name) : Switch(name) + " " + ListNames(values);
  }
  std::string List(std::string_view name, const std::vector<std::string>& values) const override {
    return fmt::format("{} {}", Switch(name), fmt::join(values, " " + Switch(name) + " "));
  }
  std::string Switch(std::string_view name) const override {
    std::string flag = fmt::format("--{}", name);
    std::ranges::replace(flag, '_', '-');
    return flag;
  }
  std::string_view separator() const override { return " "; }
  std::string Tensor(std::string_view role, std::string_view present_name) const override {
    return present_name.empty() ? fmt::format("{0}=FILE or {0}=FILE:TENSOR", role)
                                : fmt::format("{}=FILE:{}", role, present_name);
  }
  std::string Json() const override { return Switch("json"); }
};

const Wording* chosen_wording = nullptr;

}  // namespace

const Wording& CommandLine() {
  static const Flags flags;
  return flags;
}

void Use(const Wording& wording) { chosen_wording = &wording; }

const Wording& Current() { return chosen_wording != nullptr ? *chosen_wording : CommandLine(); }

std::string Option(std::string_view name, std::string_view value) {
  return value.empty() ? Choices(name, {}) : Choices(name, {std::string(value)});
}

std::string Options(const Metadata& values, const Wording& wording) {
  std::vector<std::string> options;
  for (const auto& [name, value] : values) options.push_back(wording.Option(name, {value}));
  return fmt::to_string(fmt::join(options, wording.separator()));
}

}  // namespace fpemu::advice
