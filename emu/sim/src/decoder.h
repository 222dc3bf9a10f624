// What a row of the instruction table gets: one statement, whose modifiers it takes one by one. A
// modifier that no row takes is not covered, and the kernel is refused.
#pragma once

#include <initializer_list>
#include <span>

#include "program.h"
#include "ptx/types.h"

namespace fpemu::sim {

struct Address {
  Slot base = 0;
  uint64_t offset = 0;
  uint64_t window = 0;  // of the state space that it is an offset into; 0 for a generic address
};

// The slots, labels and variables of a kernel.
class Names {
 public:
  Names(Program& program, std::map<std::string, uint64_t> addresses);

  Slot SlotOf(const Term& term);
  Slot Constant(uint64_t value);
  uint32_t LabelOf(const Term& term) const;
  // The same number for the same list.
  uint32_t NumberOf(const std::vector<Slot>& slots) {
    return lists_.try_emplace(slots, lists_.size()).first->second;
  }

 private:
  void PlaceVariables();
  Slot Add(const std::string& key, Preset preset);
  Slot SymbolSlot(const Term& term);

  Program& program_;
  std::map<std::string, Slot> slots_;
  std::map<std::string, uint32_t> labels_;
  std::map<std::vector<Slot>, uint32_t> lists_;
  std::map<std::string, uint64_t> addresses_;  // of variables outside shared memory
  std::map<std::string, int64_t> shared_offsets_;
};

class Decoder {
 public:
  Decoder(const Statement& statement, Program& program, Names& names)
      : statement_(statement), program_(program), names_(names), left_(statement.modifiers) {}

  const std::string& opcode() const { return statement_.opcode; }
  Program& program() const { return program_; }
  Names& names() const { return names_; }
  const std::vector<std::string>& left() const { return left_; }

  bool Has(std::string_view modifier) const;
  bool Take(std::string_view modifier);
  // The index of the one that is there, or -1.
  int TakeOneOf(std::initializer_list<std::string_view> modifiers);
  int RequireOneOf(std::initializer_list<std::string_view> modifiers);
  void Ignore(std::initializer_list<std::string_view> modifiers);
  void TakeAll() { left_.clear(); }
  // What follows the prefix: "mxf4" for the prefix "kind::".
  std::optional<std::string> TakeAfter(std::string_view prefix);
  // The first type that is left.
  const Type& TakeType();
  bool HasFloatType() const;
  // The state space, and all that only concerns caches or the order of accesses, which the
  // simulator's memory does not have. Returns the space's window, as in Address.
  uint64_t TakeSpace();
  void NeedCapability(bool has) const;
  // The instruction leaves its first operand to the warp's Deferred, and settles that itself.
  void DeferResults() { defers_ = true; }
  bool defers() const { return defers_; }
  [[noreturn]] void Refuse(std::string_view why) const;

  size_t operands() const { return statement_.operands.size(); }
  const Term& Operand(size_t i) const;
  // `type` says what a literal such as 1.0 stands for.
  Slot In(size_t i, const Type* type = nullptr) const { return In(Operand(i), type); }
  Slot In(const Term& term, const Type* type = nullptr) const;
  Slot Out(size_t i = 0) const { return Out(Operand(i)); }
  Slot Out(const Term& term) const;
  // The members of a list, or a single operand. With `count`, there must be so many.
  std::vector<Slot> Ins(const Term& term, size_t count = 0) const;
  std::vector<Slot> Outs(size_t i, size_t count = 0) const;
  uint64_t Literal(size_t i) const;
  Address AddressAt(size_t i, uint64_t window = 0) const;

 private:
  std::span<const Term> Members(const Term& term, size_t count) const;

  const Statement& statement_;
  Program& program_;
  Names& names_;
  std::vector<std::string> left_;
  bool defers_ = false;
};

struct Row {
  std::string_view opcode;
  Operation (*decode)(Decoder&);
  bool has_effects = false;
};

// Where integers and floats share an opcode, the floats' row comes in for a float type.
std::span<const Row> IntegerRows();
std::span<const Row> FloatRows();
std::span<const Row> MoveRows();
std::span<const Row> ControlRows();
std::span<const Row> CallRows();
std::span<const Row> MemoryRows();
std::span<const Row> BarrierRows();
std::span<const Row> CopyRows();
std::span<const Row> MatrixRows();
std::span<const Row> MatrixMoveRows();
std::span<const Row> TensorMemoryRows();

}  // namespace fpemu::sim
