#include <algorithm>
#include <bit>
#include <charconv>
#include <set>
#include <tuple>

#include "fpemu/formats/numbers.h"
#include "ptx/syntax.h"
#include "ptx/tokens.h"
#include "ptx/types.h"

namespace fpemu::sim {
namespace {

constexpr int64_t kMostCount = 1 << 24;
constexpr int kMostDepth = 64;

// A pair of braces. Inline assembly declares the same names in many of them.
struct Scope {
  int parent = -1;
  std::set<std::string> registers;
  std::map<std::string, int64_t> numbered;  // %r<5> declares %r0 to %r4
  std::set<std::string> labels;

  bool HasRegister(const std::string& name) const {
    const size_t digits = name.find_last_not_of("0123456789") + 1;
    const auto family = numbered.find(name.substr(0, digits));
    return registers.contains(name) ||
           (family != numbered.end() &&
            ParseNumber<int64_t>(name.substr(digits)).value_or(kMostCount) < family->second);
  }
};

// The file, line and column of a `.loc`.
using Mark = std::tuple<int, int, int>;

class Parser {
 public:
  Parser(std::string_view ptx, std::string_view name) : in_(ptx), name_(name) {}

  Function Run() {
    while (!in_.peek().empty()) ParseDirective();
    if (scopes_.empty()) Fail("the PTX has no kernel called \"{}\"", name_);
    for (size_t i = 0; i < places_.size(); ++i) Place(function_.statements[i], places_[i]);
    for (auto& [name, targets] : function_.branch_targets) {
      for (Term& target : targets) Resolve(target, scope_of_targets_[name]);
    }
    return std::move(function_);
  }

 private:
  struct StatementPlace {
    int scope;
    std::vector<Mark> marks;  // from the innermost call outwards
  };

  void ParseDirective() {
    const int line = in_.line();
    if (in_.Take(".version") || in_.Take(".address_size") || in_.Take(".pragma"))
      return in_.SkipLine(line);
    if (in_.Take(".target")) {
      const std::string target = in_.Word();
      if (target.starts_with("sm_"))
        std::from_chars(target.data() + 3, target.data() + target.size(), function_.capability);
      return in_.SkipLine(line);
    }
    if (in_.Take(".file")) {
      const auto index = static_cast<int>(in_.Count(kMostCount));
      const std::string_view path = in_.peek();
      if (path.size() < 2 || path[0] != '"') in_.Refuse("a file's name");
      function_.files[index] = path.substr(1, path.size() - 2);
      return in_.SkipLine(line);
    }
    if (in_.Take(".section")) {
      in_.Next();
      return in_.SkipBraces();
    }
    const bool external = in_.Take(".extern");
    if (!external && !in_.Take(".visible")) in_.Take(".weak");
    const bool is_kernel = in_.Take(".entry");
    if (is_kernel && in_.peek() == name_ && scopes_.empty()) return ParseKernel();
    if (is_kernel || in_.Take(".func")) {
      while (!in_.peek().empty() && in_.peek() != "{" && in_.peek() != ";") in_.Next();
      if (!in_.Take(";")) in_.SkipBraces();
    } else if (in_.Take(".shared")) {
      ParseVariable(external ? Variable::Space::kDynamicShared : Variable::Space::kShared);
      in_.Expect(";");
    } else if (in_.Take(".global") || in_.Take(".const")) {
      ParseVariable(Variable::Space::kConstant);
      in_.Expect(";");
    } else {
      in_.Refuse("a directive");
    }
  }

  void ParseVariable(Variable::Space space) {
    constexpr int64_t kMostAlignment = 1024;
    Variable variable = {.space = space};
    int64_t item = 0;
    bool is_pointer = false;  // then `.align` is that of what it points to
    while (in_.peek().starts_with('.')) {
      const std::string_view word = in_.Next().substr(1);
      is_pointer |= word == "ptr";
      if (const Type* type = FindType(word)) item = std::max(type->total_bits() / 8, 1);
      const int64_t alignment = word == "align" ? in_.Count(kMostAlignment) : 1;
      variable.alignment = std::max({variable.alignment, item, is_pointer ? 1 : alignment});
    }
    if (item == 0) in_.Refuse("a type");
    variable.name = in_.Word();
    variable.size = item;
    while (in_.Take("[")) {
      variable.size *=
          in_.peek() == "]" ? 0 : in_.Count(kMostCount / std::max<int64_t>(variable.size, 1));
      in_.Expect("]");
    }
    if (in_.Take("=")) {
      const Term value = ParseTerm(0);
      for (const Term& part : value.parts.empty() ? std::vector{value} : value.parts) {
        if (part.kind != Term::Kind::kInteger) in_.Refuse("a list of whole numbers before it");
        for (int64_t i = 0; i < item; ++i) variable.initial.push_back(part.number >> 8 * i);
      }
      variable.size = std::max<int64_t>(variable.size, std::ssize(variable.initial));
    }
    function_.variables.push_back(std::move(variable));
  }

