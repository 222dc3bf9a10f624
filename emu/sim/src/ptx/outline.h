// A module of PTX, without the bodies of its functions. It points into the text.
#pragma once

#include "ptx/syntax.h"
#include "ptx/tokens.h"

namespace fpemu::sim {

struct Definition {
  std::vector<Variable> results;
  std::vector<Variable> parameters;
  Dim3 cluster = {};
  int64_t most_threads = kMostThreads;
  Tokens body;
};

struct Outline {
  explicit Outline(std::string_view ptx);

  int capability = 0;  // of `.target`
  std::vector<Variable> variables;
  std::map<std::string, Definition, std::less<>> kernels;
  std::map<std::string, Definition, std::less<>> functions;
  std::map<int, std::string> files;
};

// The kernel of that name, with the variables that it uses and the functions that it calls inlined.
Function Parse(const Outline& outline, std::string_view name);

}  // namespace fpemu::sim
