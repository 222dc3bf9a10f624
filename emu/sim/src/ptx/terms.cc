#include "ptx/terms.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <tuple>
#include <utility>

#include "fpemu/formats/numbers.h"
#include "ptx/types.h"

namespace fpemu::sim {
namespace {

bool IsAtLiteral(const Tokens& in) {
  return in.peek() == "-" || (!in.peek().empty() && IsDigit(in.peek()[0]));
}

Term ParseLiteral(Tokens& in) {
  const bool negative = in.Take("-");
  std::string_view text = in.peek();
  if (text.find('.') != std::string_view::npos) {
    const std::optional<double> value = ParseNumber<double>(text);
    if (!value) in.Refuse("a number");
    in.Next();
    return {.kind = Term::Kind::kReal,
            .number = std::bit_cast<uint64_t>(negative ? -*value : *value)};
  }
  const char prefix = text.size() > 2 && text[0] == '0' ? static_cast<char>(text[1] | ' ') : '\0';
  const int base = prefix == 'x' || prefix == 'f' || prefix == 'd' ? 16
                   : prefix == 'b'                                 ? 2
                   : text.starts_with('0')                         ? 8
                                                                   : 10;
  if (base == 16 || base == 2) text.remove_prefix(2);
  if (text.ends_with('U')) text.remove_suffix(1);
  Term term = {prefix == 'd' ? Term::Kind::kReal : Term::Kind::kInteger};
  const auto [end, error] =
      std::from_chars(text.data(), text.data() + text.size(), term.number, base);
  if (error != std::errc() || end != text.data() + text.size()) in.Refuse("a number");
  in.Next();
  const uint64_t sign = prefix == 'f' ? uint64_t{1} << 31 : prefix == 'd' ? uint64_t{1} << 63 : 0;
  if (negative) term.number = sign != 0 ? term.number ^ sign : -term.number;
  return term;
}

uint64_t ParseAddends(Tokens& in) {
  uint64_t sum = 0;
  while (in.Take("+") || in.peek() == "-") sum += ParseLiteral(in).number;
  return sum;
}

Term ParseTerm(Tokens& in, int depth) {
  using enum Term::Kind;
  if (depth > 2) in.Refuse("a name or a number");
  for (const auto& [open, close, kind] :
       {std::tuple("{", "}", kList), {"(", ")", kList}, {"[", "]", kAddress}}) {
    if (!in.Take(open)) continue;
    if (*open == '(' && in.Take(close)) return {kList};  // a call with no arguments
    Term term = {.kind = kind, .parts = ParseTerms(in, depth + 1)};
    in.Expect(close);
    if (kind == kAddress && term.parts[0].kind == kSymbol)
      term.number = std::exchange(term.parts[0].number, 0);
    return term;
  }
  if (IsAtLiteral(in)) return ParseLiteral(in);
  const bool negated = in.Take("!");
  Term term = {kSymbol, in.Word(), 0, negated};
  term.number = ParseAddends(in);
  return term;
}

// A number, or the address of a variable: "generic(x)+4". "0xFF00(x)" is its second byte.
void ParseInitialItem(Tokens& in, const Type& type, Variable& variable) {
  const int64_t size = std::max(type.total_bits() / 8, 1);
  const bool is_literal = IsAtLiteral(in);
  Term value = is_literal ? ParseLiteral(in) : Term();
  const bool is_masked = is_literal && in.Take("(");
  if (!is_literal || is_masked) {
    const bool is_generic = in.Take("generic");
    if (is_generic) in.Expect("(");
    Variable::Pointer pointer = {std::ssize(variable.initial), size, in.Word()};
    if (is_generic) in.Expect(")");
    pointer.addend = ParseAddends(in);
    if (is_masked) pointer.shift = std::countr_zero(value.number) % 64;
    if (is_masked) in.Expect(")");
    variable.pointers.push_back(std::move(pointer));
    value = {};
  }
  if (value.kind == Term::Kind::kReal && type.format != nullptr)
    value.number = Encode(*type.format, std::bit_cast<double>(value.number));
  for (int64_t i = 0; i < size; ++i) variable.initial.push_back(value.number >> 8 * i);
}

}  // namespace

std::vector<Term> ParseTerms(Tokens& in, int depth) {
  std::vector<Term> terms;
  do {
    terms.push_back(ParseTerm(in, depth));
    if (in.Take("|"))
      terms.back() = {.kind = Term::Kind::kList, .parts = {terms.back(), ParseTerm(in, depth)}};
  } while (in.Take(","));
  return terms;
}

Variable ParseVariable(Tokens& in, Variable::Space space) {
  constexpr int64_t kMostAlignment = 1 << 14;
  constexpr int64_t kMostBytes = int64_t{1} << 40;
  Variable variable = {.space = space};
  const Type* type = nullptr;
  bool is_pointer = false;  // then `.align` is that of what it points to
  while (in.peek().starts_with('.')) {
    const std::string_view word = in.Next().substr(1);
    is_pointer |= word == "ptr";
    if (FindType(word) != nullptr) type = FindType(word);
    if (word == "attribute") in.SkipPair("(", ")");
    const int64_t alignment = word == "align" ? in.Count(kMostAlignment) : 1;
    variable.alignment = std::max(variable.alignment, is_pointer ? 1 : alignment);
  }
  if (type == nullptr) in.Refuse("a type");
  variable.name = in.Word();
  variable.size = std::max(type->total_bits() / 8, 1);
  variable.alignment = std::max(variable.alignment, variable.size);
  while (in.Take("[")) {
    variable.size *=
        in.peek() == "]" ? 0 : in.Count(kMostBytes / std::max<int64_t>(variable.size, 1));
    in.Expect("]");
  }
  if (!in.Take("=")) return variable;
  const bool is_list = in.Take("{");
  do {
    ParseInitialItem(in, *type, variable);
  } while (is_list && in.Take(","));
  if (is_list) in.Expect("}");
  variable.size = std::max<int64_t>(variable.size, std::ssize(variable.initial));
  return variable;
}

std::vector<Variable> ParseParameters(Tokens& in) {
  std::vector<Variable> parameters;
  if (!in.Take("(") || in.Take(")")) return parameters;
  do {
    in.Expect(".param");
    parameters.push_back(ParseVariable(in, Variable::Space::kParameter));
  } while (in.Take(","));
  in.Expect(")");
  return parameters;
}

}  // namespace fpemu::sim
