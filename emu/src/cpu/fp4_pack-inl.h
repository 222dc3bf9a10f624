// Turns FP4 codes and scales into 16-bit integers, a panel and a chunk of K at a time.
#if defined(FPEMU_CPU_FP4_PACK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FPEMU_CPU_FP4_PACK_INL_H
#undef FPEMU_CPU_FP4_PACK_INL_H
#else
#define FPEMU_CPU_FP4_PACK_INL_H
#endif

#include <hwy/cache_control.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <vector>

#include "cpu/certify.h"
#include "cpu/kernel.h"
#include "cpu/simd-inl.h"

#if FPEMU_HAS_SIMD
HWY_BEFORE_NAMESPACE();
namespace fpemu::cpu::HWY_NAMESPACE {

inline constexpr int kGroups = kMaxStep / kGroupSize;
inline constexpr int kPairs = kGroupSize / 2;  // in a group
inline constexpr int kChunkSteps = 8;
inline constexpr int kChunk = kChunkSteps * kMaxStep;

// One step of one panel. An element is worth its integer times a quantum, a power of two.
//
// Doubled, an E2M1 value is an integer of at most 12. In a narrow step it is multiplied by its
// scale in units of the row's smallest, so that all 64 products add up in one int32. In a wide step
// it is multiplied only by the scale's significand, and each group has a quantum of its own.
struct Fp4Step {
  HWY_ALIGN int32_t pairs[kGroups * kPairs][kLanes];  // two elements of one group in each
  HWY_ALIGN double quanta[kGroups][kLanes];           // a narrow step sets only the first
  HWY_ALIGN int32_t exponents[kGroups][kLanes];       // of the scales
};

// Blocks that are all zero have no say in any of these figures.
struct Fp4Panel {
  Fp4Step steps[kChunkSteps];
  unsigned wide_steps;  // one bit each
  int lowest_quantum;   // as an exponent
  int highest_exponent;
  double largest_norm;  // of a row within the chunk
};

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
    for (int i = 0; i * run_ < count_; ++i) offsets_[i] = axis_.Offset(columns.first + i * run_);
  }

  // Leaves pieces of 16 bytes, kLanes rows each, for LoadWords. The first `pieces` are filled up
  // with zeros.
  void Stage(int64_t first_row, int pieces, uint8_t* to) const {
    const auto rows =
        static_cast<int>(std::clamp<int64_t>(std::ssize(rows_) - first_row, 0, kLanes));
    if (rows < kLanes || count_ < pieces * 16) std::memset(to, 0, pieces * 16 * kLanes);
    if (run_ == 16) return Copy<16>(first_row, rows, to);
    if (run_ == 4) return Copy<4>(first_row, rows, to);
    Copy<1>(first_row, rows, to);
  }

  // The processor cannot foresee the jumps from row to row.
  void Prefetch(int64_t first_row) const {
    const int64_t end = std::min<int64_t>(first_row + kLanes, std::ssize(rows_));
    const int runs = count_ / run_;
    for (int64_t r = first_row; r < end; ++r) {
      for (int i = 0; i < runs; i += 64 / run_) hwy::Prefetch(rows_[r] + offsets_[i]);
      hwy::Prefetch(rows_[r] + offsets_[runs - 1]);
    }
  }

  // Lane r of words[i] becomes bytes 4i to 4i + 3 of row r's piece.
  static HWY_INLINE void LoadWords(const uint8_t* piece, Ints* words) {
    const auto load = [&](int i)
                          HWY_ATTR { return BitCast(kI32, Load(kU8, piece + i * 4 * kLanes)); };
    const auto low01 = BitCast(kI64, InterleaveLower(kI32, load(0), load(1)));
    const auto high01 = BitCast(kI64, InterleaveUpper(kI32, load(0), load(1)));
    const auto low23 = BitCast(kI64, InterleaveLower(kI32, load(2), load(3)));
    const auto high23 = BitCast(kI64, InterleaveUpper(kI32, load(2), load(3)));
    words[0] = BitCast(kI32, InterleaveLower(kI64, low01, low23));
    words[1] = BitCast(kI32, InterleaveUpper(kI64, low01, low23));
    words[2] = BitCast(kI32, InterleaveLower(kI64, high01, high23));
    words[3] = BitCast(kI32, InterleaveUpper(kI64, high01, high23));
  }

 private:
  template <int Run>
  void Copy(int64_t first_row, int rows, uint8_t* HWY_RESTRICT to) const {
    const uint8_t* const* from = rows_.data() + first_row;
    for (int i = 0; i * Run < count_; ++i) {
      uint8_t* piece = to + (i * Run >> 4) * 16 * kLanes + (i * Run & 15);
      const int64_t offset = offsets_[i];
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r) {
        if (r < rows) std::memcpy(piece + (r % 4 * kLanes / 4 + r / 4) * 16, from[r] + offset, Run);
      }
    }
  }

  const Axis& axis_;
  std::vector<const uint8_t*> rows_;
  int count_ = 0;
  int run_ = 1;
  int64_t offsets_[kChunk / 2] = {};
};