  void ParseKernel() {
    in_.Next();
    if (in_.Take("(") && !in_.Take(")")) {
      do {
        in_.Expect(".param");
        ParseVariable(Variable::Space::kParameter);
      } while (in_.Take(","));
      in_.Expect(")");
    }
    while (!in_.peek().empty() && in_.peek() != "{") {
      if (in_.Next() != ".reqnctapercluster") continue;
      function_.cluster = in_.Count(kMostCount);
      while (in_.Take(",")) {
        if (in_.Count(kMostCount) != 1) Fail("the simulator covers only clusters along x");
      }
    }
    ParseScope(-1, 0);
    Add({.opcode = "exit", .ptx_line = in_.line()}, 0);
  }

  void ParseScope(int parent, int depth) {
    if (depth > kMostDepth) in_.Refuse("a shallower scope");
    in_.Expect("{");
    const auto scope = static_cast<int>(scopes_.size());
    scopes_.push_back({parent});
    while (!in_.Take("}")) {
      const int line = in_.line();
      if (in_.peek() == "{") {
        ParseScope(scope, depth + 1);
      } else if (in_.peek() == ".pragma" || (in_.peek() == ".loc" && in_.in_inline_assembly())) {
        // LLVM counts inline assembly's lines on from the caller's, which names unrelated source.
        in_.SkipLine(line);
      } else if (in_.Take(".loc")) {
        ParseMark(line);
      } else if (in_.peek().starts_with(".reg")) {
        ParseRegisters(scopes_[scope]);
      } else if (in_.peek() == ".local" || in_.peek() == ".shared") {
        ParseVariable(in_.Next() == ".local" ? Variable::Space::kLocal : Variable::Space::kShared);
      } else if (in_.peek() == ".param") {
        ParseCall(scope);
      } else if (!in_.Take(";")) {
        ParseStatement(scope);
      }
    }
  }

  // A call has a scope of its own, which starts with its parameters.
  void ParseCall(int scope) {
    const int line = in_.line();
    while (!in_.peek().empty() && !in_.peek().starts_with("call")) in_.Next();
    in_.Next();
    if (in_.Take("(")) {
      in_.Next();
      in_.Expect(")");
      in_.Expect(",");
    }
    if (const std::string callee = in_.Word(); callee != "__assertfail")
      Fail("line {} of the PTX calls {}, and the simulator covers no call but that of an assertion",
           line, callee);
    while (!in_.peek().empty() && !in_.Take(";")) in_.Next();
    Add({.opcode = "failed assertion", .ptx_line = line}, scope);
  }

  void ParseMark(int line) {
    const auto read = [&] {
      const auto next = [&] { return static_cast<int>(in_.Count(kMostCount)); };
      return Mark{next(), next(), next()};
    };
    const Mark own = read();
    std::vector<Mark> marks = {own};
    while (!in_.peek().empty() && in_.line() == line) {
      if (in_.Next() != "inlined_at") continue;
      const Mark caller = read();
      const std::vector<Mark>& outer = chains_.try_emplace(caller, 1, caller).first->second;
      marks.insert(marks.end(), outer.begin(),
                   outer.begin() + std::min<int64_t>(std::ssize(outer), kMostDepth));
    }
    marks_ = chains_[own] = marks;
  }

  void ParseRegisters(Scope& scope) {
    while (in_.peek().starts_with('.')) in_.Next();
    do {
      const std::string name = in_.Word();
      if (in_.Take("<")) {
        scope.numbered[name] = in_.Count(kMostCount);
        in_.Expect(">");
      } else {
        scope.registers.insert(name);
      }
    } while (in_.Take(","));
    in_.Expect(";");
  }

  void ParseStatement(int scope) {
    Statement statement = {.ptx_line = in_.line()};
    if (in_.Take("@")) {
      const bool negated = in_.Take("!");
      statement.guard = {Term::Kind::kSymbol, in_.Word(), 0, negated};
    }
    std::string word = in_.Word();
    if (in_.Take(":")) return ParseLabel(word, scope);
    while (in_.peek().starts_with('.')) word += in_.Next();
    size_t dot = word.find('.');
    statement.opcode = word.substr(0, dot);
    while (dot != std::string::npos) {
      const size_t first = dot + 1;
      dot = word.find('.', first);
      statement.modifiers.push_back(word.substr(first, dot - first));
    }
    if (in_.peek() != ";") statement.operands = ParseTerms(0);
    in_.Expect(";");
    Add(std::move(statement), scope);
  }

