// The part of Comparison for tensors that stay on a GPU.
#include <algorithm>
#include <cmath>
#include <set>

#include "judge/comparison.h"
#include "judge/output_sets.h"
#include "judge/tally.h"

namespace fpemu::judge {

OutputTally Comparison::SurveyOnDevice() {
  Survey survey = resident_->Compare(problem_, exact_);
  inexact_on_device_ = std::make_shared<const OutputSet>(std::move(survey.inexact));
  sums_on_device_ = survey.exact_sums;
  OutputTally tally = {survey.sums, survey.ulps};
  for (const Survey::Output& output : survey.worst)
    KeepWorst(tally.worst, Describe(PositionOf(output.index), output.code, output.exact));
  return tally;
}

Comparison::Misses Comparison::MissesOnDevice(const Arithmetic& arithmetic, const Window& window) {
  Missed missed = resident_->Misses(problem_, arithmetic, window);
  missed.examples.resize(std::min(std::ssize(missed.examples), Misses::kMostListed));
  Misses misses = {missed.count};
  for (const int64_t i : missed.examples) {
    Position& at = misses.first.emplace_back(window.LineStart(i / window.columns.count));
    at.column += i % window.columns.count;
  }
  return misses;
}

int64_t Comparison::DistinctOnDevice(int64_t most) const {
  constexpr int64_t kLookedAt = 256;
  std::vector<Position> positions;
  for (const int64_t index : FirstOf(*inexact_on_device_, kLookedAt))
    positions.push_back(PositionOf(index));
  // Only the matrices that are indexed as the output is are wanted, so K is cut to nothing.
  Problem outputs = problem_;
  outputs.k = 0;
  outputs.acc = sums_on_device_;
  const Problem fetched = FetchOutputs(outputs, positions, *resident_);
  std::set<SumKey> seen;
  for (int64_t i = 0; i < fetched.batch; ++i) {
    const auto sum = std::bit_cast<float>(fetched.acc.value().At(i, 0, 0));
    if (std::isfinite(sum)) seen.insert(KeyOf(sum, OutputAt(fetched, {i})));
  }
  if (std::ssize(seen) < most && inexact() > kLookedAt) throw NeedsHost();
  return std::min(std::ssize(seen), most);
}

std::function<ErrorMap()> Comparison::Map() const {
  const int64_t lines = problem_.batch * problem_.m;
  const int64_t n = problem_.n;
  if (resident_ == nullptr) return [map = MapOf(marks_, lines, n)] { return map; };
  return [set = inexact_on_device_, lines, n] {
    const OutputSet& inexact = *set;
    std::vector<uint8_t> marks(lines * n);
    for (size_t i = 0; i < std::min(marks.size(), 32 * inexact.size()); ++i)
      marks[i] = (inexact[i / 32] >> i % 32 & 1) * kInexact;
    return MapOf(marks, lines, n);
  };
}

}  // namespace fpemu::judge
