// The body of a kernel. A call is replaced with its function's body, whose parameters are then
// the caller's own variables in local memory.
#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "fpemu/formats/numbers.h"
#include "fpemu/formats/placement.h"
#include "ptx/outline.h"
#include "ptx/terms.h"

namespace fpemu::sim {
namespace {

constexpr int kMostDepth = 256;
constexpr int kMostMarks = 64;  // of one statement

// A line inside one of these, such as that of tl.sum or __shfl_sync, would not help its caller.
constexpr std::string_view kLibraryFolders[] = {
    "-packages/triton/", "-packages/nvidia/", "-linux/include/", "/bin/../include/",
    "/cuda/include/",    "/cute/arch/",       "/cutlass/arch/"};

// The functions that the driver supplies, each with the instruction that stands for it.
constexpr std::pair<std::string_view, std::string_view> kSystemCalls[] = {
    {"__assertfail", "failed assertion"}, {"vprintf", "call printf"}};

// A pair of braces. Inline assembly declares the same names in many of them.
struct Scope {
  struct Registers {
    int64_t count;
    bool are_predicates;
  };

  int parent = -1;
  bool is_called = false;  // it lies in a function, not in the kernel itself
  std::map<std::string, Registers> registers;
  std::map<std::string, Registers> numbered;  // %r<5> declares %r0 to %r4
  std::set<std::string> labels;
  std::map<std::string, std::string> locals;  // the unique names of variables in local memory

  const Registers* FindRegister(const std::string& name) const {
    if (const auto own = registers.find(name); own != registers.end()) return &own->second;
    const size_t digits = name.find_last_not_of("0123456789") + 1;
    const auto family = numbered.find(name.substr(0, digits));
    const int64_t number = ParseNumber<int64_t>(name.substr(digits)).value_or(kMostCount);
    return family != numbered.end() && number < family->second.count ? &family->second : nullptr;
  }
};

// The file, line and column of a `.loc`.
using Mark = std::tuple<int, int, int>;

class Parser {
 public:
  Parser(const Outline& outline, const Definition& kernel)
      : outline_(outline),
        in_(kernel.body),
        function_{outline.capability, kernel.cluster, kernel.most_threads, kernel.parameters} {}

  Function Run() {
    function_.files = outline_.files;
    ParseScope({}, 0);
    Add({.opcode = "exit", .ptx_line = in_.line()}, 0);
    for (size_t i = 0; i < places_.size(); ++i) Place(function_.statements[i], places_[i]);
    for (auto& [name, targets] : function_.branch_targets) {
      for (Term& target : targets) Resolve(target, scope_of_targets_[name]);
    }
    for (const Variable& variable : outline_.variables) {
      if (outer_names_.contains(variable.name)) function_.variables.push_back(variable);
    }
    return std::move(function_);
  }

 private:
  struct StatementPlace {
    int scope;
    std::vector<Mark> marks;  // from the innermost call outwards
  };

  struct Call {
    std::string function;
    Term end;                 // the label that `ret` goes to
    std::vector<Mark> marks;  // of the call, and of those that led to it
  };

  void ParseScope(Scope start, int depth) {
    if (depth > kMostDepth) in_.Refuse("a shallower scope");
    in_.Expect("{");
    const auto scope = static_cast<int>(scopes_.size());
    scopes_.push_back(std::move(start));
    const int64_t stack = stack_;
    while (!in_.Take("}")) {
      // Calls within calls can multiply a short text without end.
      if (++steps_ > 4 * kMostInstructions || places_.size() > kMostInstructions)
        Fail("the kernel has more than {} instructions", kMostInstructions);
      const int line = in_.line();
      if (in_.peek() == "{") {
        ParseScope({scope, !calls_.empty()}, depth + 1);
      } else if (in_.peek() == ".pragma" || (in_.peek() == ".loc" && in_.in_inline_assembly())) {
        // LLVM counts inline assembly's lines on from the caller's, which names unrelated source.
        in_.SkipLine(line);
      } else if (in_.Take(".loc")) {
        ParseMark(line);
      } else if (in_.peek().starts_with(".reg")) {
        ParseRegisters(scopes_[scope]);
      } else if (in_.Take(".local") || in_.Take(".param")) {
        ParseLocal(scope);
      } else if (in_.Take(".shared")) {
        ParseShared();
      } else if (!in_.Take(";")) {
        ParseStatement(scope, depth);
      }
    }
    stack_ = stack;
  }

