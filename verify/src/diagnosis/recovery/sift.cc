// Holds lists of rules and faults to the witnesses.
#include <fmt/core.h>

#include <algorithm>

#include "diagnosis/recovery/moves.h"
#include "diagnosis/recovery/recovery.h"
#include "fpemu/formats/parallel.h"

namespace fpemu::diagnosis {
namespace {

// No kernel treats a part of K apart that is finer than a block of NVFP4.
constexpr int64_t kFinestCell = 16;

// The parts of K that are tried, in cells.
struct Parts {
  Parts(const Witnesses& witnesses, AlongK along_k, int64_t span) {
    const int64_t k = witnesses.model().problem.k;
    cell = along_k == AlongK::kAll ? k : std::max(kFinestCell, span);
    stretches = along_k == AlongK::kAll ? std::vector<rules::Stretch>(1)
                                        : rules::LikelyStretches(CeilDiv(k, cell));
    constexpr size_t kMostThroughActivation = 96;
    if (!witnesses.linear()) stretches.resize(std::min(stretches.size(), kMostThroughActivation));
  }

  int64_t cell;
  std::vector<rules::Stretch> stretches;
};

// Whether the witnesses are those of a kernel that skips the stretch. Many misdecodings amount to
// that.
bool OnlyLosesProducts(const Witnesses& witnesses, const rules::Stretch& cells, int64_t cell) {
  const int64_t k = witnesses.model().problem.k;
  return std::ranges::all_of(witnesses.all(), [&](const Witnesses::Witness& witness) {
    judge::PerBranch lost = {};
    for (size_t branch = 0; branch + 1 < witnesses.model().operands.size(); ++branch) {
      for (int64_t i = 0; i < k; ++i)
        lost[branch] += cells.Has(i / cell)
                            ? witness.rows[0]->values[i] * witness.rows[branch + 1]->values[i]
                            : 0;
    }
    return witnesses.Accepts(witness, -lost[0], -lost[1]);
  });
}

// The rules of one lookup, tried in order until the work is spent.
class RuleSifter {
 public:
  RuleSifter(const Witnesses& witnesses, const Lookup& lookup, const rules::Rules& rules,
             AlongK along_k, int64_t work)
      : witnesses_(witnesses),
        lookup_(lookup),
        rules_(rules),
        parts_(witnesses, along_k, lookup.span),
        work_(work),
        tried_(rules.size()) {}

  // Tries every so many rules ahead of Run, with that share of the work. Threads may each take a
  // `hand`. It changes nothing in what Run finds.
  void TryAhead(size_t hand, size_t hands) {
    Misreader misreader(witnesses_, lookup_, parts_.cell);
    int64_t left = work_ / static_cast<int64_t>(hands);
    for (size_t i = hand; i < rules_.size() && left >= 0; i += hands)
      left -= Try(i, misreader).work;
  }

  Faults Run() {
    constexpr size_t kMostFound = 8;
    const Model& model = witnesses_.model();
    Misreader misreader(witnesses_, lookup_, parts_.cell);
    std::vector<Position> bad;
    for (const Witnesses::Witness& witness : witnesses_.all()) bad.push_back(witness.at);
    Faults faults;
    int64_t spent = 0;
    for (size_t i = 0; i < rules_.size(); ++i) {
      if (spent > work_ || faults.size() == kMostFound || parts_.stretches.empty()) break;
      const auto& [cells, work] = Try(i, misreader);
      spent += work;
      if (!cells || (!cells->whole() && OnlyLosesProducts(witnesses_, *cells, parts_.cell)))
        continue;
      const rules::Stretch stretch = cells->Times(parts_.cell);
      Fault fault = RuleFault(model, lookup_, rules_[i], stretch);
      if (AddMap(model, lookup_, rules_[i], stretch, bad, fault))
        faults.push_back(std::move(fault));
    }
    return faults;
  }

 private:
  struct Tried {
    std::optional<rules::Stretch> cells;
    int64_t work = 0;
  };

