// Right values in wrong places: follows each output to where the kernel stored it.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "diagnosis/recovery/recovery.h"
#include "fpemu/formats/parallel.h"
#include "rules/trace.h"

namespace fpemu::diagnosis {
namespace {

// Any permutation keeps the sum and the sum of squares, where other errors add up like noise.
bool IsPermutation(std::span<const float> right, std::span<const float> got) {
  constexpr double kCancels = 0.02;  // of what noise would add up to
  constexpr int64_t kFewestMoved = 8;
  std::array<double, 2> moved = {};
  std::array<double, 2> noise = {};
  int64_t count = 0;
  for (size_t i = 0; i < right.size(); ++i) {
    const std::array<double, 2> change = {got[i] - right[i], got[i] * got[i] - right[i] * right[i]};
    count += std::abs(change[0]) > kCancels * std::abs(right[i]) ? 1 : 0;
    for (const size_t power : {0, 1}) {
      moved[power] += change[power];
      noise[power] += change[power] * change[power];
    }
  }
  return count >= kFewestMoved && std::abs(moved[0]) < kCancels * std::sqrt(noise[0]) &&
         std::abs(moved[1]) < kCancels * std::sqrt(noise[1]);
}

}  // namespace

std::optional<Diagnosis> TraceOutputs(const Scene& scene) {
  constexpr int64_t kMostOutputs = int64_t{1} << 24;  // each takes about 12 bytes here
  judge::Comparison& comparison = scene.comparison;
  const Problem& problem = comparison.problem();
  if (problem.outputs() > kMostOutputs) return std::nullopt;
  rules::Site site({problem.batch, problem.m, problem.n}, FindLayout("linear"), LayoutUse::kAny);
  site.unit = "elements";
  std::vector<float> right(problem.outputs());
  std::vector<float> got(problem.outputs());
  comparison.ForEachWindow("looking for misplaced values", [&](const Window& window,
                                                               const judge::WindowSums& sums) {
    ParallelFor(window.lines(), [&](int64_t line, int /*thread*/) {
      for (Position at = window.LineStart(line); at.column < window.columns.end(); ++at.column) {
        const int64_t i = site.Number({at.batch, at.row, at.column});
        right[i] = Combine(comparison.epilogue(), comparison.InputsAt(window, sums, at));
        got[i] = static_cast<float>(Decode(problem.out_format, judge::OutputAt(problem, at)));
      }
    });
  });
  // The cast's error, and that of sums of the typical size, with room for those that are larger.
  constexpr double kTypicalTotals = 4;
  const double relative = 2 * judge::HalfUlp(problem.out_format);
  std::vector<double> by_line(problem.batch * problem.m);
  std::vector<double> by_column(problem.n);
  double all = 0;
  for (int64_t line = 0, i = 0; line < std::ssize(by_line); ++line) {
    for (int64_t column = 0; column < problem.n; ++column, ++i) {
      const double size = std::isfinite(right[i]) ? std::abs(right[i]) : 0;
      by_line[line] += size;
      by_column[column] += size;
    }
    all += by_line[line];
  }
  // An output's typical size is that of its row times that of its column.
  const double per_size = kTypicalTotals * scene.bound.rate() / all;
  const rules::Match match = [&](const rules::Index& item, int64_t address) {
    const int64_t i = site.Number(item);
    if (address == i && (comparison.marks()[i] & judge::kOutOfBound) == 0) return true;
    return std::abs(got[address] - right[i]) <=
           relative * std::abs(right[i]) +
               per_size * by_line[item[rules::kBatch] * problem.m + item[rules::kRow]] *
                   by_column[item[rules::kColumn]];
  };
  const std::optional<rules::Trace> trace = FindWrites(
      site, match, [&](int64_t address) { return std::bit_cast<uint32_t>(got[address]); });
  if (!trace) {
    if (!IsPermutation(right, got)) return std::nullopt;
    return Diagnosis{.findings = {{"misplaced",
                                   "Right values sit in wrong places: the bad outputs are a "
                                   "permutation of the right ones, by no simple rule."}}};
  }
  const bool overflows = trace->rule.kind == rules::Rule::Kind::kOverflow;
  // Outputs cannot tell a store of whole rows from a load of A's rows, and likewise columns.
  const auto keeps = [&](rules::Dim dim) {
    return trace->zone.along[dim].whole() &&
           std::ranges::all_of(trace->moves, [&](const rules::Move& move) {
             return site.ItemAt(move.address)[dim] == move.item[dim];
           });
  };
  const char* operand = keeps(rules::kColumn) && problem.n > 1 ? "A"
                        : keeps(rules::kRow) && problem.m > 1  ? "B"
                                                               : nullptr;
  const std::string text =
      "Right values are stored in wrong places: " + trace->Words("outputs") +
      (operand == nullptr
           ? ""
           : fmt::format(" Reading the rows of {} in the inverse order would look the same.",
                         operand));
  return Diagnosis{
      {{overflows ? "offset-overflow" : "data-layout",
        operand == nullptr ? std::optional("out") : std::nullopt, trace->unexplained == 0, text,
        overflows ? trace->rule.Fix()
                  : "Correct the index of the store, or give the output's real strides."}},
      {MapFinding("out", site, rules::Direction::kWrites, trace->moves)}};
}

}  // namespace fpemu::diagnosis