  void ParseLocal(int scope) {
    Variable variable = ParseVariable(in_, Variable::Space::kLocal);
    variable.name = scopes_[scope].locals[variable.name] = Unique(variable.name, scope);
    variable.offset = CeilDiv(stack_, variable.alignment) * variable.alignment;
    stack_ = variable.offset + variable.size;
    function_.variables.push_back(std::move(variable));
  }

  // Every call of a function has the same shared memory.
  void ParseShared() {
    Variable variable = ParseVariable(in_, Variable::Space::kShared);
    if (shared_names_.insert(variable.name).second)
      function_.variables.push_back(std::move(variable));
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
                   outer.begin() + std::min<int64_t>(std::ssize(outer), kMostMarks));
    }
    marks_ = chains_[own] = marks;
  }

  void ParseRegisters(Scope& scope) {
    bool are_predicates = false;
    while (in_.peek().starts_with('.')) are_predicates |= in_.Next().ends_with(".pred");
    do {
      const std::string name = in_.Word();
      if (in_.Take("<")) {
        scope.numbered[name] = {in_.Count(kMostCount), are_predicates};
        in_.Expect(">");
      } else {
        scope.registers[name] = {1, are_predicates};
      }
    } while (in_.Take(","));
    in_.Expect(";");
  }

  void ParseStatement(int scope, int depth) {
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
    if (in_.peek() != ";") statement.operands = ParseTerms(in_);
    in_.Expect(";");
    if (statement.opcode == "call") return AddCall(std::move(statement), scope, depth);
    if (statement.opcode == "ret" && !calls_.empty())
      statement = {"bra", {}, {calls_.back().end}, statement.guard, {}, statement.ptx_line};
    Add(std::move(statement), scope);
  }

  // "call (results), function, (arguments)", where both lists may be missing.
  void AddCall(Statement call, int scope, int depth) {
    const auto is_list = [](const Term& term) { return term.kind == Term::Kind::kList; };
    const auto callee = std::ranges::find_if_not(call.operands, is_list);
    if (callee == call.operands.end()) Fail("line {} of the PTX calls nothing", call.ptx_line);
    const std::string name = callee->name;
    std::vector<Term> values = callee + 1 != call.operands.end() ? callee[1].parts : callee->parts;
    if (callee != call.operands.begin())
      std::ranges::copy(call.operands[0].parts, std::back_inserter(values));
    for (const auto& [own, opcode] : kSystemCalls) {
      if (own != name) continue;
      return Add({std::string(opcode), {}, values, call.guard, {}, call.ptx_line}, scope);
    }
    const auto found = outline_.functions.find(name);
    if (found == outline_.functions.end())
      Fail("line {} of the PTX calls {}, which is not covered as this module does not define it",
           call.ptx_line, name);
    if (std::ranges::count(calls_, name, &Call::function) > 0)
      Fail("{} calls itself, and recursion is not covered", name);
    const Term end = {Term::Kind::kSymbol, fmt::format("return {}", scopes_.size())};
    if (call.guard) {
      call.guard->negated = !call.guard->negated;
      Add({"bra", {}, {end}, call.guard, {}, call.ptx_line}, scope);
    }
    Scope body = ScopeOfCall(found->second, values, scope);
    calls_.push_back({name, end, AllMarks()});
    const Tokens after = std::exchange(in_, found->second.body);
    std::vector<Mark> marks = std::exchange(marks_, {});
    ParseScope(std::move(body), depth + 1);
    marks_ = std::move(marks);
    in_ = after;
    calls_.pop_back();
    labels_.push_back(end.name);
  }

  // `values` are the arguments and then the results.
  Scope ScopeOfCall(const Definition& function, std::vector<Term>& values, int caller) {
    if (values.size() != function.parameters.size() + function.results.size())
      in_.Refuse("a call with its function's number of parameters before it");
    Scope scope = {.is_called = true};
    auto value = values.begin();
    for (const std::vector<Variable>* own : {&function.parameters, &function.results}) {
      for (const Variable& parameter : *own) {
        if (!Resolve(*value, caller)) in_.Refuse("a call that passes .param variables before it");
        scope.locals[parameter.name] = value++->name;
      }
    }
    return scope;
  }

