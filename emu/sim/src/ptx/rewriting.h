// What the passes over a kernel's statements share.
#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "ptx/syntax.h"

namespace fpemu::sim {

inline bool Has(const Statement& statement, std::string_view modifier) {
  return std::ranges::count(statement.modifiers, modifier) > 0;
}

// No name in PTX has a space.
inline Term Temporary(std::string_view purpose, size_t statement) {
  return {Term::Kind::kRegister, fmt::format("{} {}", purpose, statement)};
}

// Another instruction in the same place, under the same guard.
inline Statement Beside(const Statement& own, const std::string& opcode,
                        std::vector<std::string> modifiers, std::vector<Term> operands) {
  return {opcode, std::move(modifiers), std::move(operands), own.guard, {}, own.ptx_line,
          own.at, own.called_at};
}

// Replaces each statement with those that `expand` gives, if it gives any.
inline void Rewrite(std::vector<Statement>& statements,
                    const std::function<std::vector<Statement>(const Statement&, size_t)>& expand) {
  std::vector<Statement> all;
  for (size_t i = 0; i < statements.size(); ++i) {
    std::vector<Statement> own = expand(statements[i], i);
    if (own.empty()) {
      all.push_back(statements[i]);
      continue;
    }
    own.front().labels = statements[i].labels;
    std::ranges::move(own, std::back_inserter(all));
  }
  statements = std::move(all);
}

// Joins multiplies with the adds or scalings that they feed, as ptxas does.
void Fuse(std::vector<Statement>& statements);

}  // namespace fpemu::sim
