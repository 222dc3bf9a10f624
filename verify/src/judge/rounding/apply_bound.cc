// Holds every output to the bound, measuring partial sums only where cheaper tests do not decide.
#include <algorithm>
#include <array>
#include <cmath>

#include "fpemu/emu/reference.h"
#include "fpemu/formats/parallel.h"
#include "judge/rounding/bound.h"
#include "judge/sample.h"
#include "judge/tally.h"

namespace fpemu::judge {
namespace {

// The rows that meet in one output: one of A, or one of each branch.
using RowSet = std::vector<ScaledRow>;

class Rows {
 public:
  explicit Rows(const Problem& problem) {
    readers_.emplace_back(problem.a, Reading{problem.a.format}, problem.k);
    for (const Branch& branch : problem.branches)
      readers_.emplace_back(branch.b, Reading{branch.b.format}, problem.k);
  }

  RowSet Read(bool of_a, int64_t batch, int64_t row) const {
    RowSet set;
    for (size_t i = of_a ? 0 : 1; i < (of_a ? 1 : readers_.size()); ++i)
      set.emplace_back(readers_[i], batch, row);
    return set;
  }

 private:
  std::vector<RowReader> readers_;
};

template <typename Measure>
PerBranch TypicalTotals(const EpilogueInputs& inputs, float acc, const RowSet& a, const RowSet& b,
                        Measure measure) {
  PerBranch totals = {};
  for (size_t i = 0; i < b.size(); ++i)
    totals[i] = TypicalTotal(i == 0 ? inputs.sum : inputs.sum2, acc, measure(a.front(), b[i]));
  return totals;
}

Interval Allowed(const Bound& bound, const EpilogueInputs& inputs, const PerBranch& totals) {
  return bound.Outputs(inputs, {bound.SumError(totals[0]), bound.SumError(totals[1])});
}

bool Allows(const Bound& bound, const EpilogueInputs& inputs, const PerBranch& totals, double got) {
  return !bound.PlainlyExcludes(inputs, bound.SumError(totals[0]), got) &&
         Allowed(bound, inputs, totals).Contains(got);
}

// Each thread counts on cache lines of its own.
struct alignas(128) ThreadsResult : BoundResult {};

class WindowCheck {
 public:
  WindowCheck(Comparison& comparison, const Bound& bound, const Rows& rows, const Window& window,
              const WindowSums& sums, std::optional<double> total_per_root)
      : comparison_(comparison),
        problem_(comparison.problem()),
        bound_(bound),
        rows_(rows),
        window_(window),
        sums_(sums),
        total_per_root_(total_per_root),
        a_is_held_(window.rows.count <= window.columns.count) {}

  // Marks the outputs that the size of the exact sum alone does not account for.
  void MarkSuspects(uint8_t excused) {
    ParallelFor(window_.lines(), [&](int64_t line, int /*thread*/) {
      for (Position at = window_.LineStart(line); at.column < window_.columns.end(); ++at.column) {
        uint8_t& marks = comparison_.MarksAt(at);
        marks &= ~kOutOfBound;
        if ((marks & kInexact) == 0 || ((marks & excused) != 0 && std::isfinite(Got(at)))) continue;
        const EpilogueInputs inputs = comparison_.InputsAt(window_, sums_, at);
        const float acc = AccAt(problem_, at);
        const PerBranch least = {TypicalTotal(inputs.sum, acc, {}),
                                 TypicalTotal(inputs.sum2, acc, {})};
        if (!std::isfinite(least[0] + least[1]) || !Allows(bound_, inputs, least, Got(at)))
          marks |= kOutOfBound;
      }
    });
  }

  // The rows of the shorter side are decoded once and held; those of the other pass by in groups
  // that stay in a core's cache.
  void ClearSuspects(int64_t batch, std::vector<ThreadsResult>& results) {
    const Range held = a_is_held_ ? window_.rows : window_.columns;
    const Range passing = a_is_held_ ? window_.columns : window_.rows;
    const int64_t band = std::max<int64_t>(1, (int64_t{1} << 23) / problem_.k);
    const int64_t group =
        std::clamp<int64_t>((int64_t{1} << 17) / problem_.k / std::ssize(problem_.branches), 1, 64);
    for (int64_t first = held.first; first < held.end(); first += band) {
      std::vector<RowSet> sets(std::min(band, held.end() - first));
      ParallelFor(std::ssize(sets), [&](int64_t i, int /*thread*/) {
        for (int64_t j = passing.first; j < passing.end() && sets[i].empty(); ++j) {
          if (IsSuspect(At(batch, first + i, j)))
            sets[i] = rows_.Read(a_is_held_, batch, first + i);
        }
      });
      ParallelFor((passing.count + group - 1) / group, [&](int64_t g, int thread) {
        const int64_t start = passing.first + g * group;
        std::vector<RowSet> others(std::min(group, passing.end() - start));
        for (int64_t i = 0; i < std::ssize(sets); ++i) {
          for (int64_t j = 0; j < std::ssize(others) && !sets[i].empty(); ++j) {
            const Position at = At(batch, first + i, start + j);
            if (!IsSuspect(at)) continue;
            if (others[j].empty()) others[j] = rows_.Read(!a_is_held_, batch, start + j);
            Decide(at, a_is_held_ ? sets[i] : others[j], a_is_held_ ? others[j] : sets[i],
                   results[thread]);
          }
        }
      });
    }
  }

