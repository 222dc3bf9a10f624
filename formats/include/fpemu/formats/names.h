// Looking up the rows of a table by a name as users type it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace fpemu {

// Without surrounding blanks.
std::string_view Trimmed(std::string_view text);
// Lower case, with `_` for `-` and no surrounding blanks.
std::string CanonicalName(std::string_view name);
// The same, with fpemu's name for a dtype of NumPy or PyTorch: "torch.bfloat16" becomes "bf16".
std::string CanonicalTypeName(std::string_view name);

// "a", "a or b", "a, b or c".
std::string ListNames(const std::vector<std::string>& names, std::string_view last = "or");

// Throws an Error that offers the nearest of `known` and lists them. `what` is "unit", say.
[[noreturn]] void FailUnknownName(std::string_view what, std::string_view name,
                                  const std::vector<std::string>& known);

template <typename Table>
std::vector<std::string> NamesOf(const Table& table) {
  std::vector<std::string> names;
  names.reserve(std::size(table));
  for (const auto& row : table) names.emplace_back(row.name);
  return names;
}

template <typename Table>
const auto& FindByName(const Table& table, std::string_view what, std::string_view name) {
  const std::string wanted = CanonicalName(name);
  for (const auto& row : table) {
    if (row.name == wanted) return row;
  }
  FailUnknownName(what, name, NamesOf(table));
}

}  // namespace fpemu
