#include "layout/rearrange.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "fpemu/formats/parallel.h"
#include "simd/simd.h"

namespace fpemu::layout {
namespace {

// Below this, waking another thread takes longer than the copy.
constexpr int64_t kBytesWorthThread = 128 << 10;
constexpr int64_t kBytesAhead = 128 << 10;

// Sorts by the stride of the target, and joins loops of which one continues the other.
void Simplify(std::vector<Loop>& loops) {
  std::erase_if(loops, [](const Loop& loop) { return loop.size == 1; });
  std::ranges::sort(loops, {}, &Loop::to);
  for (size_t i = loops.size(); i-- > 1;) {
    Loop& inner = loops[i - 1];
    if (loops[i].from == inner.from * inner.size && loops[i].to == inner.to * inner.size) {
      inner.size *= loops[i].size;
      loops.erase(loops.begin() + static_cast<ptrdiff_t>(i));
    }
  }
}

// Splits off the loops of size 2 that make 16 adjacent bytes on one side, adding them to `bits`.
bool SplitOffBits(int64_t Loop::*side, std::vector<Loop>& loops, std::vector<Loop>& bits) {
  for (const int64_t stride : {1, 2, 4, 8}) {
    if (std::ranges::find(bits, stride, side) != bits.end()) continue;
    const auto loop = std::ranges::find_if(
        loops, [&](const Loop& l) { return l.*side == stride && l.size % 2 == 0; });
    if (loop == loops.end()) return false;
    bits.push_back({2, loop->from, loop->to});
    *loop = {loop->size / 2, loop->from * 2, loop->to * 2};
  }
  return true;
}

// The sum of the strides of those `bits` that are set in `index`.
int64_t OffsetOf(int index, const std::vector<Loop>& bits, int64_t Loop::*side) {
  int64_t offset = 0;
  for (size_t i = 0; i < bits.size(); ++i) offset += (index >> i & 1) * (bits[i].*side);
  return offset;
}

// Where vectors of 16 bytes can be loaded and stored, takes the loops within them out of `loops`.
std::optional<simd::Shuffle> PlanShuffle(std::vector<Loop>& loops) {
  std::vector<Loop> rest = loops;
  std::vector<Loop> bits;
  if (!SplitOffBits(&Loop::from, rest, bits) || !SplitOffBits(&Loop::to, rest, bits)) return {};
  const std::vector<Loop> entering(bits.begin() + 4, bits.end());
  bits.resize(4);
  const auto leaving =
      std::stable_partition(bits.begin(), bits.end(), [](const Loop& l) { return l.to < 16; });
  const std::vector<Loop> stored(bits.rbegin(), std::make_reverse_iterator(leaving));
  std::vector<Loop> interleaved(entering.rbegin(), entering.rend());
  interleaved.insert(interleaved.end(), bits.begin(), leaving);

  simd::Shuffle shuffle{static_cast<int>(entering.size())};
  for (int i = 0; i < 16; ++i) {
    shuffle.before[i] = OffsetOf(i, bits, &Loop::from);
    shuffle.after[OffsetOf(i, interleaved, &Loop::to)] = i;
    shuffle.from[i] = OffsetOf(i, entering, &Loop::from);
    shuffle.to[i] = OffsetOf(i, stored, &Loop::to);
  }
  loops = std::move(rest);
  Simplify(loops);
  return shuffle;
}

// The processor does not foresee short runs in many rows. But over a few tiles both sides advance
// steadily, so their memory can be fetched in order.
struct Ahead {
  const uint8_t* from;
  const uint8_t* to;
};

// kRun is `run` where a constant makes the copy a single move, else 0.
template <int kRun>
void CopyRuns(int64_t run, Loop outer, Loop inner, const uint8_t* from, uint8_t* to, Ahead ahead) {
  const int64_t line = inner.size * kRun;
  for (int64_t i = 0; i < outer.size; ++i) {
    for (int64_t j = i * line; kRun == 16 && j < (i + 1) * line; j += 64) {
      __builtin_prefetch(ahead.from + j);
      __builtin_prefetch(ahead.to + j, 1);
    }
    for (int64_t j = 0; j < inner.size; ++j) {
      std::memcpy(to + i * outer.to + j * inner.to, from + i * outer.from + j * inner.from,
                  kRun != 0 ? kRun : run);
    }
  }
}

}  // namespace

void Rearrange(std::vector<Loop> loops, const uint8_t* from, uint8_t* to) {
  int64_t bytes = 1;
  for (const Loop& loop : loops) bytes *= loop.size;
  if (bytes == 0) return;
  Simplify(loops);
  int64_t run = !loops.empty() && loops[0].from == 1 && loops[0].to == 1 ? loops[0].size : 1;
  const auto shuffle = run < 16 && simd::HasSimd() ? PlanShuffle(loops) : std::nullopt;
  if (!shuffle && run > 1) loops.erase(loops.begin());
  const auto copy = run == 1    ? CopyRuns<1>
                    : run == 2  ? CopyRuns<2>
                    : run == 4  ? CopyRuns<4>
                    : run == 16 ? CopyRuns<16>
                                : CopyRuns<0>;

  if (loops.size() < 2) loops.resize(2, {1, 0, 0});
  // A long inner loop that jumps through the source would leave the cache before the next one.
  if (const Loop inner = loops[0]; !shuffle && inner.size % 16 == 0 && loops[1].from < inner.from) {
    loops[0].size = 16;
    loops.insert(loops.begin() + 2, {inner.size / 16, 16 * inner.from, 16 * inner.to});
  }
  int64_t tiles = 1;
  for (size_t i = 2; i < loops.size(); ++i) tiles *= loops[i].size;
  // A line is one turn of loops[1]. Threads share out lines, since one tile can be the whole
  // matrix.
  const int64_t lines = loops[1].size;
  const int64_t line_bytes = bytes / tiles / lines;
  const auto copy_lines = [&](int64_t first, int64_t count) {
    const uint8_t* source = from;
    uint8_t* target = to;
    int64_t rest = first;
    for (size_t i = 1; i < loops.size(); rest /= loops[i++].size) {
      source += rest % loops[i].size * loops[i].from;
      target += rest % loops[i].size * loops[i].to;
    }
    const Loop outer = {count, loops[1].from, loops[1].to};
    if (shuffle) {
      simd::ShuffleBytes(*shuffle, outer, loops[0], source, target);
    } else {
      const int64_t ahead = std::min(first * line_bytes + kBytesAhead, bytes - count * line_bytes);
      copy(run, outer, loops[0], source, target, {from + ahead, to + ahead});
    }
  };
  ParallelRuns(tiles * lines, 1 + kBytesWorthThread / line_bytes,
               [&](int64_t first, int64_t end, int /*thread*/) {
                 // The first tile and the last may be partial.
                 for (int64_t count = lines - first % lines; first < end;
                      first += count, count = lines)
                   copy_lines(first, std::min(count, end - first));
               });
}

}  // namespace fpemu::layout
