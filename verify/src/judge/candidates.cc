#include "judge/candidates.h"

#include <algorithm>

namespace fpemu::judge {
namespace {

Match MatchOf(Arithmetic arithmetic, const Plan& plan) {
  arithmetic.widen_to = plan.widened_to;
  return {arithmetic, plan.evidence};
}

// Units that compute alike share one candidate.
void AddMatch(const Match& match, const Plan& plan, std::vector<Candidate>& candidates) {
  const auto twin = std::ranges::find_if(candidates, [&](const Candidate& other) {
    return other.plan.datapath == plan.datapath && other.plan.promotion == plan.promotion &&
           other.plan.epilogue.scale_order == plan.epilogue.scale_order &&
           other.plan.epilogue.fused == plan.epilogue.fused;
  });
  std::vector<Match>& matches =
      twin == candidates.end() ? candidates.emplace_back(Candidate{plan}).matches : twin->matches;
  const auto same_unit = [&](const Match& own) {
    return own.arithmetic.unit == match.arithmetic.unit;
  };
  if (std::ranges::none_of(matches, same_unit)) matches.push_back(match);
}

std::vector<const Unit*> UnitsByLikelihood(const Problem& problem, const Arithmetic& declared,
                                           const Unit* card) {
  std::vector<std::pair<int, const Unit*>> ranked;
  for (const Unit& unit : Units()) {
    const std::optional<UnitChoice> choice =
        Choose(unit, problem.a.format, problem.branches.front().b.format, declared.accumulator);
    const bool native = choice && !choice->widened_to && choice->evidence != Evidence::kDefinition;
    const bool of_card = card != nullptr && unit.name.starts_with(card->name);
    ranked.emplace_back(&unit == declared.unit ? 0 : of_card ? 1 : native ? 2 : 3, &unit);
  }
  std::ranges::stable_sort(ranked, {}, &std::pair<int, const Unit*>::first);
  std::vector<const Unit*> units;
  units.reserve(ranked.size());
  for (const auto& [rank, unit] : ranked) units.push_back(unit);
  return units;
}

std::vector<Path> OtherPaths(const Problem& problem, const Settings& settings,
                             const Path& declared) {
  std::vector<Path> paths;
  const auto add = [&](int64_t k_slice, int64_t k_ways, int k_width) {
    Path& path = paths.emplace_back(declared);
    path.k_slice = k_slice;
    path.k_ways = k_ways;
    path.k_width = k_width;
  };
  if (!settings.Has(key::kKSlice)) {
    for (const int64_t length : SliceLengths(problem.k))
      add(length, declared.k_ways, declared.k_width);
    // Warps that take turns along K.
    for (const int ways : {2, 4, 8}) {
      for (const int length : {16, 32, 64, 128}) {
        if (!settings.Has(key::kKWays) && ways * length < problem.k)
          add(length, ways, declared.k_width);
      }
    }
  }
  if (!settings.Has(key::kKWidth) && !settings.Has(key::kKSlice)) {
    for (const int width : {8, 16, 32, 64}) add(declared.k_slice, declared.k_ways, width);
  }
  // cuBLAS falls back on CUTLASS 2 for 16-bit matrices that are not aligned.
  if (problem.a.format.item_bytes() != 2 || problem.branches.front().b.format != problem.a.format)
    return paths;
  std::vector<int64_t> lengths = {declared.k_slice};
  if (!settings.Has(key::kKSlice))
    std::ranges::copy(SplitLengths(problem.k), std::back_inserter(lengths));
  for (const int64_t length : lengths) {
    if (length % 16 != 0 && length != declared.k_slice)
      add(length, declared.k_ways, declared.k_width);
    if (settings.Has(key::kKResidue) || (length % 16 == 0 && problem.k % 16 == 0)) continue;
    for (const int tile : {32, 64, 128}) {
      add(length, declared.k_ways, declared.k_width);
      paths.back().k_residue = tile;
    }
  }
  return paths;
}

}  // namespace

bool HasShortSums(const Datapath& datapath) { return datapath.result_bits < kF32.mantissa_bits; }

std::vector<int64_t> SplitLengths(int64_t k) {
  std::vector<int64_t> lengths;
  for (int64_t parts = 2; parts <= 96; ++parts) {
    const int64_t length = (k + parts * 8 - 1) / (parts * 8) * 8;
    if (length >= 32 && length < k && (lengths.empty() || length != lengths.back()))
      lengths.push_back(length);
  }
  return lengths;
}

std::vector<int64_t> SliceLengths(int64_t k) {
  std::vector<int64_t> lengths;
  const auto add = [&](int64_t length) {
    if (length > 0 && length < k && std::ranges::count(lengths, length) == 0)
      lengths.push_back(length);
  };
  const auto split = [&](int64_t parts) {
    for (const int64_t tile : {64, 128, 256, 32, 16})
      add((k + parts * tile - 1) / (parts * tile) * tile);
    if (k % parts == 0) add(k / parts);
  };
  add(kPromotion);
  for (const int parts : {2, 4, 8, 16}) split(parts);
  for (int64_t length = 16; length < k; length *= 2) add(length);
  for (int parts = 3; parts <= 64; ++parts) split(parts);
  for (int64_t length = 32; length <= 1024; length += 32) add(length);
  for (int64_t length = 64; length <= 16384; length += 64) add(length);
  return lengths;
}

std::vector<Candidate> UnitCandidates(const Problem& problem, const Settings& settings,
                                      const Arithmetic& declared, const Unit* card) {
  std::vector<Arithmetic> arithmetics;
  for (const Unit* unit : UnitsByLikelihood(problem, declared, card)) {
    if (settings.Has(key::kUnit) && !declared.unit->Admits(*unit)) continue;
    arithmetics.push_back(declared);
    arithmetics.back().unit = unit;
    if (settings.Has(key::kWidenTo)) continue;
    arithmetics.push_back(arithmetics.back());
    arithmetics.back().widen_to = kF16;
  }
  for (size_t i = 0, count = arithmetics.size(); !settings.Has(key::kEpilogue) && i < count; ++i) {
    arithmetics.push_back(arithmetics[i]);
    arithmetics.back().fused_epilogue = false;
  }
  const bool orders =
      !settings.Has(key::kScaleOrder) && (problem.scale_a || FloatScaleBlock(problem) != 0);
  for (size_t i = 0, count = arithmetics.size(); orders && i < 2 * count; ++i) {
    arithmetics.push_back(arithmetics[i % count]);
    arithmetics.back().scale_order = i < count ? ScaleOrder::kAFirst : ScaleOrder::kBFirst;
  }

  std::vector<Candidate> candidates;
  for (const Arithmetic& arithmetic : arithmetics) {
    const std::optional<Plan> plan = TryPlan(problem, arithmetic);
    if (plan) AddMatch(MatchOf(arithmetic, *plan), *plan, candidates);
  }
  if (candidates.empty()) MakePlan(problem, declared);  // says why
  return candidates;
}

std::vector<Candidate> CandidatesOf(const Problem& problem, const Report& report) {
  std::vector<Match> matches = {report.arithmetic};
  std::ranges::copy(report.also_match, std::back_inserter(matches));
  std::vector<Candidate> candidates;
  for (Match& match : matches) {
    match.arithmetic.preparation = {};
    const std::optional<Plan> plan = TryPlan(problem, match.arithmetic);
    if (!plan && candidates.empty()) break;
    if (plan) AddMatch(MatchOf(match.arithmetic, *plan), *plan, candidates);
  }
  return candidates;
}

std::vector<Candidate> FormCandidates(const Problem& problem, const Settings& settings,
                                      const std::vector<Candidate>& units) {
  if ((!problem.dual() && !problem.activates) || settings.Has(key::kActivationForm)) return {};
  std::vector<Candidate> candidates;
  for (const Candidate& unit : units) {
    for (const ActivationForm& form : ActivationForms().subspan(1)) {
      Candidate& candidate = candidates.emplace_back(unit);
      for (Match& match : candidate.matches) match.arithmetic.activation_form = form;
      candidate.plan = MakePlan(problem, candidate.arithmetic());
    }
  }
  return candidates;
}

std::vector<Candidate> PathCandidates(const Problem& problem, const Settings& settings,
                                      const std::vector<Candidate>& units) {
  if (units.empty()) return {};
  std::vector<Candidate> candidates;
  for (const Path& path : OtherPaths(problem, settings, units.front().plan.path)) {
    for (const Candidate& unit : units) {
      // The two widenings differ only at the ends of f16's range: the usual one stands for both.
      Arithmetic usual = unit.arithmetic();
      usual.path = path;
      if (!settings.Has(key::kWidenTo)) usual.widen_to.reset();
      const std::optional<Plan> plan = TryPlan(problem, usual);
      if (!plan || plan->datapath != unit.plan.datapath) continue;
      Candidate& candidate = candidates.emplace_back(Candidate{*plan, unit.matches});
      for (Match& match : candidate.matches) match.arithmetic.path = path;
    }
  }
  return candidates;
}

}  // namespace fpemu::judge