 private:
  Position At(int64_t batch, int64_t held, int64_t passing) const {
    return a_is_held_ ? Position{batch, held, passing} : Position{batch, passing, held};
  }
  bool IsSuspect(const Position& at) const { return (comparison_.MarksAt(at) & kOutOfBound) != 0; }
  double Got(const Position& at) const {
    return Decode(problem_.out_format, OutputAt(problem_, at));
  }

  void Decide(const Position& at, const RowSet& a, const RowSet& b, BoundResult& result) {
    const EpilogueInputs inputs = comparison_.InputsAt(window_, sums_, at);
    const float acc = AccAt(problem_, at);
    const double got = Got(at);
    const auto passes = [&](const auto& measure) {
      const PerBranch totals = TypicalTotals(inputs, acc, a, b, measure);
      // A sum beyond the range of f32 tells nothing, and one near it may overflow on the way.
      const double largest = std::max(totals[0], totals[1]);
      if (!std::isfinite(largest) || (4 * largest > MaxFinite(kF32) && !std::isfinite(got)))
        return true;
      return Allows(bound_, inputs, totals, got);
    };
    // A NaN or an infinity among the inputs leaves no room: the output had to be the exact one.
    const bool finite =
        a.front().finite && b.front().finite && b.back().finite && std::isfinite(acc);
    const auto estimate = [&](const ScaledRow& x, const ScaledRow& y) {
      return PartialSums{.walk = total_per_root_.value_or(0) * SpreadRoots(x, y)};
    };
    if (finite && (total_per_root_ ? passes(estimate)
                                   : passes(LargestPartialSums) && passes(MeasurePartialSums))) {
      comparison_.MarksAt(at) &= ~kOutOfBound;
      return;
    }
    if ((comparison_.MarksAt(at) & kIgnored) != 0) return;
    const bool among_worst = ++result.out_of_bound <= std::ssize(result.worst) + 1 ||
                             !(std::abs(got - Combine(comparison_.epilogue(), inputs)) <
                               std::abs(result.worst.back().got - result.worst.back().exact));
    if (among_worst) KeepWorst(result.worst, comparison_.Describe(inputs, at));
  }

  Comparison& comparison_;
  const Problem& problem_;
  const Bound& bound_;
  const Rows& rows_;
  const Window& window_;
  const WindowSums& sums_;
  std::optional<double> total_per_root_;
  bool a_is_held_;
};

}  // namespace

BoundResult ApplyBound(Comparison& comparison, const Bound& bound, uint8_t excused,
                       std::optional<double> total_per_root) {
  const Rows rows(comparison.problem());
  std::vector<ThreadsResult> results(ThreadCount());
  comparison.ForEachWindow(
      "applying the error bound", [&](const Window& window, const WindowSums& sums) {
        WindowCheck check(comparison, bound, rows, window, sums, total_per_root);
        check.MarkSuspects(excused);
        for (int64_t batch = window.batches.first; batch < window.batches.end(); ++batch)
          check.ClearSuspects(batch, results);
      });
  BoundResult total;
  for (const BoundResult& result : results) {
    total.out_of_bound += result.out_of_bound;
    for (const WorstOutput& output : result.worst) KeepWorst(total.worst, output);
  }
  return total;
}

double HiddenFault(const Comparison& comparison, const Bound& bound) {
  const Problem& problem = comparison.problem();
  const Plan plan = MakePlan(problem, comparison.exact());
  const Rows rows(problem);
  Sample sample(comparison);
  sample.Add(comparison.Pick(kOutOfBound, Sample::Affordable(problem, 64), false));
  sample.Prepare(std::array{&plan.datapath});
  double largest = 0;
  for (size_t i = 0; i < sample.size(); ++i) {
    const Position at = sample.At(i);
    const EpilogueInputs inputs = sample.Inputs(plan, i);
    const Interval allowed =
        Allowed(bound, inputs,
                TypicalTotals(inputs, AccAt(problem, at), rows.Read(true, at.batch, at.row),
                              rows.Read(false, at.batch, at.column), MeasurePartialSums));
    if (!std::isfinite(allowed.high - allowed.low)) continue;
    // Half a unit in the last place more still rounds into the interval.
    const double exact = Combine(plan.epilogue, inputs);
    const double half_ulp =
        exact == 0 ? 0 : std::ldexp(1, std::ilogb(exact) - problem.out_format.mantissa_bits - 1);
    largest = std::max(largest, std::max(allowed.high - exact, exact - allowed.low) + half_ulp);
  }
  return largest;
}

}  // namespace fpemu::judge
