#include "judge/search.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <utility>

#include "fpemu/formats/parallel.h"
#include "judge/candidates.h"
#include "judge/reach.h"

namespace fpemu::judge {
namespace {

// A candidate, and how it has done on the first `tried` outputs of the sample.
struct Trial {
  Candidate candidate;
  size_t tried = 0;
  int64_t misses = 0;
  bool emulated = false;  // the engine has run it, and outputs that refute it are in the sample
  bool refuted = false;   // by an output outside the sample

  const Arithmetic& arithmetic() const { return candidate.arithmetic(); }
};

std::vector<Trial> TrialsOf(const std::vector<Candidate>& candidates) {
  std::vector<Trial> trials;
  trials.reserve(candidates.size());
  for (const Candidate& candidate : candidates) trials.push_back({candidate});
  return trials;
}

// Takes each trial to the end of the sample, or until it has that many misses. It stops at the
// output `end` of the sample.
void Sift(Sample& sample, std::span<Trial> trials, int64_t enough, size_t end = SIZE_MAX) {
  end = std::min(end, sample.size());
  const auto is_open = [&](const Trial& trial) {
    return trial.tried < end && trial.misses < enough;
  };
  std::vector<const Datapath*> datapaths;
  for (const Trial& trial : trials) {
    if (is_open(trial)) datapaths.push_back(&trial.candidate.plan.datapath);
  }
  if (datapaths.empty()) return;
  sample.Prepare(datapaths);
  if (trials.size() > 1) {
    return ParallelFor(std::ssize(trials), [&](int64_t i, int /*thread*/) {
      for (Trial& trial = trials[i]; is_open(trial);)
        trial.misses += sample.Reproduces(trial.candidate.plan, trial.tried++) ? 0 : 1;
    });
  }
  // The threads share one trial, a few outputs each at a time.
  for (Trial& trial = trials.front(); is_open(trial);) {
    std::vector<uint8_t> missed(std::min<size_t>(end - trial.tried, size_t{4} * ThreadCount()));
    ParallelFor(std::ssize(missed), [&](int64_t i, int /*thread*/) {
      missed[i] = sample.Reproduces(trial.candidate.plan, trial.tried + i) ? 0 : 1;
    });
    for (size_t i = 0; i < missed.size() && is_open(trial); ++i, ++trial.tried)
      trial.misses += missed[i];
  }
}

class Searcher {
 public:
  Searcher(Comparison& comparison, const Settings& settings, std::vector<Candidate> candidates,
           int64_t most_sampled)
      : comparison_(comparison),
        settings_(settings),
        candidates_(std::move(candidates)),
        units_(TrialsOf(candidates_)),
        sample_(std::make_shared<Sample>(comparison)) {
    // Outputs that the exact sum misses tell most, so they come first.
    const int64_t size = Sample::Affordable(comparison.problem(), most_sampled);
    std::vector<Position> positions = comparison.Pick(kInexact, size - size / 4);
    std::ranges::copy(comparison.Pick(kInexact, size - std::ssize(positions), false),
                      std::back_inserter(positions));
    sample_->Add(positions);
  }

  // Whether the first candidate reproduces the output, with no search beyond it.
  std::optional<SearchResult> TryFirst() {
    if (!ReproducesAll(units_[0], true)) return std::nullopt;
    return Found(units_[0], units_, true);
  }

