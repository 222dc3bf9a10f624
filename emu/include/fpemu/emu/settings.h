// The settings of a case: one table, which the command line and file metadata both read.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "fpemu/emu/keys.h"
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
  std::vector<Op> ops = {Op::kGemm, Op::kMoe};  // the operations that take it
  SettingKind kind = SettingKind::kOperation;
};

std::span<const Setting> SettingTable();

std::string Name(Op op);

// Holds only known settings with valid values, each in its one spelling.
class Settings {
 public:
  // What Get gives: a pointer is null, and any other value is none, where the setting is not set.
  template <typename Value>
  using Found = std::conditional_t<std::is_pointer_v<Value>, Value, std::optional<Value>>;

  Settings() = default;
  // From names and values as users type them. Fails on a name that is no setting.
  explicit Settings(const Metadata& values);
  // A file's metadata may hold anything, so keys that are no settings are passed over.
  static Settings FromMetadata(const Metadata& metadata);

  template <typename Value>
  Found<Value> Get(Key<Value> key) const;
  // `linear` where the layout is not set.
  const Layout& LayoutOf(Key<const Layout*> key) const;
  bool Has(AnyKey key) const { return values_.contains(std::string(key.name)); }

  template <typename Value>
  Settings& Set(Key<Value> key, const std::type_identity_t<Value>& value);
  // As users type them: in any letter case, and with `-` for `_`.
  Settings& Set(std::string_view name, std::string_view value);
  // Takes all of `other`, in place of what is here.
  Settings& Update(const Settings& other);
  void Erase(AnyKey key) { values_.erase(std::string(key.name)); }
  Settings WithoutArithmetic() const;

  // Fails on a setting that the operation has no place for. Leaving the setting out would check the
  // kernel against another operation than the user described.
  void RequireSuitFor(Op op) const;

  // As text, the way files and reports hold them.
  const Metadata& values() const { return values_; }

 private:
  Metadata values_;
};

}  // namespace fpemu
