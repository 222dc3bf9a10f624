// The words and signs of PTX, without its comments.
#pragma once

#include <string>
#include <string_view>

#include "fpemu/formats/error.h"

namespace fpemu::sim {

class Tokens {
 public:
  explicit Tokens(std::string_view text) : rest_(text) { Next(); }

  // Empty at the end. A word keeps its dots, as in "ld.shared::cta.b32", and a string its quotes.
  std::string_view peek() const { return token_; }
  int line() const { return line_; }
  // Whether the next token lies between the compiler's comments around inline assembly.
  bool in_inline_assembly() const { return in_inline_assembly_; }
  std::string_view Next();
  bool Take(std::string_view token);
  void Expect(std::string_view token);
  std::string Word();
  // From 0 to `most`.
  int64_t Count(int64_t most);
  void SkipLine(int line);
  // Passes over a pair of brackets and all that is inside.
  void SkipPair(std::string_view open, std::string_view close);

  [[noreturn]] void Refuse(std::string_view wanted) const;

 private:
  void SkipSpace();

  std::string_view rest_;
  std::string_view token_;
  int line_ = 1;
  bool in_inline_assembly_ = false;
};

bool IsDigit(char c);

}  // namespace fpemu::sim