  SearchResult Run(bool brief) {
    // A kernel most often has the first arithmetic, or that of its card, which come first.
    constexpr size_t kLikeliest = 3;
    for (size_t i = 0; i < units_.size(); ++i) {
      if (i == kLikeliest && comparison_.resident() == nullptr)
        Sift(*sample_, std::span(units_).subspan(i), 1, kAtAGlance);
      if (!ReproducesAll(units_[i], true)) continue;
      // The first is what the case itself says. Each doubling of the guesses needs one more output.
      return Found(units_[i], units_, i == 0 || HasMisses(units_[0], std::max(2, BitWidth(i))));
    }
    const std::vector<Candidate> near = WithinReach(comparison_, candidates_);
    std::vector<Trial> forms = TrialsOf(FormCandidates(comparison_.problem(), settings_, near));
    Sift(*sample_, forms, 1);
    for (size_t i = 0; i < forms.size() && emulations_ < kMostEmulations; ++i) {
      if (!ReproducesAll(forms[i])) continue;
      // The forms differ by less than any fault does, so only the choice of a unit needs evidence.
      const bool first = forms[i].candidate.plan.datapath == units_[0].candidate.plan.datapath;
      return Found(forms[i], forms, first || HasMisses(units_[0], BitWidth(units_.size())));
    }

    std::vector<Trial> paths = TrialsOf(PathCandidates(comparison_.problem(), settings_, near));
    constexpr int64_t kBriefProducts = int64_t{1} << 24;  // about 20 ms
    while (brief && std::ssize(paths) * comparison_.problem().k > kBriefProducts) paths.pop_back();
    const size_t batch = 32 * ThreadCount();
    for (size_t i = 0; i < paths.size() && emulations_ < kMostEmulations; ++i) {
      if (i % batch == 0)
        Sift(*sample_, std::span(paths).subspan(i, std::min(batch, paths.size() - i)), 1,
             kAtAGlance);
      if (!ReproducesAll(paths[i])) continue;
      const int needed = BitWidth(units_.size() + i) + 1;
      const bool proven =
          comparison_.DistinctInexact(needed) == needed &&
          std::ranges::all_of(units_, [&](Trial& rival) { return HasMisses(rival, needed); });
      return Found(paths[i], paths, proven);
    }
    comparison_.RequireOnHost();
    std::erase_if(paths, [](const Trial& trial) {
      const Plan& plan = trial.candidate.plan;
      return !trial.emulated && !(HasShortSums(plan.datapath) && plan.path.k_slice == kPromotion &&
                                  plan.path.k_ways == 0);
    });
    paths.insert(paths.begin(), units_.begin(), units_.end());
    return Nearest(paths);
  }

 private:
  static constexpr int kMostEmulations = 24;
  // Few wrong guesses last longer, and the threads can share one that does.
  static constexpr size_t kAtAGlance = 4;
  static constexpr int64_t kAll = std::numeric_limits<int64_t>::max();

  bool IsExact(const Trial& trial) const { return trial.arithmetic() == comparison_.exact(); }

  // Stops early unless it does reproduce everything.
  bool Emulate(Trial& trial) {
    trial.emulated = true;
    if (IsExact(trial)) return comparison_.inexact() == 0;
    ++emulations_;
    const Comparison::Misses misses = comparison_.Emulate(trial.arithmetic(), 1);
    sample_->Add(misses.first);
    return misses.count == 0;
  }

  // A GPU emulates a whole output in less time than the host takes for the sample. That pays for a
  // `likely` trial.
  bool ReproducesAll(Trial& trial, bool likely = false) {
    if (IsExact(trial)) return comparison_.inexact() == 0;
    if (trial.refuted) return false;
    Resident* resident = comparison_.resident();
    if (likely && resident != nullptr &&
        resident->IsQuick(comparison_.problem(), trial.arithmetic())) {
      const Comparison::Misses misses = comparison_.Emulate(trial.arithmetic(), 1);
      trial.refuted = misses.count > 0;
      if (trial.refuted) ScreenUnits(misses.first);
      return !trial.refuted;
    }
    Sift(*sample_, {&trial, 1}, 1);
    return trial.misses == 0 && Emulate(trial);
  }

