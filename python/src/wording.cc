// The libraries' advice, as keyword arguments.
#include <fmt/format.h>

#include "binding.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/names.h"
#include "fpemu/formats/numbers.h"

namespace fpemu::python {
namespace {

std::vector<std::string> Literals(std::vector<std::string> values) {
  for (std::string& value : values) {
    if (!ParseNumber<double>(value)) value = fmt::format("{:?}", value);
  }
  return values;
}

class Keywords : public advice::Wording {
 public:
  std::string Option(std::string_view name, const std::vector<std::string>& values) const override {
    return fmt::format("{}={}", name, values.empty() ? "" : ListNames(Literals(values)));
  }
  std::string List(std::string_view name, const std::vector<std::string>& values) const override {
    return fmt::format("{}=[{}]", name, fmt::join(Literals(values), ", "));
  }
  std::string Switch(std::string_view name) const override { return fmt::format("{}=True", name); }
  std::string_view separator() const override { return ", "; }
  std::string Tensor(std::string_view role, std::string_view /*present_name*/) const override {
    return fmt::format("{}=...", role);
  }
  std::string Json() const override { return "to_dict()"; }
};

}  // namespace

void UsePythonWording() {
  static const Keywords keywords;
  advice::Use(keywords);
}

}  // namespace fpemu::python
