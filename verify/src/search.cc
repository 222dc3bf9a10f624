#include "search.h"

#include <algorithm>
#include <limits>

#include "candidates.h"
#include "fpemu/emu/parallel.h"
#include "sample.h"

namespace fpemu {
namespace {

constexpr int64_t kAll = std::numeric_limits<int64_t>::max();

class Searcher {
 public:
  Searcher(Comparison& comparison, const Settings& settings, const Arithmetic& declared)
      : comparison_(comparison),
        settings_(settings),
        units_(UnitCandidates(comparison.problem(), settings, declared)),
        sample_(comparison.problem()) {
    // Outputs that the exact sum misses tell most, so they come first.
    const int64_t size = Sample::Affordable(comparison.problem(), 64);
    for (const Position& at : comparison.Pick(kInexact, size * 3 / 4)) sample_.Add(at);
    inexact_in_sample_ = std::ssize(sample_.positions());
    for (const Position& at : comparison.Pick(kInexact, size - inexact_in_sample_, false))
      sample_.Add(at);
    picked_ = std::ssize(sample_.positions());
    for (const Candidate& unit : units_) sample_.Prepare(unit.plan.datapath);
    unit_hits_ = Hits(units_);
  }

  SearchResult Run() {
    for (size_t i = 0; i < units_.size(); ++i) {
      if (!ReproducesSample(unit_hits_[i]) || !ReproducesAll(units_[i])) continue;
      // The first is what the case itself says. Each doubling of the guesses needs one more output.
      const bool proven = i == 0 || HasMisses(0, std::max(2, BitWidth(i)));
      return Result(units_[i], units_, unit_hits_, 0, proven);
    }
    const std::vector<Candidate> paths = PathCandidates(comparison_.problem(), settings_, units_);
    const size_t batch = 32 * ThreadCount();
    for (size_t first = 0; first < paths.size() && full_runs_ < kMostFullRuns; first += batch) {
      std::vector<char> survives(std::min(batch, paths.size() - first));
      ParallelFor(std::ssize(survives),
                  [&](int64_t i, int /*thread*/) { survives[i] = Survives(paths[first + i], 0); });
      for (size_t i = first; i < first + survives.size(); ++i) {
        if (survives[i - first] == 0 || !ReproducesAll(paths[i])) continue;
        bool proven = true;
        for (size_t rival = 0; rival < units_.size(); ++rival)
          proven = proven && HasMisses(rival, BitWidth(units_.size() + i) + 1);
        return ResultOnPath(paths[i], paths, proven);
      }
    }
    return Nearest();
  }

 private:
  static constexpr int kMostFullRuns = 16;
  using Hit = std::vector<char>;  // for each output that was first picked

  static bool ReproducesSample(const Hit& hits) { return std::ranges::count(hits, 0) == 0; }

  std::vector<Hit> Hits(const std::vector<Candidate>& candidates) const {
    std::vector<Hit> hits(candidates.size(), Hit(picked_));
    ParallelFor(std::ssize(candidates) * picked_, [&](int64_t i, int /*thread*/) {
      hits[i / picked_][i % picked_] =
          sample_.Reproduces(candidates[i / picked_].plan, i % picked_);
    });
    return hits;
  }

  bool Survives(const Candidate& candidate, size_t first) const {
    for (size_t i = first; i < sample_.positions().size(); ++i) {
      if (!sample_.Reproduces(candidate.plan, i)) return false;
    }
    return true;
  }

  bool IsExact(const Candidate& candidate) const {
    return candidate.arithmetic() == comparison_.exact();
  }

  // For a candidate that reproduces the first picks. Outputs that refute it join the sample.
  bool ReproducesAll(const Candidate& candidate) {
    if (IsExact(candidate)) return comparison_.inexact() == 0;
    if (!near_miss_) near_miss_ = candidate;
    if (full_runs_ >= kMostFullRuns || !Survives(candidate, picked_)) return false;
    ++full_runs_;
    const Comparison::Misses misses = comparison_.Emulate(candidate.arithmetic(), 1);
    for (const Position& at : misses.first) sample_.Add(at);
    sample_.Prepare(candidate.plan.datapath);
    return misses.count == 0;
  }

  // Whether at least `count` outputs rule out one of the units.
  bool HasMisses(size_t unit, int64_t count) {
    if (IsExact(units_[unit])) return comparison_.inexact() >= count;
    return std::ranges::count(unit_hits_[unit], 0) >= count ||
           comparison_.Emulate(units_[unit].arithmetic(), count).count >= count;
  }

  static SearchResult Result(const Candidate& best, const std::vector<Candidate>& peers,
                             const std::vector<Hit>& hits, int64_t misses, bool proven) {
    SearchResult result = {best.matches.front(), misses, proven};
    for (size_t i = 0; i < peers.size(); ++i) {
      const bool itself = peers[i].arithmetic() == best.arithmetic();
      if (itself || ReproducesSample(hits[i])) {
        result.also_match.insert(result.also_match.end(),
                                 peers[i].matches.begin() + (itself ? 1 : 0),
                                 peers[i].matches.end());
      }
    }
    return result;
  }

  SearchResult ResultOnPath(const Candidate& best, const std::vector<Candidate>& paths,
                            bool proven) const {
    std::vector<Candidate> peers;
    std::ranges::copy_if(paths, std::back_inserter(peers),
                         [&](const Candidate& other) { return other.plan.path == best.plan.path; });
    return Result(best, peers, Hits(peers), 0, proven);
  }

  // With no match: the candidate that, by the sample, reproduces most.
  SearchResult Nearest() {
    const auto expected_hits = [&](size_t unit) {
      const auto split = unit_hits_[unit].begin() + inexact_in_sample_;
      const auto share = [](auto begin, auto end) {
        return begin == end ? 0 : 1.0 * std::count(begin, end, 1) / (end - begin);
      };
      return share(unit_hits_[unit].begin(), split) * comparison_.inexact() +
             share(split, unit_hits_[unit].end()) * comparison_.drift().equal;
    };
    // A lead of a few outputs in so small a sample means nothing.
    const double margin = 0.25 * comparison_.inexact();
    size_t best = 0;
    for (size_t i = 1; i < units_.size(); ++i) {
      if (expected_hits(i) > std::max(expected_hits(best), expected_hits(0) + margin)) best = i;
    }
    const Candidate* candidate = near_miss_ ? &*near_miss_ : &units_[best];
    int64_t misses = IsExact(*candidate) ? comparison_.inexact()
                                         : comparison_.Emulate(candidate->arithmetic(), kAll).count;
    if (IsExact(units_.front()) && misses >= comparison_.inexact()) {
      candidate = &units_.front();
      misses = comparison_.inexact();
    }
    return {candidate->matches.front(),
            misses,
            false,
            {candidate->matches.begin() + 1, candidate->matches.end()}};
  }

  Comparison& comparison_;
  const Settings& settings_;
  std::vector<Candidate> units_;
  Sample sample_;
  int64_t inexact_in_sample_ = 0;
  int64_t picked_ = 0;
  std::vector<Hit> unit_hits_;
  int full_runs_ = 0;
  std::optional<Candidate> near_miss_;  // the first to pass the sample
};

}  // namespace

SearchResult Search(Comparison& comparison, const Settings& settings, const Arithmetic& declared) {
  return Searcher(comparison, settings, declared).Run();
}

}  // namespace fpemu
