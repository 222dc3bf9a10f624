// The settings of a case: one table, which the command line and file metadata both read.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fpemu/formats/tensor.h"

namespace fpemu {

enum class SettingKind : uint8_t {
  kOperation,   // what the tensors are, and what is computed from them
  kArithmetic,  // how the kernel computes it
};

struct Setting {
  std::string_view name;
  std::string_view value;  // how help shows the value
  std::string_view help;
  // Returns the value's one spelling, or fails.
  std::function<std::string(std::string_view)> check;
  SettingKind kind = SettingKind::kOperation;
};

std::span<const Setting> SettingTable();

// Holds only known settings with valid values, each in its one spelling.
class Settings {
 public:
  Settings() = default;
  // Takes the keys that are settings, in any letter case and with `-` for `_`, and no others.
  explicit Settings(const Metadata& metadata);

  Settings& Set(std::string_view name, std::string_view value);
  // Takes all of `other`, in place of what is here.
  Settings& Update(const Settings& other);
  void Erase(const std::string& name) { values_.erase(name); }
  Settings WithoutArithmetic() const;

  bool Has(const std::string& name) const { return values_.contains(name); }
  std::optional<std::string> Get(const std::string& name) const;
  std::optional<int64_t> GetInteger(const std::string& name) const;
  std::optional<float> GetFloat(const std::string& name) const;
  std::optional<FloatFormat> GetFormat(const std::string& name) const;
  // Of a setting whose value is a list with commas.
  std::vector<std::string> GetList(const std::string& name) const;
  const Metadata& values() const { return values_; }

 private:
  Metadata values_;
};

// "--sfa-layout" for "sfa_layout".
std::string FlagOf(std::string_view setting);

}  // namespace fpemu
