#include <array>
#include <bit>
#include <set>

#include "ptx/rewriting.h"
#include "ptx/types.h"

namespace fpemu::sim {
namespace {

// A `mul` and an `add` or `sub` that both name no rounding become one `fma`, if every use of the
// product is such an add. The adds choose in their order, but the products that have one use
// go first, unless they are pairs of halves.
class Fuser {
 public:
  explicit Fuser(const std::vector<Statement>& statements) : statements_(statements) {
    for (size_t i = 0; i < statements.size(); ++i) {
      for (const Term& operand : statements[i].operands) NoteMentions(operand, i);
      stretches_.push_back((i == 0 ? 0 : stretches_.back()) +
                           (std::ranges::any_of(statements[i].labels, IsBranchTarget) ? 1 : 0));
    }
    for (size_t i = 0; i < statements.size(); ++i) {
      std::vector<std::pair<size_t, Use>> uses;
      if (!MayFuse(statements[i], "mul") || !FeedsOnlyAdds({i}, i, uses)) continue;
      std::set<size_t> adds;
      for (const auto& [add, use] : uses) adds.insert(add);
      if (adds.size() != uses.size()) continue;
      for (const auto& [add, use] : uses) offers_[add].push_back(use);
      adds_of_[i] = std::move(adds);
    }
    for (const auto& [add, offers] : offers_) {
      if (!statements[add].modifiers.back().ends_with("16x2")) Choose(add, 1);
    }
    for (const auto& [add, offers] : offers_) Choose(add, statements.size());
    for (size_t i = 0; i < statements.size(); ++i) NoteScaling(i);
  }

  // The factors are copied, since their registers may change before the add.
  std::vector<Statement> Expand(const Statement& own, size_t index) const {
    if (fused_products_.contains(index)) {
      const std::string& type = own.modifiers.back();
      return {Beside(own, "mov", {type}, {Temporary("left", index), own.operands[1]}),
              Beside(own, "mov", {type}, {Temporary("right", index), own.operands[2]}), own};
    }
    if (const auto scaling = by_scaling_.find(index); scaling != by_scaling_.end()) {
      const Use& use = scaling->second;
      return {Beside(own, "mul scaled", own.modifiers,
                     {own.operands[0], Temporary("left", use.mul), Temporary("right", use.mul),
                      own.operands[3 - use.operand]})};
    }
    if (!by_add_.contains(index)) return {};
    const Use& use = by_add_.at(index);
    Statement fused = Beside(own, "fma", own.modifiers,
                             {own.operands[0], Temporary("left", use.mul),
                              Temporary("right", use.mul), own.operands[3 - use.operand]});
    fused.modifiers.emplace_back("rn");
    const bool subtracts = own.opcode == "sub";
    if (use.negated != (subtracts && use.operand == 2))
      fused.modifiers.emplace_back("negated product");
    if (subtracts && use.operand == 1) fused.modifiers.emplace_back("negated addend");
    return {fused};
  }

 private:
  struct Use {
    size_t mul = 0;
    bool negated = false;
    size_t operand = 0;  // of the add
  };

  // Of two products, that with fewer uses fuses, or else the first operand's. One that an add has
  // passed over must be rounded anyway, and fuses with no later add.
  void Choose(size_t add, size_t most_uses) {
    const auto rank = [&](const Use& use) {
      return std::pair(adds_of_.at(use.mul).size(), use.operand);
    };
    const Use* best = nullptr;
    for (const Use& use : offers_.at(add)) {
      if (rank(use).first <= most_uses && !passed_over_.contains(use.mul) &&
          (best == nullptr || rank(use) < rank(*best)))
        best = &use;
    }
    if (best == nullptr || !by_add_.try_emplace(add, *best).second) return;
    fused_products_.insert(best->mul);
    for (const Use& use : offers_.at(add)) {
      if (&use != best) passed_over_.insert(use.mul);
    }
  }

  static bool IsScale(const Term& term) {
    const double value = term.kind == Term::Kind::kReal ? std::bit_cast<double>(term.number)
                                                        : FindType("f32")->Value(term.number);
    return (term.kind == Term::Kind::kReal || term.kind == Term::Kind::kInteger) &&
           std::ranges::count(std::array{0.125, 0.25, 0.5, 2.0, 4.0, 8.0}, value) > 0;
  }