class Fp4Packer {
 public:
  explicit Fp4Packer(const Side& side)
      : format_(side.operand->format),
        codes_(side.operand->codes, side),
        scales_(side.operand->scales, side),
        norm_squared_(RoundUp(side.rows.count, kColumnMultiple)),
        quantum_(norm_squared_.size(), kNoQuantum) {}

  // `elements` is at most a chunk, and whole blocks.
  void Select(Range elements) {
    steps_ = static_cast<int>((elements.count + kMaxStep - 1) / kMaxStep);
    codes_.Select({elements.first / 2, elements.count / 2});
    scales_.Select({elements.first / format_.block, elements.count / format_.block});
  }

  void Pack(int64_t first_row, Fp4Panel& panel) {
    HWY_ALIGN uint8_t codes[kChunk / 2 * kLanes];
    HWY_ALIGN uint8_t scales[kChunk / kGroupSize * kLanes];
    codes_.Prefetch(first_row + kLanes);
    scales_.Prefetch(first_row + kLanes);
    codes_.Stage(first_row, 2 * steps_, codes);
    const int scale_pieces = kChunk / format_.block / 16;
    scales_.Stage(first_row, scale_pieces, scales);
    Ints scale_words[kChunkSteps];
    for (int i = 0; i < scale_pieces; ++i)
      Stager::LoadWords(scales + i * 16 * kLanes, scale_words + 4 * i);
    if (format_ == kNvfp4) return Convert<true, 16>(codes, scale_words, first_row, panel);
    if (format_ == kMxfp4) return Convert<false, 32>(codes, scale_words, first_row, panel);
    Convert<false, 16>(codes, scale_words, first_row, panel);
  }

  int steps() const { return steps_; }
  // Over everything packed so far. A NaN scale shows only here.
  RowSizes sizes() const { return {norm_squared_.data(), quantum_.data()}; }

 private:
  // Twice the values of the elements j and j + 4 of eight.
  static HWY_INLINE Ints DoubledPair(Ints word, int j) {
    HWY_ALIGN static constexpr uint8_t kPlus12[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                      12, 11, 10, 9,  8,  6,  4,  0};
    const auto indices = BitCast(kU8, And(ShiftRightSame(word, 4 * j), Set(kI32, 0x000F000F)));
    const auto offset = BitCast(kI16, TableLookupBytes(LoadDup128(kU8, kPlus12), indices));
    return BitCast(kI32, offset - Set(kI16, 0x0C0C));
  }