  void ParseLabel(const std::string& name, int scope) {
    if (in_.peek() == ".callprototype" || in_.peek() == ".calltargets")
      Fail("line {} of the PTX calls through a pointer, which is not covered", in_.line());
    scopes_[scope].labels.insert(name);
    const std::string unique = Unique(name, scope);
    if (!in_.Take(".branchtargets")) return labels_.push_back(unique);
    function_.branch_targets[unique] = ParseTerms(in_);
    scope_of_targets_[unique] = scope;
  }

  std::vector<Mark> AllMarks() const {
    std::vector<Mark> marks = marks_;
    if (!calls_.empty()) std::ranges::copy(calls_.back().marks, std::back_inserter(marks));
    if (marks.size() > kMostMarks) marks.erase(marks.begin() + kMostMarks - 1, marks.end() - 1);
    return marks;
  }

  void Add(Statement statement, int scope) {
    statement.labels = std::exchange(labels_, {});
    function_.statements.push_back(std::move(statement));
    places_.push_back({scope, AllMarks()});
  }

  static std::string Unique(const std::string& name, int scope) {
    return scope == 0 ? name : fmt::format("{}@{}", name, scope);
  }

  // Returns whether the term names a variable in local memory.
  bool Resolve(Term& term, int scope) {
    bool is_local = false;
    for (Term& part : term.parts) is_local |= Resolve(part, scope);
    if (term.kind != Term::Kind::kSymbol) return is_local;
    for (; scope >= 0; scope = scopes_[scope].parent) {
      const Scope& own = scopes_[scope];
      if (const auto local = own.locals.find(term.name); local != own.locals.end()) {
        term.name = local->second;
        return true;
      }
      if (const Scope::Registers* registers = own.FindRegister(term.name)) {
        term.kind = Term::Kind::kRegister;
        term.is_predicate = registers->are_predicates;
      }
      if (term.kind == Term::Kind::kRegister || own.labels.contains(term.name)) {
        term.name = Unique(term.name, scope);
        return false;
      }
    }
    outer_names_.insert(term.name);
    return false;
  }

  bool IsInLibrary(int file) {
    if (const auto known = in_library_.find(file); known != in_library_.end()) return known->second;
    return in_library_[file] = std::ranges::any_of(kLibraryFolders, [&](std::string_view folder) {
             return function_.files[file].find(folder) != std::string::npos;
           });
  }

  void Place(Statement& statement, const StatementPlace& place) {
    bool names_local = false;
    for (Term& operand : statement.operands) names_local |= Resolve(operand, place.scope);
    if (statement.guard) Resolve(*statement.guard, place.scope);
    for (std::string& modifier : statement.modifiers) {
      if (modifier.starts_with("param") && (names_local || scopes_[place.scope].is_called))
        modifier = "local";
    }
    bool is_placed = false;
    for (const auto& [file, line, column] : place.marks) {
      const bool is_own = !IsInLibrary(file);
      if (!is_placed) statement.at = {file, line};
      if (is_placed && is_own && line != 0) statement.called_at = {file, line};
      is_placed |= is_own;
    }
  }

  const Outline& outline_;
  Tokens in_;
  Function function_;
  std::vector<Scope> scopes_;
  std::vector<Call> calls_;  // that are being inlined
  size_t steps_ = 0;
  int64_t stack_ = 0;                   // the bytes of local memory that open scopes hold
  std::vector<StatementPlace> places_;  // by statement
  std::vector<std::string> labels_;     // of the next statement
  std::vector<Mark> marks_;
  std::map<Mark, std::vector<Mark>> chains_;  // the latest callers of each mark
  std::map<std::string, int> scope_of_targets_;
  std::set<std::string> shared_names_;
  std::set<std::string> outer_names_;  // that no scope declares
  std::map<int, bool> in_library_;     // by file
};

}  // namespace

Function Parse(const Outline& outline, std::string_view name) {
  const auto kernel = outline.kernels.find(name);
  if (kernel == outline.kernels.end()) Fail("the PTX has no kernel called \"{}\"", name);
  return Parser(outline, kernel->second).Run();
}

}  // namespace fpemu::sim
