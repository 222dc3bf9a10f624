// Pieces of messages.
#pragma once

#include <fmt/core.h>

#include "fpemu/formats/names.h"

namespace fpemu {

// "1 weight", "3 weights".
inline std::string Counted(size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

// "a", "a and b", "a and 5 more".
inline std::string FirstNames(const std::vector<std::string>& names) {
  if (names.size() <= 2) return ListNames(names, "and");
  return fmt::format("{} and {} more", names[0], names.size() - 1);
}

}  // namespace fpemu