  // An f32 multiply can scale its product by a small power of two before it rounds. So that takes
  // the place of two multiplies, unless the second has fused with an add.
  void NoteScaling(size_t product) {
    const Statement& first = statements_[product];
    if (!MayFuse(first, "mul") || !Has(first, "f32") || first.guard ||
        first.operands[0].kind != Term::Kind::kRegister || by_scaling_.contains(product))
      return;
    const std::vector<size_t>& mentions = mentions_.at(first.operands[0].name);
    if (mentions.size() != 2 || mentions[0] != product || mentions[1] == product) return;
    const size_t user = mentions[1];
    Statement second = statements_[user];
    std::erase(second.modifiers, "rn");
    if (!MayFuse(second, "mul") || second.modifiers != first.modifiers ||
        fused_products_.contains(user) || stretches_[user] != stretches_[product])
      return;
    const size_t operand = second.operands[1].name == first.operands[0].name ? 1 : 2;
    if (second.operands[operand].name != first.operands[0].name ||
        !IsScale(second.operands[3 - operand]))
      return;
    by_scaling_[user] = {product, false, operand};
    fused_products_.insert(product);
  }

  // The others mark places for a debugger.
  static bool IsBranchTarget(const std::string& label) { return !label.starts_with("$L__tmp"); }

  static bool MayFuse(const Statement& own, std::string_view opcode) {
    if (own.opcode != opcode || own.operands.size() != 3 || own.modifiers.empty()) return false;
    const Type* type = FindType(own.modifiers.back());
    return type != nullptr && type->is_float() && own.modifiers.size() == (Has(own, "ftz") ? 2 : 1);
  }

  // The others take an instruction of their own, which needs the rounded product.
  static bool IsFreeNegation(const Statement& own) {
    return !Has(own, "bf16x2") && (!Has(own, "ftz") || Has(own, "f32"));
  }

  void NoteMentions(const Term& term, size_t statement) {
    if (term.kind == Term::Kind::kRegister) mentions_[term.name].push_back(statement);
    for (const Term& part : term.parts) NoteMentions(part, statement);
  }

  // Follows the result of the statement `source` through moves and negations.
  bool FeedsOnlyAdds(Use use, size_t source, std::vector<std::pair<size_t, Use>>& uses,
                     int depth = 0) const {
    constexpr int kMostMoves = 8;
    const Term& result = statements_[source].operands[0];
    if (result.kind != Term::Kind::kRegister || statements_[source].guard || depth > kMostMoves)
      return false;
    const std::vector<size_t>& mentions = mentions_.at(result.name);
    for (size_t i = 1; i < mentions.size(); ++i) {
      const size_t user = mentions[i];
      const Statement& own = statements_[user];
      if (mentions[0] != source || user == mentions[i - 1] ||
          stretches_[user] != stretches_[source] || own.operands[0].name == result.name)
        return false;
      if ((MayFuse(own, "add") || MayFuse(own, "sub")) &&
          own.modifiers == statements_[use.mul].modifiers) {
        uses.emplace_back(user,
                          Use{use.mul, use.negated, own.operands[1].name == result.name ? 1U : 2U});
      } else if ((own.opcode != "mov" && own.opcode != "neg") || own.operands.size() != 2 ||
                 own.operands[1].name != result.name ||
                 (own.opcode == "neg" &&
                  (own.modifiers != statements_[use.mul].modifiers || !IsFreeNegation(own))) ||
                 !FeedsOnlyAdds({use.mul, use.negated != (own.opcode == "neg")}, user, uses,
                                depth + 1)) {
        return false;
      }
    }
    return mentions[0] == source;
  }

  const std::vector<Statement>& statements_;
  std::map<std::string, std::vector<size_t>> mentions_;  // by register, the statements that name it
  std::vector<int> stretches_;                  // by statement; no branch leads into a stretch
  std::map<size_t, std::set<size_t>> adds_of_;  // by product
  std::map<size_t, std::vector<Use>> offers_;   // by add
  std::map<size_t, Use> by_add_;
  std::map<size_t, Use> by_scaling_;
  std::set<size_t> fused_products_;
  std::set<size_t> passed_over_;
};

}  // namespace

void Fuse(std::vector<Statement>& statements) {
  const Fuser fuser(statements);
  Rewrite(statements, [&](const Statement& own, size_t i) { return fuser.Expand(own, i); });
}

}  // namespace fpemu::sim
