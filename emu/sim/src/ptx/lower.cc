// Rewrites a kernel in fewer kinds of instruction, and as ptxas changes its arithmetic. Those rules
// come from the machine code of small cases, and python/hardware/comparison checks them on a card.
#include <bit>
#include <set>

#include "ptx/rewriting.h"
#include "ptx/types.h"

namespace fpemu::sim {
namespace {

// An approximate division is a multiply by a reciprocal, and that multiply can fuse.
std::vector<Statement> AsMultiply(const Statement& own, size_t index) {
  if (own.opcode != "div" || !(Has(own, "full") || Has(own, "approx")) || !Has(own, "f32") ||
      own.operands.size() != 3)
    return {};
  std::vector<std::string> plain = {"f32"};
  if (Has(own, "ftz")) plain.insert(plain.begin(), "ftz");
  const Term& divisor = own.operands[2];
  if (divisor.kind == Term::Kind::kInteger && Has(own, "full")) {
    const float reciprocal = 1 / std::bit_cast<float>(static_cast<uint32_t>(divisor.number));
    return {Beside(
        own, "mul", plain,
        {own.operands[0], own.operands[1], {.number = std::bit_cast<uint32_t>(reciprocal)}})};
  }
  const Term scaled = Temporary("dividend", index);
  const Term reciprocal = Temporary("reciprocal", index);
  return {Beside(own, "div dividend", own.modifiers, {scaled, own.operands[1], divisor}),
          Beside(own, "div reciprocal", own.modifiers, {reciprocal, divisor}),
          Beside(own, "mul", plain, {own.operands[0], scaled, reciprocal})};
}

// With .approx.ftz on both, 1 / (1 / x) becomes x, and 1 / 2^x becomes 2^-x.
void CancelReciprocals(std::vector<Statement>& statements) {
  const auto is_bare = [](const Statement& own, std::string_view opcode) {
    return own.opcode == opcode && own.operands.size() == 2 && own.modifiers.size() == 3 &&
           Has(own, "approx") && Has(own, "ftz") && Has(own, "f32") &&
           own.operands[0].kind == Term::Kind::kRegister;
  };
  std::map<std::string, std::vector<size_t>> writers;
  for (size_t i = 0; i < statements.size(); ++i) {
    if (statements[i].operands.empty()) continue;
    writers[statements[i].operands[0].name].push_back(i);
    for (const Term& part : statements[i].operands[0].parts) writers[part.name].push_back(i);
  }
  std::map<size_t, size_t> sources;  // by reciprocal
  std::set<size_t> saved;
  for (size_t i = 0; i < statements.size(); ++i) {
    if (!is_bare(statements[i], "rcp") && !is_bare(statements[i], "div reciprocal")) continue;
    const std::vector<size_t>& own = writers[statements[i].operands[1].name];
    if (own.size() != 1 || own[0] >= i || statements[own[0]].guard || sources.contains(own[0]) ||
        (!is_bare(statements[own[0]], "rcp") && !is_bare(statements[own[0]], "ex2")))
      continue;
    sources[i] = own[0];
    saved.insert(own[0]);
  }
  Rewrite(statements, [&](const Statement& own, size_t i) -> std::vector<Statement> {
    if (saved.contains(i))
      return {Beside(own, own.opcode == "ex2" ? "neg" : "mov", {"f32"},
                     {Temporary("argument", i), own.operands[1]}),
              own};
    if (!sources.contains(i)) return {};
    const std::vector operands = {own.operands[0], Temporary("argument", sources.at(i))};
    return {statements[sources.at(i)].opcode == "ex2" ? Beside(own, "ex2", own.modifiers, operands)
                                                      : Beside(own, "mov", {"f32"}, operands)};
  });
}

// In add.f32.f16 and its kin, all operands but the last are widened first.
std::vector<Statement> WithWideOperands(const Statement& own, size_t index) {
  const bool mixed = Has(own, "f32") && (Has(own, "f16") || Has(own, "bf16"));
  if ((own.opcode != "add" && own.opcode != "sub" && own.opcode != "fma") || !mixed ||
      own.operands.size() < 3 || own.operands.size() > 4)
    return {};
  const std::string narrow = Has(own, "f16") ? "f16" : "bf16";
  Statement wide = Beside(own, own.opcode, own.modifiers, own.operands);
  std::erase(wide.modifiers, narrow);
  if (wide.modifiers.size() == 1) wide.modifiers.insert(wide.modifiers.begin(), "rn");
  std::vector<Statement> all;
  for (size_t i = 1; i + 1 < own.operands.size(); ++i) {
    wide.operands[i] = Temporary(fmt::format("widened {}", i), index);
    all.push_back(Beside(own, "cvt", {"f32", narrow}, {wide.operands[i], own.operands[i]}));
  }
  all.push_back(wide);
  return all;
}

// A wmma.mma of 16 x 16 outputs is two mma.sync, each with half of B's registers and of the sums'.
// For tf32, each of those is two steps of 4 along K, as on an H100.
std::vector<Statement> AsWarpProducts(const Statement& own, size_t /*index*/) {
  const bool is_shallow = Has(own, "m16n16k8");
  if (own.opcode != "wmma" || !Has(own, "mma") || !(is_shallow || Has(own, "m16n16k16")) ||
      own.operands.size() != 4)
    return {};
  std::vector<std::string> types;
  std::ranges::copy_if(own.modifiers, std::back_inserter(types), FindType);
  if (types.size() == 2) types.insert(types.begin() + 1, 2, "f16");
  if (types.size() != 4 || !FindType(types[0])->is_float()) return {};
  types.insert(types.begin(), is_shallow ? "m16n8k4" : "m16n8k16");
  const auto part = [&](size_t operand, size_t count, size_t index) {
    const std::vector<Term>& all = own.operands[operand].parts;
    Term list = {Term::Kind::kList};
    for (size_t i = index * count; i < std::min((index + 1) * count, all.size()); ++i)
      list.parts.push_back(all[i]);
    return list;
  };
  const size_t sums = own.operands[0].parts.size() / 2;
  std::vector<Statement> products;
  const size_t steps = is_shallow ? 2 : 1;
  for (const size_t half : {0, 1}) {
    for (size_t step = 0; step < steps; ++step) {
      products.push_back(
          Beside(own, "mma", types,
                 {part(0, sums, half), part(1, 4 / steps, step),
                  part(2, 2 / steps, half * steps + step), part(step == 0 ? 3 : 0, sums, half)}));
    }
  }
  return products;
}

// Older code hands data from warp to warp with a volatile flag, on which a short loop spins.
// Without such a loop, volatile is only a way to keep an array out of registers, and orders
// nothing.
void MakeFlagsAtomic(std::vector<Statement>& statements) {
  constexpr size_t kLongestSpin = 12;
  const auto is_spin = [&](size_t branch) {
    bool polls = false;
    for (size_t i = branch; i-- > branch - std::min(branch, kLongestSpin);) {
      const Statement& own = statements[i];
      if (own.opcode == "st" || own.opcode == "bar" || own.opcode == "barrier") return false;
      polls |= own.opcode == "ld" && Has(own, "volatile") && !Has(own, "global");
      if (std::ranges::count(own.labels, statements[branch].operands[0].name) > 0) return polls;
    }
    return false;
  };
  for (size_t i = 0; i < statements.size(); ++i) {
    if (statements[i].opcode != "bra" || statements[i].operands.empty() || !is_spin(i)) continue;
    for (Statement& own : statements)
      std::ranges::replace(own.modifiers, std::string("volatile"), std::string("relaxed"));
    return;
  }
}

// A register of 128 bits becomes two of 64.
std::vector<Statement> InHalves(const Statement& own, size_t /*index*/) {
  if (!Has(own, "b128") || own.operands.size() != 2) return {};
  Statement whole = own;
  for (size_t i = 0; i < 2; ++i) {
    const Term low = own.operands[i];
    if (low.kind != Term::Kind::kRegister || (own.opcode == "clusterlaunchcontrol" && i == 0))
      continue;
    whole.operands[i] = {.kind = Term::Kind::kList, .parts = {low, {low.kind, low.name + " high"}}};
  }
  std::ranges::replace(whole.modifiers, std::string("b128"), std::string("b64"));
  if (own.opcode == "ld" || own.opcode == "st") whole.modifiers.emplace_back("v2");
  const std::vector<Term>& to = whole.operands[0].parts;
  const std::vector<Term>& from = whole.operands[1].parts;
  if (own.opcode != "mov" || to.size() != 2 || from.size() != 2) return {whole};
  return {Beside(own, "mov", {"b64"}, {to[0], from[0]}),
          Beside(own, "mov", {"b64"}, {to[1], from[1]})};
}

}  // namespace

void Lower(Function& function, bool fuses) {
  MakeFlagsAtomic(function.statements);
  Rewrite(function.statements, AsWarpProducts);
  Rewrite(function.statements, InHalves);
  Rewrite(function.statements, AsMultiply);
  CancelReciprocals(function.statements);
  Rewrite(function.statements, WithWideOperands);
  if (fuses) Fuse(function.statements);
}

}  // namespace fpemu::sim