  // An output that refutes one unit refutes most of its kin.
  void ScreenUnits(std::span<const Position> misses) {
    Sample telling(comparison_);
    telling.Add(misses.first(std::min<size_t>(misses.size(), 2)));
    std::vector<Trial*> open;
    std::vector<const Datapath*> datapaths;
    for (Trial& trial : units_) {
      if (trial.refuted || trial.misses > 0 || IsExact(trial)) continue;
      open.push_back(&trial);
      datapaths.push_back(&trial.candidate.plan.datapath);
    }
    telling.Prepare(datapaths);
    std::vector<uint8_t> missed(telling.size() * open.size());
    ParallelFor(std::ssize(missed), [&](int64_t i, int /*thread*/) {
      missed[i] =
          telling.Reproduces(open[i % open.size()]->candidate.plan, i / open.size()) ? 0 : 1;
    });
    for (size_t i = 0; i < missed.size(); ++i) open[i % open.size()]->refuted |= missed[i] != 0;
  }

  // Whether at least `count` outputs rule it out.
  bool HasMisses(Trial& trial, int64_t count) {
    if (IsExact(trial)) return comparison_.inexact() >= count;
    Sift(*sample_, {&trial, 1}, count);
    return trial.misses >= count || comparison_.Emulate(trial.arithmetic(), count).count >= count;
  }

  SearchResult Found(const Trial& best, std::vector<Trial> peers, bool proven) const {
    std::erase_if(peers, [&](const Trial& peer) {
      return peer.refuted || peer.arithmetic().path != best.arithmetic().path ||
             peer.arithmetic().activation_form != best.arithmetic().activation_form;
    });
    sample_->Fetch();
    auto others = [sample = sample_, peers = std::move(peers), own = best.arithmetic()]() mutable {
      Sift(*sample, peers, 1);
      std::vector<Match> matches;
      for (const Trial& peer : peers) {
        for (const Match& match : peer.candidate.matches) {
          if (peer.misses == 0 && match.arithmetic != own) matches.push_back(match);
        }
      }
      return matches;
    };
    return {best.candidate.matches.front(), 0, proven, std::move(others), sample_};
  }

  // With no match: the one that does best on the sample, once its own misses are in it.
  SearchResult Nearest(std::vector<Trial>& trials) {
    Trial* best = nullptr;
    for (int round = 0; round < 4; ++round) {
      Sift(*sample_, trials, kAll);
      best = &*std::ranges::min_element(trials, {}, &Trial::misses);
      // A small lead in so small a sample means nothing.
      if (4 * best->misses > 3 * trials.front().misses) best = &trials.front();
      if (best->emulated || best == &trials.front()) break;
      Emulate(*best);
    }
    int64_t misses = IsExact(*best) ? comparison_.inexact()
                                    : comparison_.Emulate(best->arithmetic(), kAll).count;
    if (IsExact(trials.front()) && misses >= comparison_.inexact()) {
      best = &trials.front();
      misses = comparison_.inexact();
    }
    const std::vector<Match>& matches = best->candidate.matches;
    return {matches.front(), misses, false,
            [matches] { return std::vector(matches.begin() + 1, matches.end()); }};
  }

  Comparison& comparison_;
  const Settings& settings_;
  std::vector<Candidate> candidates_;
  std::vector<Trial> units_;
  std::shared_ptr<Sample> sample_;
  int emulations_ = 0;
};

}  // namespace

SearchResult Search(Comparison& comparison, const Settings& settings, const Arithmetic& declared,
                    const SearchOptions& options) {
  // The outputs on which candidates are sifted. A precedent has been sifted before.
  constexpr int64_t kSampled = 64;
  constexpr int64_t kSampledBriefly = 8;
  constexpr int64_t kSampledAgain = 1;
  const Problem& problem = comparison.problem();
  for (const Report& precedent : options.precedents) {
    std::vector<Candidate> candidates = CandidatesOf(problem, precedent);
    if (candidates.empty()) continue;
    if (auto found =
            Searcher(comparison, settings, std::move(candidates), kSampledAgain).TryFirst())
      return *found;
  }
  return Searcher(comparison, settings,
                  UnitCandidates(problem, settings, declared, comparison.card()),
                  options.brief ? kSampledBriefly : kSampled)
      .Run(options.brief);
}

}  // namespace fpemu::judge