  template <bool E4m3, int BlockSize>
  void Convert(const uint8_t* codes, const Ints* scale_words, int64_t first_row, Fp4Panel& panel) {
    // From a scale's exponent to that of the doubled element's unit.
    const Ints to_quantum = Set(kI32, E4m3 ? -4 : -1);
    // No step sum leaves int32 while 16 * 12^2 times the sum of squared multipliers stays in it.
    constexpr int kMostSquares = std::numeric_limits<int32_t>::max() / (kGroupSize * 144);
    const Ints none = Set(kI32, kNoQuantum);
    const Ints zero = Zero(kI32);
    Ints lowest = none;
    Ints highest = Neg(none);
    Ints any_nan = zero;
    Floats norm_squared = Zero(kFloat);
    panel.wide_steps = 0;
    for (int s = 0; s < steps_; ++s) {
      Fp4Step& step = panel.steps[s];
      Ints words[2 * kGroups];
      Stager::LoadWords(codes + 2 * s * 16 * kLanes, words);
      Stager::LoadWords(codes + (2 * s + 1) * 16 * kLanes, words + 4);
      const Ints bytes =
          BlockSize == 16 ? scale_words[s] : ShiftRightSame(scale_words[s / 2], s % 2 * 16);

      Ints significands[kGroups];
      Ints exponents[kGroups];
      Ints smallest = none;
#pragma GCC unroll 4
      for (int g = 0; g < kGroups; ++g) {
        const Ints all_ones = Set(kI32, E4m3 ? 0x7F : 0xFF);
        const Ints code = And(ShiftRightSame(bytes, g * kGroupSize / BlockSize * 8), all_ones);
        any_nan = Max(any_nan, code);
        const Ints field = Max(hn::ShiftRight<3>(code), Set(kI32, 1));
        exponents[g] = E4m3 ? field - Set(kI32, 7) : code - Set(kI32, 127);
        const Ints significand =
            E4m3 ? code + Set(kI32, 8) - hn::ShiftLeft<3>(field) : Set(kI32, 1);
        const Ints magnitudes = And(Or(words[2 * g], words[2 * g + 1]), Set(kI32, 0x77777777));
        significands[g] = IfThenZeroElse(magnitudes == zero, significand);
        const auto dead = significands[g] == zero;
        smallest = Min(smallest, IfThenElse(dead, none, exponents[g]));
        highest = Max(highest, IfThenElse(dead, Neg(none), exponents[g]));
        Store(exponents[g], kI32, step.exponents[g]);
      }
      lowest = Min(lowest, smallest);

      Ints multipliers[kGroups];
      Ints squares = zero;
#pragma GCC unroll 4
      for (int g = 0; g < kGroups; ++g) {
        // A shift that is held back already makes the step wide.
        multipliers[g] = significands[g] << Min(Max(exponents[g] - smallest, zero), Set(kI32, 10));
        squares = DotPairs(squares, multipliers[g], multipliers[g]);
      }
      const bool wide = !AllFalse(kI32, squares > Set(kI32, kMostSquares));
      panel.wide_steps |= (wide ? 1U : 0U) << s;
      smallest = Min(smallest, Set(kI32, 127));

#pragma GCC unroll 4
      for (int g = 0; g < kGroups; ++g) {
        const Ints multiplier = wide ? significands[g] : multipliers[g];
        const auto both = BitCast(kI16, Or(multiplier, hn::ShiftLeft<16>(multiplier)));
        Ints group_squares = zero;
#pragma GCC unroll 8
        for (int i = 0; i < kPairs; ++i) {
          const Ints pair =
              BitCast(kI32, BitCast(kI16, DoubledPair(words[2 * g + i / 4], i % 4)) * both);
          Store(pair, kI32, step.pairs[g * kPairs + i]);
          group_squares = DotPairs(group_squares, pair, pair);
        }
        const Ints quantum = (wide ? exponents[g] : smallest) + to_quantum;
        if (wide || g == 0) {
          Store(PowersOfTwo(quantum, 0), kDouble, step.quanta[g]);
          Store(PowersOfTwo(quantum, 1), kDouble, step.quanta[g] + kLanes / 2);
        }
        // Tiny scales are overrated and huge ones overflow, so this stays an upper bound.
        const Ints power = Min(Max(quantum, Set(kI32, -60)), Set(kI32, 127)) + Set(kI32, 127);
        const Floats unit = BitCast(kFloat, hn::ShiftLeft<23>(power));
        norm_squared = MulAdd(ConvertTo(kFloat, group_squares) * unit, unit, norm_squared);
      }
    }
    lowest = lowest + to_quantum;
    panel.lowest_quantum = GetLane(MinOfLanes(kI32, lowest));
    panel.highest_exponent = GetLane(MaxOfLanes(kI32, highest));
    panel.largest_norm = std::sqrt(GetLane(MaxOfLanes(kFloat, norm_squared))) * 1.001;

    int32_t* quantum = quantum_.data() + first_row;
    StoreU(Min(LoadU(kI32, quantum), lowest), kI32, quantum);
    const Ints nan_bits = VecFromMask(kI32, any_nan == Set(kI32, E4m3 ? 0x7F : 0xFF));
    norm_squared = Or(norm_squared, BitCast(kFloat, nan_bits));
    for (int half = 0; half < 2; ++half) {
      double* total = norm_squared_.data() + first_row + half * kLanes / 2;
      StoreU(LoadU(kDouble, total) + Widen(norm_squared, half), kDouble, total);
    }
  }

  BlockFormat format_;
  Stager codes_;
  Stager scales_;
  int steps_ = 0;
  std::vector<double> norm_squared_;
  std::vector<int32_t> quantum_;
};

}  // namespace fpemu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif  // FPEMU_HAS_SIMD

#endif  // the guard
