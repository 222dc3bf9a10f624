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

}  // namespace

Faults SiftRules(const Witnesses& witnesses, const Lookup& lookup, const rules::Rules& rules,
                 AlongK along_k, int64_t work) {
  constexpr size_t kMostFound = 8;
  const Model& model = witnesses.model();
  const Parts parts(witnesses, along_k, lookup.span);
  Misreader misreader(witnesses, lookup, parts.cell);
  std::vector<Position> bad;
  for (const Witnesses::Witness& witness : witnesses.all()) bad.push_back(witness.at);
  Faults faults;
  int64_t spent = 0;
  for (const rules::Rule& rule : rules) {
    if (spent > work || faults.size() == kMostFound || parts.stretches.empty()) break;
    const std::optional<rules::Stretch> cells = witnesses.Sift(
        parts.stretches,
        [&](size_t witness, Changes& changes) { return misreader(rule, witness, changes); }, spent);
    spent += misreader.TakeWork();
    if (!cells || (!cells->whole() && OnlyLosesProducts(witnesses, *cells, parts.cell))) continue;
    const rules::Stretch stretch = cells->Times(parts.cell);
    Fault fault = RuleFault(model, lookup, rule, stretch);
    if (AddMap(model, lookup, rule, stretch, bad, fault)) faults.push_back(std::move(fault));
  }
  return faults;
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
  std::vector<Faults> found(lookups.size());
  ParallelFor(std::ssize(lookups), [&](int64_t i, int /*thread*/) {
    constexpr double kLeastShare = 0.01;
    const auto reads = [&](size_t operand) {
      return lookups[i].StoredIn(witnesses.model(), operand).name() == tensor;
    };
    if (tensor && std::ranges::none_of(lookups[i].target.operands, reads)) return;
    const double own = std::max(kLeastShare, share(lookups[i]) / shares);
    found[i] = SiftRules(witnesses, lookups[i], rules::Slips(*lookups[i].site), along_k,
                         static_cast<int64_t>(own * static_cast<double>(work)));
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
