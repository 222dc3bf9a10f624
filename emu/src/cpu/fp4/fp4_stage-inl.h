// Staging: copies FP4 codes and scales from any layout into a fixed order, from which they load as
// vectors with one row in each lane. kernel.h defines chunk and panel.
#if defined(FPEMU_CPU_FP4_STAGE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FPEMU_CPU_FP4_STAGE_INL_H
#undef FPEMU_CPU_FP4_STAGE_INL_H
#else
#define FPEMU_CPU_FP4_STAGE_INL_H
#endif

#include <hwy/cache_control.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "cpu/kernel.h"
#include "cpu/simd-inl.h"

#if FPEMU_HAS_SIMD
HWY_BEFORE_NAMESPACE();
namespace fpemu::cpu::HWY_NAMESPACE {

inline constexpr int kGroups = kUsualStep / kGroupSize;
inline constexpr int kPairs = kGroupSize / 2;  // in a group
inline constexpr int kChunkSteps = 8;
inline constexpr int kChunk = kChunkSteps * kUsualStep;

// 12 more than twice the value of the E2M1 code in each byte.
HWY_INLINE Ints DoubledPlus12(Ints codes) {
  HWY_ALIGN static constexpr uint8_t kTable[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                   12, 11, 10, 9,  8,  6,  4,  0};
  return BitCast(kI32, TableLookupBytes(LoadDup128(kU8, kTable), BitCast(kU8, codes)));
}

// Where some columns of a matrix lie within a row, in runs of adjacent bytes.
struct Runs {
  static constexpr int kLine = 64;

  Runs() = default;
  Runs(const Axis& axis, Range columns) : bytes(static_cast<int>(columns.count)) {
    constexpr size_t kMostLines = 16;
    const auto stays_together = [&](int size) {
      const Mode fastest = axis.modes[0];
      return fastest.stride == 1 && bytes % size == 0 &&
             (axis.rank == 1 || (fastest.shape % size == 0 && columns.first % size == 0));
    };
    length = stays_together(16) ? 16 : stays_together(4) ? 4 : 1;
    offsets.reserve(bytes / length);
    for (int64_t column = columns.first; column < columns.end(); column += length) {
      const int64_t offset = offsets.emplace_back(axis.Offset(column));
      if (lines.empty() || (offset >= lines.back() + kLine && lines.size() < kMostLines))
        lines.push_back(offset);
    }
    // Rows seldom start on a cache line, so the last byte may lie in one more line.
    lines.push_back(offsets.back() + length - 1);
  }

  int bytes = 0;
  int length = 1;  // of each run
  std::vector<int64_t> offsets;
  std::vector<int64_t> lines;  // one offset in each cache line
};

// Copies bytes of a matrix so that each row ends up in one lane.
class Stager {
 public:
  Stager(const Matrix& matrix, const Side& side) {
    rows_.reserve(side.rows.count);
    for (int64_t r = side.rows.first; r < side.rows.end(); ++r) {
      rows_.push_back(matrix.tensor.data + matrix.placement.Offset(side.batch, r, 0));
    }
  }

  std::span<const uint8_t* const> rows() const { return rows_; }

  // Copies the runs of kLanes rows in the order that LoadWords reads: bytes 0-15 of every row (the
  // first piece), then bytes 16-31 of every row, and so on. Missing rows and columns in the first
  // `pieces` pieces become zeros.
  void Stage(const Runs& runs, int64_t first_row, int pieces, uint8_t* to) const {
    const auto rows =
        static_cast<int>(std::clamp<int64_t>(std::ssize(rows_) - first_row, 0, kLanes));
    if (rows < kLanes || runs.bytes < pieces * 16) std::memset(to, 0, pieces * 16 * kLanes);
    if (runs.length == 16) return Copy<16>(runs.offsets, first_row, rows, to);
    if (runs.length == 4) return Copy<4>(runs.offsets, first_row, rows, to);
    Copy<1>(runs.offsets, first_row, rows, to);
  }

  // The hardware prefetcher cannot foresee the jumps from row to row.
  HWY_INLINE void Prefetch(const Runs& runs, Range rows) const {
    for (int64_t r = rows.first; r < std::min(rows.end(), std::ssize(rows_)); ++r) {
      if (r > rows.first && rows_[r] - rows_[r - 1] < Runs::kLine / 2) continue;
      for (const int64_t line : runs.lines) hwy::Prefetch(rows_[r] + line);
    }
  }

