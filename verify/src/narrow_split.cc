#include "narrow_split.h"

#include <fmt/core.h>

#include <algorithm>

#include "bound.h"
#include "candidates.h"
#include "diagnosis/fault.h"
#include "fpemu/emu/parallel.h"
#include "sample.h"

namespace fpemu {
namespace {

constexpr int64_t kSampled = 24;
// The exact sum of a slice and the unit's own round differently now and then.
constexpr int kMostMisses = 5;

// The path that best reproduces outputs which the exact sum misses.
std::optional<Path> BestPath(const Comparison& comparison, const Settings& settings) {
  const Problem& problem = comparison.problem();
  std::vector<int64_t> lengths = SplitLengths(problem.k);
  if (settings.Has("k_slice")) lengths = {settings.GetInteger("k_slice").value_or(0)};
  std::vector<Path> paths;
  for (const int64_t length : lengths) {
    paths.push_back({.k_slice = length, .partial = problem.out_format});
    paths.push_back({.k_slice = length, .total = problem.out_format});
  }
  const Plan exact = MakePlan(problem, comparison.exact());
  Sample sample(problem);
  for (const Position& at : comparison.Pick(kInexact, kSampled)) sample.Add(at);
  if (paths.empty() || std::ssize(sample.positions()) < kSampled / 2) return std::nullopt;
  sample.Prepare(exact.datapath);
  const auto most = static_cast<int>(kMostMisses * sample.positions().size() / kSampled);
  std::vector<int> misses(paths.size());
  ParallelFor(std::ssize(paths), [&](int64_t p, int /*thread*/) {
    Plan plan = exact;
    plan.path = paths[p];
    for (size_t i = 0; i < sample.positions().size() && misses[p] <= most; ++i)
      misses[p] += sample.Reproduces(plan, i) ? 0 : 1;
  });
  const auto best = std::ranges::min_element(misses);
  return *best <= most ? std::optional(paths[best - misses.begin()]) : std::nullopt;
}

}  // namespace

std::optional<NarrowSplit> FindNarrowSplit(const Case& input, const Comparison& comparison,
                                           Engine& engine, const Progress& progress) {
  const Problem& problem = comparison.problem();
  if (problem.a.format.item_bytes() != 2 || problem.out_format == kF32 ||
      comparison.inexact() * 5 < problem.outputs() || input.settings.Has("partial_dtype") ||
      input.settings.Has("total_dtype")) {
    return std::nullopt;
  }
  const std::optional<Path> path = BestPath(comparison, input.settings);
  if (!path) return std::nullopt;

  const Fault fault = NarrowPartialsFault(*path);
  Case declared = input;
  Cause cause = fault.causes.front();
  for (const auto& [name, value] : fault.redescription) {
    declared.settings.Set(name, value);
    cause.flags += fmt::format("{}{} {}", cause.flags.empty() ? "" : " ", FlagOf(name), value);
  }
  const Arithmetic lossy = ArithmeticOf(declared);
  Comparison with_loss(problem, lossy, engine, progress);
  const SearchResult found = Search(with_loss, declared.settings, lossy);
  if (found.misses * 5 > comparison.inexact()) return std::nullopt;
  if (found.misses > 0 &&
      ApplyBound(with_loss, Bound(problem, declared.settings, lossy), 0).out_of_bound > 0) {
    return std::nullopt;
  }
  cause.confirmed = true;
  cause.fix += fmt::format(
      " In PyTorch, set torch.backends.cuda.matmul.allow_{}_reduced_precision_reduction "
      "to False.",
      problem.out_format == kF16 ? "fp16" : "bf16");
  return NarrowSplit{found, cause};
}

}  // namespace fpemu
