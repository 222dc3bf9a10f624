// Reading a number as users type it.
#pragma once

#include <charconv>
#include <optional>
#include <string_view>

#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/names.h"

namespace fpemu {

// Nothing unless the whole text, without surrounding blanks, is one number that T holds.
template <typename T>
std::optional<T> ParseNumber(std::string_view text) {
  const FloatEnvironment environment;
  text = Trimmed(text);
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  T number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

}  // namespace fpemu