 private:
  template <int Run>
  HWY_NOINLINE void Copy(std::span<const int64_t> offsets, int64_t first_row, int rows,
                         uint8_t* HWY_RESTRICT to) const {
    for (int r = 0; r < rows; ++r) {
      const uint8_t* from = rows_[first_row + r];
      uint8_t* slot = to + PieceSlot(r);
      size_t i = 0;
      for (; i + 16 / Run <= offsets.size(); i += 16 / Run, slot += 16 * kLanes) {
        for (int j = 0; j < 16 / Run; ++j) std::memcpy(slot + j * Run, from + offsets[i + j], Run);
      }
      for (; i < offsets.size(); ++i, slot += Run) std::memcpy(slot, from + offsets[i], Run);
    }
  }

  std::vector<const uint8_t*> rows_;
};

// One chunk of one panel.
struct StagedChunk {
  // The codes are read where they lie if they come in whole pieces, and are else copied here.
  const uint8_t* const* rows;
  const int64_t* offsets;
  HWY_ALIGN uint8_t codes[kChunk / 2 * kLanes];
  HWY_ALIGN int32_t scale_words[kChunkSteps][kLanes];

  // Two words of eight elements for each group.
  HWY_INLINE void LoadCodes(int step, Ints* words) const {
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      if (rows != nullptr) {
        LoadWords(rows, offsets[2 * step + i], words + 4 * i);
      } else {
        LoadWords(codes + (2 * step + i) * 16 * kLanes, words + 4 * i);
      }
    }
  }

  // The 16 bytes of codes that are piece number `index` of row r.
  HWY_INLINE const uint8_t* Piece(int index, int r) const {
    return rows != nullptr ? rows[r] + offsets[index] : codes + index * 16 * kLanes + PieceSlot(r);
  }

  // The step's scale bytes, from the lowest byte of each lane up.
  template <int BlockSize>
  HWY_INLINE Ints Scales(int step) const {
    return BlockSize == 16 ? Load(kI32, scale_words[step])
                           : And(ShiftRightSame(Load(kI32, scale_words[step / 2]), step % 2 * 16),
                                 Set(kI32, 0xFFFF));
  }
};

// Where a chunk lies within the rows of an operand.
struct ChunkRuns {
  ChunkRuns() = default;
  // `elements` is at most a chunk, and whole blocks.
  ChunkRuns(const Operand& operand, Range elements)
      : codes(operand.codes.placement.column, {elements.first / 2, elements.count / 2}),
        scales(operand.scales.placement.column,
               {elements.first / operand.format.block, elements.count / operand.format.block}),
        steps(static_cast<int>(CeilDiv(elements.count, kUsualStep))) {}

  Runs codes;
  Runs scales;
  int steps = 0;
};

class Fp4Stager {
 public:
  explicit Fp4Stager(const Side& side)
      : block_(side.operand->format.block),
        codes_(side.operand->codes, side),
        scales_(side.operand->scales, side) {}

  // Prefetching a whole panel at once would stall the processor, so each step prefetches a few of
  // the panel's rows.
  HWY_INLINE void Prefetch(const ChunkRuns& runs, int64_t first_row, int step) const {
    constexpr int kRows = std::max(kLanes / kChunkSteps, 1);
    if (step * kRows >= kLanes) return;
    codes_.Prefetch(runs.codes, {first_row + step * kRows, kRows});
    scales_.Prefetch(runs.scales, {first_row + step * kRows, kRows});
  }

  // `chunk` may refer to `runs`.
  void Stage(const ChunkRuns& runs, int64_t first_row, StagedChunk& chunk) const {
    HWY_ALIGN uint8_t scales[kChunk / kGroupSize * kLanes];
    const int pieces = kChunk / block_ / 16;
    scales_.Stage(runs.scales, first_row, pieces, scales);
    for (int i = 0; i < pieces; ++i) {
      Ints words[4];
      LoadWords(scales + i * 16 * kLanes, words);
      for (int j = 0; j < 4; ++j) Store(words[j], kI32, chunk.scale_words[4 * i + j]);
    }
    const bool whole = runs.codes.length == 16 && runs.codes.bytes == runs.steps * kUsualStep / 2 &&
                       first_row + kLanes <= std::ssize(codes_.rows());
    chunk.rows = whole ? &codes_.rows()[first_row] : nullptr;
    chunk.offsets = runs.codes.offsets.data();
    if (!whole) codes_.Stage(runs.codes, first_row, 2 * runs.steps, chunk.codes);
  }

 private:
  int block_;
  Stager codes_;
  Stager scales_;
};

}  // namespace fpemu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif  // FPEMU_HAS_SIMD

#endif  // the guard