  const Tried& Try(size_t i, Misreader& misreader) {
    std::optional<Tried>& known = tried_[i];
    if (known) return *known;
    int64_t work = 0;
    const std::optional<rules::Stretch> cells = witnesses_.Sift(
        parts_.stretches,
        [&](size_t witness, Changes& changes) { return misreader(rules_[i], witness, changes); },
        work);
    return known.emplace(Tried{cells, work + misreader.TakeWork()});
  }

  const Witnesses& witnesses_;
  const Lookup& lookup_;
  const rules::Rules& rules_;
  Parts parts_;
  int64_t work_;
  std::vector<std::optional<Tried>> tried_;
};

}  // namespace

Faults SiftRules(const Witnesses& witnesses, const Lookup& lookup, const rules::Rules& rules,
                 AlongK along_k, int64_t work) {
  return RuleSifter(witnesses, lookup, rules, along_k, work).Run();
}

Faults SiftSlips(const Witnesses& witnesses, AlongK along_k, int64_t work,
                 const std::optional<std::string>& tensor) {
  if (witnesses.all().empty()) return {};
  std::vector<Lookup> lookups = Lookups(witnesses.model());
  std::erase_if(lookups, [&](const Lookup& lookup) {
    return along_k == AlongK::kSomePart && (lookup.span >= witnesses.model().problem.k ||
                                            lookup.part == Lookup::Part::kStaleScales);
  });
  // Likelier lookups get more of the work.
  const auto share = [](const Lookup& lookup) { return std::exp2(-lookup.bits); };
  double shares = 0;
  for (const Lookup& lookup : lookups) shares += share(lookup);
  std::erase_if(lookups, [&](const Lookup& lookup) {
    const auto reads = [&](size_t operand) {
      return lookup.StoredIn(witnesses.model(), operand).name() == tensor;
    };
    return tensor && std::ranges::none_of(lookup.target.operands, reads);
  });
  std::vector<rules::Rules> slips(lookups.size());
  ParallelFor(std::ssize(lookups),
              [&](int64_t i, int /*thread*/) { slips[i] = rules::Slips(*lookups[i].site); });
  std::vector<RuleSifter> sifters;
  std::vector<std::array<size_t, 3>> hands;  // the lookup, the hand, and how many hands it has
  for (size_t i = 0; i < lookups.size(); ++i) {
    constexpr double kLeastShare = 0.01;
    const double own = std::max(kLeastShare, share(lookups[i]) / shares);
    sifters.emplace_back(witnesses, lookups[i], slips[i], along_k,
                         static_cast<int64_t>(own * static_cast<double>(work)));
    // A lookup with more than one thread's share of the work would keep the others waiting. One
    // that moves both codes and scales keeps the rows that it has decoded, so a rule's work depends
    // on the rules before it. It stays in one hand, which goes first.
    if (ThreadCount() <= 2) continue;
    if (lookups[i].moves_both()) hands.insert(hands.begin(), {i, 0, 1});
    const size_t count =
        lookups[i].moves_both() ? 0 : static_cast<size_t>(std::ceil(2 * own * ThreadCount()));
    for (size_t hand = 0; hand < count; ++hand) hands.push_back({i, hand, count});
  }
  ParallelFor(std::ssize(hands), [&](int64_t i, int /*thread*/) {
    sifters[hands[i][0]].TryAhead(hands[i][1], hands[i][2]);
  });
  std::vector<Faults> found(lookups.size());
  ParallelFor(std::ssize(lookups), [&](int64_t i, int /*thread*/) {
    found[i] = sifters[i].Run();
    slips[i] = {};
  });
  Faults faults;
  for (Faults& some : found) std::ranges::move(some, std::back_inserter(faults));
  return faults;
}

Faults ConfineAlongK(const Witnesses& witnesses, const std::vector<FaultRef>& faults,
                     int64_t work) {
  constexpr uint32_t kInOperands = kCodesOfA | kCodesOfB | kScalesOfA | kScalesOfB | kPairing |
                                   kBranches | kElementValues | kScaleValues | kScaleIndex;
  const Model& model = witnesses.model();
  const int64_t k = model.problem.k;
  const Parts parts(witnesses, AlongK::kSomePart, 1);
  Faults confined;
  int64_t spent = 0;
  for (const FaultRef& fault : faults) {
    // SiftSlips has the faults that are rules, and a shard's boundary is a place along K already.
    if (spent > work || (fault->aspects & ~kInOperands) != 0 || fault->is_rule() ||
        parts.stretches.empty() || fault->causes[0].id == "recipe" ||
        fault->causes[0].id == "shard-boundary") {
      continue;
    }
    const Model faulty = Hypothesis{{fault}}.Apply(model);
    const auto changes_of = [&](size_t index, Changes& changes) {
      const Witnesses::Witness& witness = witnesses.all()[index];
      std::array<Eigen::ArrayXd, 3> right;
      std::array<Eigen::ArrayXd, 3> wrong;
      for (size_t i = 0; i < model.operands.size(); ++i) {
        wrong[i] = right[i] = Eigen::ArrayXd::Map(witness.rows[i]->values.data(), k);
        if (faulty.operands[i] == model.operands[i]) continue;
        spent += kWorkPerElement * k;
        if (!faulty.Values(i, witness.at.batch, i == 0 ? witness.at.row : witness.at.column,
                           {wrong[i].data(), static_cast<size_t>(k)}))
          return false;
      }
      changes.setZero(CeilDiv(k, parts.cell), 2);
      for (size_t i = 1; i < model.operands.size(); ++i) {
        changes.col(static_cast<Eigen::Index>(i - 1)) =
            SumsOfRuns(wrong[0] * wrong[i] - right[0] * right[i], parts.cell);
      }
      return true;
    };
    const std::optional<rules::Stretch> cells = witnesses.Sift(parts.stretches, changes_of, spent);
    if (!cells || OnlyLosesProducts(witnesses, *cells, parts.cell)) continue;
    const rules::Stretch stretch = cells->Times(parts.cell);
    Fault& own = confined.emplace_back(*fault);
    own.bits += stretch.bits;
    own.redescription.clear();
    own.causes.back().text +=
        fmt::format(" It does so only for {}.", stretch.Words("k =", "k =", k));
    own.apply = [fault, stretch](Model& changed) {
      const auto before = changed.operands;
      fault->apply(changed);
      for (size_t i = 0; i < before.size(); ++i) {
        if (changed.operands[i] == before[i]) continue;
        OperandModel& operand = changed.Edit(i);
        operand.along_k = stretch;
        operand.elsewhere = before[i];
      }
    };
  }
  return confined;
}

Faults Recover(const Scene& scene, const Witnesses& witnesses) {
  constexpr int64_t kWorkPerLookup = 5 * kMillisecond;
  std::vector<Lookup> lookups = Lookups(scene.model);
  std::erase_if(lookups, [](const Lookup& lookup) {
    return lookup.target.title.size() != 1 || lookup.part == Lookup::Part::kStaleScales;
  });
  std::vector<Faults> found(lookups.size());
  std::vector<std::vector<Position>> used(lookups.size());
  ParallelFor(std::ssize(lookups), [&](int64_t i, int /*thread*/) {
    Scene own = scene;
    own.used = &used[i];
    rules::Rules rules = RecoverRows(own, lookups[i]);
    RecoverPositions(own, lookups[i], rules, found[i]);
    std::ranges::stable_sort(rules, {}, &rules::Rule::bits);
    std::ranges::move(SiftRules(witnesses, lookups[i], rules, AlongK::kAll, kWorkPerLookup),
                      std::back_inserter(found[i]));
  });
  Faults faults;
  for (size_t i = 0; i < lookups.size(); ++i) {
    if (!found[i].empty()) scene.used->insert(scene.used->end(), used[i].begin(), used[i].end());
    std::ranges::move(found[i], std::back_inserter(faults));
  }
  return faults;
}

}  // namespace fpemu::diagnosis
