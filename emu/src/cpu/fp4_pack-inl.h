// Turns FP4 codes and scales into 16-bit integers, a panel and a chunk of K at a time.
#if defined(FPEMU_CPU_FP4_PACK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FPEMU_CPU_FP4_PACK_INL_H
#undef FPEMU_CPU_FP4_PACK_INL_H
#else
#define FPEMU_CPU_FP4_PACK_INL_H
#endif

#include <algorithm>
#include <limits>
#include <vector>

#include "cpu/certify.h"
#include "cpu/fp4_stage-inl.h"

#if FPEMU_HAS_SIMD
HWY_BEFORE_NAMESPACE();
namespace fpemu::cpu::HWY_NAMESPACE {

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

class Fp4Packer {
 public:
  explicit Fp4Packer(const Side& side)
      : format_(side.operand->format),
        stager_(side),
        norm_squared_(RoundUp(side.rows.count, kColumnMultiple)),
        quantum_(norm_squared_.size(), kNoQuantum) {}

  void Select(Range elements) { stager_.Select(elements); }

  void Pack(int64_t first_row, Fp4Panel& panel) {
    StagedChunk chunk;
    stager_.Stage(first_row, chunk);
    if (format_ == kNvfp4) return Convert<true, 16>(chunk, first_row, panel);
    if (format_ == kMxfp4) return Convert<false, 32>(chunk, first_row, panel);
    Convert<false, 16>(chunk, first_row, panel);
  }

  int steps() const { return stager_.steps(); }
  // Over everything packed so far. A NaN scale shows only here.
  RowSizes sizes() const { return {norm_squared_.data(), quantum_.data()}; }

 private:
  // Twice the values of the elements j and j + 4 of eight.
  static HWY_INLINE Ints DoubledPair(Ints word, int j) {
    const auto offset =
        BitCast(kI16, DoubledPlus12(And(ShiftRightSame(word, 4 * j), Set(kI32, 0x000F000F))));
    return BitCast(kI32, offset - Set(kI16, 0x0C0C));
  }

  template <bool E4m3, int BlockSize>
  void Convert(const StagedChunk& chunk, int64_t first_row, Fp4Panel& panel) {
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
    for (int s = 0; s < steps(); ++s) {
      stager_.Prefetch(first_row + kLanes, s);
      Fp4Step& step = panel.steps[s];
      Ints words[2 * kGroups];
      chunk.LoadCodes(s, words);
      const Ints bytes = chunk.Scales<BlockSize>(s);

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
  Fp4Stager stager_;
  std::vector<double> norm_squared_;
  std::vector<int32_t> quantum_;
};

}  // namespace fpemu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif  // FPEMU_HAS_SIMD

#endif  // the guard
