#include "case_options.h"

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "fpemu/formats/advice.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/names.h"
#include "fpemu/formats/numbers.h"

namespace fpemu::cli {

std::vector<Option> WithSettings(std::vector<Option> own) {
  for (const Setting& setting : SettingTable()) {
    own.push_back(
        {advice::Switch(setting.name), std::string(setting.value), std::string(setting.help)});
  }
  return own;
}

std::vector<Option> WithCase(std::vector<Option> own) {
  own.insert(own.begin(), {"case", "CASE",
                           "FILE for all its tensors and settings; NAME=FILE or NAME=FILE:TENSOR "
                           "for one tensor; alpha=NUMBER",
                           /*required=*/true, /*repeats=*/true});
  return WithSettings(std::move(own));
}

Settings SettingsOf(const Arguments& arguments) {
  Settings settings;
  for (const Setting& setting : SettingTable()) {
    if (const auto value = arguments.Get(advice::Switch(setting.name).substr(2)))
      settings.Set(setting.name, *value);
  }
  return settings;
}

Case CaseOf(const Arguments& arguments) {
  for (const std::string& argument : arguments.All("case")) {
    const size_t sign = argument.find('=');
    const std::string name = CanonicalName(argument.substr(0, sign));
    if (sign != std::string::npos && std::ranges::count(NamesOf(SettingTable()), name) > 0 &&
        !std::filesystem::exists(argument)) {
      Fail("{} is a setting, not a tensor: write {} {}", name, advice::Switch(name),
           argument.substr(sign + 1));
    }
  }
  return ReadCase(arguments.All("case"), SettingsOf(arguments));
}

int64_t WholeNumber(const Arguments& arguments, const std::string& name, int64_t otherwise) {
  const std::optional<std::string> text = arguments.Get(name);
  if (!text) return otherwise;
  const double number = ParseNumber<double>(*text).value_or(-1);
  if (!(number >= 0 && number <= 0x1p53) || number != std::floor(number)) {
    Fail("--{} takes a whole number such as 5000 or 1e8, not \"{}\"", name, *text);
  }
  return static_cast<int64_t>(number);
}

}  // namespace fpemu::cli
