// A kernel as its PTX spells it, with every name resolved to one scope.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fpemu/sim/simulator.h"

namespace fpemu::sim {

inline constexpr size_t kMostInstructions = 1 << 20;  // as a Stamp holds

struct Term {
  enum class Kind : uint8_t {
    kRegister,
    kSymbol,   // a variable, a label or a special register, plus `number`
    kInteger,  // or the bits of a float that is written in hexadecimal
    kReal,     // `number` holds a double's bits
    kList,     // {a, b} or a|b
    kAddress,  // [parts[0] + number], perhaps with more parts
  };

  Kind kind = Kind::kInteger;
  std::string name;
  uint64_t number = 0;
  bool negated = false;  // !p
  std::vector<Term> parts;
  bool is_predicate = false;  // of a register
};

struct SourceLine {
  std::string_view file;
  int line = 0;
};

struct Location {
  int file = -1;  // an index into Function::files
  int line = 0;

  bool operator==(const Location&) const = default;
};

struct Statement {
  std::string opcode;                  // "ld"
  std::vector<std::string> modifiers;  // "global", "v4", "b32"
  std::vector<Term> operands;
  std::optional<Term> guard;
  std::vector<std::string> labels;  // that lead here
  int ptx_line = 0;
  Location at;
  Location called_at;  // the outermost call, if `at` lies in a function that the kernel calls
};

struct Function {
  int capability = 0;  // of `.target`
  Dim3 cluster = {};
  int64_t most_threads = kMostThreads;
  std::vector<Variable> variables;  // the parameters are in order
  std::vector<Statement> statements;
  std::map<std::string, std::vector<Term>> branch_targets;
  std::map<int, std::string> files;
};

// Rewrites approximate divisions, and with `fuses` multiplies that feed only adds, as ptxas does.
void Lower(Function& function, bool fuses);

}  // namespace fpemu::sim
