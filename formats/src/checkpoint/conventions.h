// The rows of the tables of conventions, by name.
#pragma once

#include "fpemu/formats/checkpoint.h"

namespace fpemu::checkpoint {

// Also finds a convention that is only read.
const Convention* ConventionNamed(std::string_view name);

inline bool Is(const Convention* convention, std::string_view name) {
  return convention != nullptr && convention->name == name;
}

}  // namespace fpemu::checkpoint