  void ParseLabel(const std::string& name, int scope) {
    scopes_[scope].labels.insert(name);
    const std::string unique = Unique(name, scope);
    if (!in_.Take(".branchtargets")) return labels_.push_back(unique);
    function_.branch_targets[unique] = ParseTerms(0);
    scope_of_targets_[unique] = scope;
  }

  void Add(Statement statement, int scope) {
    statement.labels = std::exchange(labels_, {});
    function_.statements.push_back(std::move(statement));
    places_.push_back({scope, marks_});
  }

  std::vector<Term> ParseTerms(int depth) {
    std::vector<Term> terms;
    do {
      terms.push_back(ParseTerm(depth));
      if (in_.Take("|"))
        terms.back() = {.kind = Term::Kind::kList, .parts = {terms.back(), ParseTerm(depth)}};
    } while (in_.Take(","));
    return terms;
  }

  Term ParseTerm(int depth) {
    using enum Term::Kind;
    if (depth > 2) in_.Refuse("a name or a number");
    for (const auto& [open, close, kind] :
         {std::tuple("{", "}", kList), {"(", ")", kList}, {"[", "]", kAddress}}) {
      if (!in_.Take(open)) continue;
      Term term = {.kind = kind, .parts = ParseTerms(depth + 1)};
      in_.Expect(close);
      if (kind == kAddress && term.parts[0].kind == kSymbol)
        term.number = std::exchange(term.parts[0].number, 0);
      return term;
    }
    if (in_.peek() == "-" || (!in_.peek().empty() && IsDigit(in_.peek()[0]))) return ParseLiteral();
    const bool negated = in_.Take("!");
    Term term = {kSymbol, in_.Word(), 0, negated};
    while (in_.Take("+") || in_.peek() == "-") term.number += ParseLiteral().number;
    return term;
  }

  Term ParseLiteral() {
    const bool negative = in_.Take("-");
    std::string_view text = in_.peek();
    if (text.find('.') != std::string_view::npos) {
      const std::optional<double> value = ParseNumber<double>(text);
      if (!value) in_.Refuse("a number");
      in_.Next();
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
    if (error != std::errc() || end != text.data() + text.size()) in_.Refuse("a number");
    in_.Next();
    const uint64_t sign = prefix == 'f' ? uint64_t{1} << 31 : prefix == 'd' ? uint64_t{1} << 63 : 0;
    if (negative) term.number = sign != 0 ? term.number ^ sign : -term.number;
    return term;
  }

  static std::string Unique(const std::string& name, int scope) {
    return scope == 0 ? name : fmt::format("{}@{}", name, scope);
  }

  void Resolve(Term& term, int scope) const {
    for (Term& part : term.parts) Resolve(part, scope);
    for (; term.kind == Term::Kind::kSymbol && scope >= 0; scope = scopes_[scope].parent) {
      if (scopes_[scope].HasRegister(term.name)) {
        term.kind = Term::Kind::kRegister;
      } else if (!scopes_[scope].labels.contains(term.name)) {
        continue;
      }
      term.name = Unique(term.name, scope);
      return;
    }
  }

  void Place(Statement& statement, const StatementPlace& place) {
    for (Term& operand : statement.operands) Resolve(operand, place.scope);
    if (statement.guard) Resolve(*statement.guard, place.scope);
    // A line inside Triton's own library, such as that of tl.sum, would not help its caller.
    for (const auto& [file, line, column] : place.marks) {
      statement.file = file;
      statement.line = line;
      if (function_.files[file].find("-packages/triton/") == std::string::npos) break;
    }
  }

  Tokens in_;
  std::string_view name_;
  Function function_;
  std::vector<Scope> scopes_;
  std::vector<StatementPlace> places_;  // by statement
  std::vector<std::string> labels_;     // of the next statement
  std::vector<Mark> marks_;
  std::map<Mark, std::vector<Mark>> chains_;  // the latest callers of each mark
  std::map<std::string, int> scope_of_targets_;
};

}  // namespace

Function Parse(std::string_view ptx, std::string_view name) { return Parser(ptx, name).Run(); }

}  // namespace fpemu::sim
