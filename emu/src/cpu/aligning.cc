#include "cpu/aligning.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

namespace fpemu::cpu {
namespace {

int64_t Source(const Datapath& datapath, const Path& path, int64_t position, int64_t length) {
  if (datapath.algorithm == Algorithm::kX4 || datapath.algorithm == Algorithm::kX8)
    return FlooredSource(datapath.algorithm, position);
  if (datapath.algorithm != Algorithm::kH && datapath.algorithm != Algorithm::kR8)
    return path.Source(position, length);
  const int half = datapath.step / 2;
  const int64_t start = position - position % datapath.step;
  const int64_t i = position % half;
  const int64_t second = position / half % 2;
  return start +
         (datapath.algorithm == Algorithm::kH ? i / 2 * 4 + i % 2 + 2 * second : 2 * i + second);
}

}  // namespace

void GiveUpTinySums(const Block& block) {
  if (block.from_zero) return;
  std::replace_if(
      block.sums, block.sums + block.a.rows.count * block.stride,
      [](float c) { return c != 0 && std::abs(c) < PowerOfTwo(kLowestLead); },
      std::numeric_limits<float>::quiet_NaN());
}

void ForEachChunk(const Block& block, const Datapath& datapath, const Path& path, int length,
                  const std::function<void(std::span<const int64_t>)>& visit) {
  std::vector<int64_t> elements;
  for (const Range& slice : block.slices) {
    const int64_t positions = RoundUp(path.Positions(slice.count), datapath.step);
    for (int64_t first = 0; first < positions; first += length) {
      elements.clear();
      for (int64_t i = first; i < std::min(first + length, positions); ++i) {
        const int64_t k = Source(datapath, path, i, slice.count);
        elements.push_back(k < slice.count ? slice.first + k : -1);
      }
      visit(elements);
    }
  }
}

}  // namespace fpemu::cpu
