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

// Copies bytes of a matrix so that each row ends up in one lane.
class Stager {
 public:
  Stager(const Matrix& matrix, const Side& side) : axis_(matrix.placement.column) {
    rows_.reserve(side.rows.count);
    for (int64_t r = side.rows.first; r < side.rows.end(); ++r) {
      rows_.push_back(matrix.tensor.data + matrix.placement.Offset(side.batch, r, 0));
    }
  }

  void Select(Range columns) {
    count_ = static_cast<int>(columns.count);
    const auto stays_together = [&](int bytes) {
      const Mode fastest = axis_.modes[0];
      return fastest.stride == 1 && count_ % bytes == 0 &&
             (axis_.rank == 1 || (fastest.shape % bytes == 0 && columns.first % bytes == 0));
    };
    run_ = stays_together(16) ? 16 : stays_together(4) ? 4 : 1;
    line_count_ = 0;
    for (int i = 0; i * run_ < count_; ++i) {
      offsets_[i] = axis_.Offset(columns.first + i * run_);
      if (i == 0 || (offsets_[i] >= lines_[line_count_ - 1] + kLine && line_count_ < kMostLines)) {
        lines_[line_count_++] = offsets_[i];
      }
    }
    // Rows seldom start on a cache line, so the last byte may lie in one more line.
    lines_[line_count_++] = offsets_[count_ / run_ - 1] + run_ - 1;
  }

  // Copies the selected bytes of kLanes rows in the order that LoadWords reads: bytes 0-15 of every
  // row (the first piece), then bytes 16-31 of every row, and so on. Missing rows and columns in
  // the first `pieces` pieces become zeros.
  void Stage(int64_t first_row, int pieces, uint8_t* to) const {
    const auto rows =
        static_cast<int>(std::clamp<int64_t>(std::ssize(rows_) - first_row, 0, kLanes));
    if (rows < kLanes || count_ < pieces * 16) std::memset(to, 0, pieces * 16 * kLanes);
    if (run_ == 16) return Copy<16>(first_row, rows, to);
    if (run_ == 4) return Copy<4>(first_row, rows, to);
    Copy<1>(first_row, rows, to);
  }

  // The hardware prefetcher cannot foresee the jumps from row to row.
  HWY_INLINE void Prefetch(Range rows) const {
    for (int64_t r = rows.first; r < std::min(rows.end(), std::ssize(rows_)); ++r) {
      if (r > rows.first && rows_[r] - rows_[r - 1] < kLine / 2) continue;
      for (int i = 0; i < line_count_; ++i) hwy::Prefetch(rows_[r] + lines_[i]);
    }
  }

 private:
  static constexpr int kLine = 64;
  static constexpr int kMostLines = 16;

  template <int Run>
  HWY_NOINLINE void Copy(int64_t first_row, int rows, uint8_t* HWY_RESTRICT to) const {
    const int runs = count_ / Run;
    for (int r = 0; r < rows; ++r) {
      const uint8_t* from = rows_[first_row + r];
      uint8_t* slot = to + PieceSlot(r);
      int i = 0;
      for (; i + 16 / Run <= runs; i += 16 / Run, slot += 16 * kLanes) {
        for (int j = 0; j < 16 / Run; ++j) std::memcpy(slot + j * Run, from + offsets_[i + j], Run);
      }
      for (; i < runs; ++i, slot += Run) std::memcpy(slot, from + offsets_[i], Run);
    }
  }

  const Axis& axis_;
  std::vector<const uint8_t*> rows_;
  int count_ = 0;
  int run_ = 1;
  int64_t offsets_[kChunk / 2] = {};
  int line_count_ = 0;
  int64_t lines_[kMostLines + 1] = {};  // one offset in each cache line
};

// One chunk of one panel.
struct StagedChunk {
  HWY_ALIGN uint8_t codes[kChunk / 2 * kLanes];
  HWY_ALIGN int32_t scale_words[kChunkSteps][kLanes];

  // Two words of eight elements for each group.
  HWY_INLINE void LoadCodes(int step, Ints* words) const {
    LoadWords(codes + 2 * step * 16 * kLanes, words);
    LoadWords(codes + (2 * step + 1) * 16 * kLanes, words + 4);
  }

  // The step's scale bytes, from the lowest byte of each lane up.
  template <int BlockSize>
  HWY_INLINE Ints Scales(int step) const {
    return BlockSize == 16 ? Load(kI32, scale_words[step])
                           : And(ShiftRightSame(Load(kI32, scale_words[step / 2]), step % 2 * 16),
                                 Set(kI32, 0xFFFF));
  }
};

class Fp4Stager {
 public:
  explicit Fp4Stager(const Side& side)
      : block_(side.operand->format.block),
        codes_(side.operand->codes, side),
        scales_(side.operand->scales, side) {}

  // `elements` is at most a chunk, and whole blocks.
  void Select(Range elements) {
    steps_ = static_cast<int>((elements.count + kUsualStep - 1) / kUsualStep);
    codes_.Select({elements.first / 2, elements.count / 2});
    scales_.Select({elements.first / block_, elements.count / block_});
  }

  // Prefetching a whole panel at once would stall the processor, so each step prefetches a few of
  // the panel's rows.
  HWY_INLINE void Prefetch(int64_t first_row, int step) const {
    constexpr int kRows = std::max(kLanes / kChunkSteps, 1);
    if (step * kRows >= kLanes) return;
    codes_.Prefetch({first_row + step * kRows, kRows});
    scales_.Prefetch({first_row + step * kRows, kRows});
  }

  void Stage(int64_t first_row, StagedChunk& chunk) const {
    HWY_ALIGN uint8_t scales[kChunk / kGroupSize * kLanes];
    const int pieces = kChunk / block_ / 16;
    scales_.Stage(first_row, pieces, scales);
    codes_.Stage(first_row, 2 * steps_, chunk.codes);
    for (int i = 0; i < pieces; ++i) {
      Ints words[4];
      LoadWords(scales + i * 16 * kLanes, words);
      for (int j = 0; j < 4; ++j) Store(words[j], kI32, chunk.scale_words[4 * i + j]);
    }
  }

  int steps() const { return steps_; }

 private:
  int block_;
  Stager codes_;
  Stager scales_;
  int steps_ = 0;
};

}  // namespace fpemu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif  // FPEMU_HAS_SIMD

#endif  // the guard
