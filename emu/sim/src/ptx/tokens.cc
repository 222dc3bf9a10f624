#include "ptx/tokens.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <utility>

namespace fpemu::sim {
namespace {

bool IsInWord(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '$' || c == '%' ||
         c == '.';
}

size_t TokenLength(std::string_view text) {
  if (text.empty()) return 0;
  if (text[0] == '"') return std::min(text.find_first_of("\"\n", 1), text.size() - 1) + 1;
  size_t end = 0;
  while (end < text.size() && (IsInWord(text[end]) || (end > 0 && text.substr(end, 2) == "::")))
    end += text[end] == ':' ? 2 : 1;
  return std::max<size_t>(end, 1);
}

}  // namespace

bool IsDigit(char c) { return c >= '0' && c <= '9'; }

void Tokens::SkipSpace() {
  while (!rest_.empty()) {
    size_t length = 1;
    if (rest_.starts_with("//")) {
      length = std::min(rest_.find('\n'), rest_.size());
      if (rest_.starts_with("// begin inline asm")) in_inline_assembly_ = true;
      if (rest_.starts_with("// end inline asm")) in_inline_assembly_ = false;
    } else if (rest_.starts_with("/*")) {
      length = std::min(rest_.find("*/"), rest_.size() - 2) + 2;
    } else if (rest_[0] != '\0' && std::isspace(static_cast<unsigned char>(rest_[0])) == 0) {
      return;
    }
    line_ += static_cast<int>(std::ranges::count(rest_.substr(0, length), '\n'));
    rest_.remove_prefix(length);
  }
}

std::string_view Tokens::Next() {
  SkipSpace();
  const std::string_view token = rest_.substr(0, TokenLength(rest_));
  rest_.remove_prefix(token.size());
  return std::exchange(token_, token);
}

bool Tokens::Take(std::string_view token) {
  if (token_ != token) return false;
  Next();
  return true;
}

void Tokens::Expect(std::string_view token) {
  if (!Take(token)) Refuse(fmt::format("\"{}\"", token));
}

std::string Tokens::Word() {
  if (token_.empty() || !IsInWord(token_[0]) || IsDigit(token_[0])) Refuse("a name");
  return std::string(Next());
}

int64_t Tokens::Count(int64_t most) {
  int64_t count = -1;
  const char* end = token_.data() + token_.size();
  if (std::from_chars(token_.data(), end, count).ptr != end || count < 0 || count > most)
    Refuse(fmt::format("a number from 0 to {}", most));
  Next();
  return count;
}

void Tokens::SkipLine(int line) {
  while (!token_.empty() && line_ == line) Next();
}

void Tokens::SkipPair(std::string_view open, std::string_view close) {
  Expect(open);
  for (int depth = 1; depth > 0; Next()) {
    if (token_.empty()) Expect(close);
    depth += token_ == open ? 1 : token_ == close ? -1 : 0;
  }
}

void Tokens::Refuse(std::string_view wanted) const {
  constexpr size_t kMostShown = 40;
  Fail("line {} of the PTX has {} where {} belongs", line_,
       token_.empty() ? "its end" : fmt::format("\"{}\"", token_.substr(0, kMostShown)), wanted);
}

}  // namespace fpemu::sim
