#include "decoder.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "fpemu/formats/error.h"

namespace fpemu::sim {
namespace {

std::string Spelling(const Statement& statement) {
  return fmt::format("{}{}{}", statement.opcode, statement.modifiers.empty() ? "" : ".",
                     fmt::join(statement.modifiers, "."));
}

const Row& RowOf(const Decoder& decoder) {
  const bool floats = decoder.HasFloatType();
  for (const auto rows :
       {floats ? FloatRows : IntegerRows, MoveRows, ControlRows, CallRows, MemoryRows, BarrierRows,
        CopyRows, MatrixRows, MatrixMoveRows, TensorMemoryRows}) {
    for (const Row& row : rows()) {
      if (row.opcode == decoder.opcode()) return row;
    }
  }
  decoder.Refuse("this instruction is not covered");
}

bool NamesOneOf(const std::vector<Term>& terms, const std::set<std::string>& names) {
  return std::ranges::any_of(terms, [&](const Term& term) {
    return names.contains(term.name) || NamesOneOf(term.parts, names);
  });
}

}  // namespace

SourceLine Program::LineOf(uint32_t instruction) const {
  const int ptx_line = source.statements[instruction].ptx_line;
  // Code that the compiler has made up has line 0, and belongs to what comes before it.
  while (instruction > 0 && source.statements[instruction].at.line == 0) --instruction;
  const Location& at = source.statements[instruction].at;
  if (at.line == 0) return {"ptx", ptx_line};
  return {source.files.at(at.file), at.line};
}

std::string Program::CallerOf(uint32_t instruction) const {
  const Statement& own = source.statements[instruction];
  if (own.called_at.line == 0 || own.called_at == own.at) return "";
  return fmt::format(", called at {}:{}", source.files.at(own.called_at.file), own.called_at.line);
}

std::string Program::Describe(uint32_t instruction) const {
  const SourceLine at = LineOf(instruction);
  return fmt::format("{} at {}:{}{}", Spelling(source.statements[instruction]), at.file, at.line,
                     CallerOf(instruction));
}

bool Decoder::Has(std::string_view modifier) const {
  return std::ranges::count(left_, modifier) > 0;
}

bool Decoder::Take(std::string_view modifier) {
  const auto found = std::ranges::find(left_, modifier);
  if (found == left_.end()) return false;
  left_.erase(found);
  return true;
}

int Decoder::TakeOneOf(std::initializer_list<std::string_view> modifiers) {
  for (int i = 0; i < std::ssize(modifiers); ++i) {
    if (Take(modifiers.begin()[i])) return i;
  }
  return -1;
}

int Decoder::RequireOneOf(std::initializer_list<std::string_view> modifiers) {
  const int index = TakeOneOf(modifiers);
  if (index < 0)
    Refuse(fmt::format("only its forms with .{} are covered", fmt::join(modifiers, ", .")));
  return index;
}

void Decoder::Ignore(std::initializer_list<std::string_view> modifiers) {
  while (TakeOneOf(modifiers) >= 0) continue;
}

std::optional<std::string> Decoder::TakeAfter(std::string_view prefix) {
  const auto found =
      std::ranges::find_if(left_, [&](const std::string& own) { return own.starts_with(prefix); });
  if (found == left_.end()) return std::nullopt;
  std::string rest = found->substr(prefix.size());
  left_.erase(found);
  return rest;
}

const Type& Decoder::TakeType() {
  const auto found =
      std::ranges::find_if(left_, [](const std::string& own) { return FindType(own) != nullptr; });
  if (found == left_.end()) Refuse("its type is missing or not covered");
  const Type& type = *FindType(*found);
  left_.erase(found);
  return type;
}

bool Decoder::HasFloatType() const {
  return std::ranges::any_of(left_, [](const std::string& own) {
    const Type* type = FindType(own);
    return type != nullptr && type->is_float();
  });
}

uint64_t Decoder::TakeSpace() {
  Ignore({"global", "weak", "volatile", "relaxed", "acquire", "release", "acq_rel",
          "sc",     "cta",  "cluster",  "gpu",     "sys",     "nc",      "ca",
          "cg",     "cs",   "lu",       "cv",      "wb",      "wt"});
  while (TakeAfter("L1::") || TakeAfter("L2::")) continue;
  if (TakeOneOf({"shared", "shared::cta", "shared::cluster"}) >= 0) return kSharedWindow;
  if (TakeOneOf({"const", "param", "param::entry"}) >= 0) return kConstantWindow;
  return Take("local") ? kLocalWindow : 0;
}

void Decoder::NeedCapability(bool has) const {
  if (!has) Refuse(fmt::format("sm_{} does not have it", program_.capability));
}

void Decoder::Refuse(std::string_view why) const { Fail("{}", why); }

const Term& Decoder::Operand(size_t i) const {
  if (i >= operands()) Refuse("it has too few operands");
  return statement_.operands[i];
}

Slot Decoder::In(const Term& term, const Type* type) const {
  if (term.negated) Refuse("a negated operand is not covered here");
  if (term.kind == Term::Kind::kReal && type != nullptr && type->format != nullptr)
    return names_.Constant(Encode(*type->format, std::bit_cast<double>(term.number)));
  return names_.SlotOf(term);
}

Slot Decoder::Out(const Term& term) const {
  if (term.name == "_") return names_.SlotOf({Term::Kind::kRegister, "_"});
  if (term.kind != Term::Kind::kRegister) Refuse("a result is not a declared register");
  return names_.SlotOf(term);
}

std::span<const Term> Decoder::Members(const Term& term, size_t count) const {
  const std::span<const Term> members =
      term.kind == Term::Kind::kList ? std::span(term.parts) : std::span(&term, 1);
  if (count != 0 && members.size() != count)
    Refuse(fmt::format("an operand has {} registers, not {}", members.size(), count));
  return members;
}

std::vector<Slot> Decoder::Ins(const Term& term, size_t count) const {
  std::vector<Slot> slots;
  for (const Term& member : Members(term, count)) slots.push_back(In(member));
  return slots;
}

std::vector<Slot> Decoder::Outs(size_t i, size_t count) const {
  std::vector<Slot> slots;
  for (const Term& member : Members(Operand(i), count)) slots.push_back(Out(member));
  return slots;
}

uint64_t Decoder::Literal(size_t i) const {
  if (Operand(i).kind != Term::Kind::kInteger) Refuse("an operand is not a whole number");
  return Operand(i).number;
}

Address Decoder::AddressAt(size_t i, uint64_t window) const {
  const Term& term = Operand(i);
  if (term.kind != Term::Kind::kAddress) Refuse("an operand is not an address");
  return {In(term.parts[0]), term.number, window};
}

Program Decode(Function source, std::string name, int capability,
               const std::map<std::string, uint64_t>& addresses) {
  if (source.statements.size() > kMostInstructions)
    Fail("{} has more than {} instructions", name, kMostInstructions);
  Program program = {std::move(name), capability, std::move(source)};
  Names names(program, addresses);
  std::set<std::string> deferred;
  for (const Statement& statement : program.source.statements) {
    try {
      Decoder decoder(statement, program, names);
      const Row& row = RowOf(decoder);
      Instruction instruction = {.run = row.decode(decoder), .has_effects = row.has_effects};
      if (!decoder.left().empty())
        decoder.Refuse(fmt::format(".{} is not covered", decoder.left().front()));
      instruction.settles = !decoder.defers();
      if (decoder.defers()) {
        for (const Term& result : statement.operands[0].parts) deferred.insert(result.name);
      }
      if (statement.guard) {
        instruction.guard = names.SlotOf(*statement.guard);
        instruction.guard_negated = statement.guard->negated;
      }
      program.instructions.push_back(std::move(instruction));
    } catch (const Error& error) {
      Fail("cannot simulate {} (line {} of the PTX): {}",
           program.Describe(program.instructions.size()), statement.ptx_line, error.what());
    }
  }
  for (size_t i = 0; i < program.instructions.size(); ++i) {
    const Statement& own = program.source.statements[i];
    program.instructions[i].settles &=
        NamesOneOf(own.operands, deferred) || (own.guard && deferred.contains(own.guard->name));
  }
  return program;
}

}  // namespace fpemu::sim
