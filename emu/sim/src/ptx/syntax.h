// A kernel as its PTX spells it, with every name resolved to one scope.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fpemu::sim {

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
};

struct SourceLine {
  std::string_view file;
  int line = 0;
};

struct Statement {
  std::string opcode;                  // "ld"
  std::vector<std::string> modifiers;  // "global", "v4", "b32"
  std::vector<Term> operands;
  std::optional<Term> guard;
  std::vector<std::string> labels;  // that lead here
  int ptx_line = 0;
  int file = -1;  // an index into Function::files
  int line = 0;
};

struct Variable {
  enum class Space : uint8_t { kParameter, kConstant, kShared, kDynamicShared, kLocal };

  std::string name;
  Space space = Space::kParameter;
  int64_t alignment = 1;
  int64_t size = 0;
  std::vector<uint8_t> initial;
};

struct Function {
  int capability = 0;  // of `.target`
  int64_t cluster = 0;
  std::vector<Variable> variables;  // the parameters are in order
  std::vector<Statement> statements;
  std::map<std::string, std::vector<Term>> branch_targets;
  std::map<int, std::string> files;
};

// The kernel of that name, with the module's variables.
Function Parse(std::string_view ptx, std::string_view name);

// Rewrites approximate divisions, and with `fuses` multiplies that feed only adds, as ptxas does.
void Lower(Function& function, bool fuses);

}  // namespace fpemu::sim
