#include "judge/loss/narrow_paths.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "fpemu/emu/reference.h"
#include "judge/candidates.h"

namespace fpemu::judge {
namespace {

// K in a few equal parts, rounded up to a tile, or in tiles.
bool IsUsual(int64_t k, int64_t length) {
  const int64_t parts = (k + length - 1) / length;
  if (std::has_single_bit(static_cast<uint64_t>(length))) return true;
  return (parts <= 4 || parts == 8 || parts == 16) && length - k / parts < 64;
}

std::vector<NarrowPath> Splits(const Problem& problem, const Settings& settings) {
  const Path declared = ArithmeticOf(settings).path;
  if (declared.k_slice != 0) return {{declared, false, true}};
  std::vector<int64_t> lengths = SliceLengths(problem.k);
  if (!problem.a.format.scaled()) {
    std::vector<int64_t> more = SplitLengths(problem.k);
    if (problem.k > RunningSums::kResolution) more.push_back(RunningSums::kResolution);
    for (const int64_t length : more) {
      if (std::ranges::count(lengths, length) == 0) lengths.push_back(length);
    }
  }
  std::vector<NarrowPath> splits;
  const auto add = [&](int64_t length, int64_t ways, bool usual) {
    splits.push_back({{length, ways, 0, declared.partial, declared.total}, false, usual});
  };
  for (const int64_t length : lengths) add(length, 0, IsUsual(problem.k, length));
  // Triton's split-K deals the tiles to its programs in turn.
  for (const int ways : {2, 4, 8, 16}) {
    for (const int length : {16, 32, 64, 128, 256}) {
      if (ways * length < problem.k) add(length, ways, false);
    }
  }
  return splits;
}

}  // namespace

Settings NarrowPath::Steps() const {
  Settings steps;
  if (path.k_slice != 0) steps.Set(key::kKSlice, path.k_slice);
  if (path.k_ways != 0) steps.Set(key::kKWays, path.k_ways);
  if (path.partial != kF32) steps.Set(key::kPartialDtype, path.partial);
  if (path.total != kF32) steps.Set(key::kTotalDtype, path.total);
  if (scales_slices) steps.Set(key::kAlphaIn, AlphaIn::kSlices);
  return steps;
}

std::vector<NarrowPath> NarrowPaths(const Problem& problem, const Settings& settings) {
  const Arithmetic declared = ArithmeticOf(settings);
  const bool has_alpha = problem.dual() ? problem.branches[0].alpha || problem.branches[1].alpha
                                        : problem.alpha.has_value();
  const int block = std::max({problem.a.format.block, problem.branches.front().b.format.block, 1});
  std::vector<NarrowPath> paths;
  for (const NarrowPath& split : Splits(problem, settings)) {
    if (split.path.k_slice % RunningSums::kResolution != 0) continue;
    for (const bool scales_slices : {false, true}) {
      if (scales_slices != declared.scales_slices &&
          (!has_alpha || settings.Has(key::kAlphaIn) || split.path.k_slice % block != 0)) {
        continue;
      }
      for (const FloatFormat& format : {kBf16, kF16}) {
        for (const auto& [partial, total] :
             {std::pair(format, kF32), {format, format}, {kF32, format}}) {
          NarrowPath narrow = {split.path, scales_slices, split.usual};
          if (narrow.path.partial == kF32) narrow.path.partial = partial;
          if (narrow.path.total == kF32) narrow.path.total = total;
          if (narrow.path != split.path || scales_slices != declared.scales_slices)
            paths.push_back(narrow);
        }
      }
    }
  }
  std::stable_partition(paths.begin(), paths.end(), [](const NarrowPath& x) { return x.usual; });
  return paths;
}

RunningSums::RunningSums(const Specimen& specimen)
    : specimen_(specimen),
      sums_(specimen.problem().branches.size(), std::vector<std::vector<double>>(specimen.size())) {
}

const std::vector<double>& RunningSums::Of(size_t branch, size_t cell) {
  std::vector<double>& sums = sums_[branch][cell];
  if (!sums.empty()) return sums;
  const ScaledRow& a = specimen_.RowOfA(specimen_.cells()[cell]);
  const ScaledRow& b = specimen_.RowOfB(specimen_.cells()[cell], branch);
  sums.push_back(0);
  for (int64_t first = 0; first < specimen_.problem().k; first += kResolution) {
    double sum = 0;
    for (int64_t k = first; k < first + kResolution; ++k)
      sum += double{a.values()[k]} * b.values()[k];
    sums.push_back(sums.back() + sum * a.unit * b.unit);
  }
  return sums;
}

EpilogueInputs RunningSums::Follow(const NarrowPath& narrow, size_t cell) {
  const Problem& problem = specimen_.problem();
  const Cell& own = specimen_.cells()[cell];
  const Path& path = narrow.path;
  const int64_t length = (path.SliceLength(problem.k) + kResolution - 1) / kResolution;
  const int64_t accumulators = path.Accumulators(problem.k);
  EpilogueInputs inputs = own.inputs;
  for (size_t branch = 0; branch < problem.branches.size(); ++branch) {
    const std::vector<double>& sums = Of(branch, cell);
    const int64_t end = std::ssize(sums) - 1;
    const float factor = narrow.scales_slices
                             ? RoundTo(specimen_.bound().epilogue().alpha,
                                       std::exchange(inputs.*AlphaOf(problem, branch), 1))
                             : 1;
    float total = 0;
    for (int64_t index = 0; index < accumulators; ++index) {
      double partial = index == 0 ? AccAt(problem, specimen_.PositionOf(own)) : 0;
      for (int64_t first = index * length; first < end; first += accumulators * length)
        partial += sums[std::min(first + length, end)] - sums[first];
      total = Join(path, index, total, factor * static_cast<float>(partial));
    }
    (branch == 0 ? inputs.sum : inputs.sum2) = total;
  }
  return inputs;
}

}  // namespace fpemu::judge
