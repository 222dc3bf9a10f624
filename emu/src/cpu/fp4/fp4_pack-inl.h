// Turns FP4 codes and scales into bytes for the processor's integer dot products, one panel at a
// time. A panel is a chunk of K for kLanes rows, one row in each lane (kernel.h).
#if defined(FPEMU_CPU_FP4_PACK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FPEMU_CPU_FP4_PACK_INL_H
#undef FPEMU_CPU_FP4_PACK_INL_H
#else
#define FPEMU_CPU_FP4_PACK_INL_H
#endif

#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/certify.h"
#include "cpu/fp4/fp4_stage-inl.h"

#if FPEMU_HAS_SIMD
HWY_BEFORE_NAMESPACE();
namespace fpemu::cpu::HWY_NAMESPACE {

// Doubled, an E2M1 value is an integer in [-12, 12], so the sum of a group's 16 products fits in 16
// bits, and a 32-bit lane has room for two groups. Such a pair is a duo. A step of 64 elements has
// two duos:
//            low half of the lane        high half of the lane
//   duo 0    group 0 (elements 0-15)     group 2 (elements 32-47)
//   duo 1    group 1 (elements 16-31)    group 3 (elements 48-63)
// With one scale per 32 elements, both duos therefore have the same pair of scales.
inline constexpr int kDuos = kGroups / 2;
inline constexpr int kDuoWords = 2 * kGroupSize / 4;

// Adds up the products of a duo. A word is 32 bits and holds four elements, one in each byte. VNNI
// sums all four bytes, so there even words hold four elements of the low group and odd words four
// of the high group. On other targets each word holds two elements of each group.
class DuoSum {
 public:
  // An implicit constructor would not be compiled for the target.
  HWY_INLINE DuoSum() { Start(Zero(kI32)); }

  HWY_INLINE void Start(Ints sums) {
    low_ = sums;
    high_ = HighHalves(sums);
  }

  HWY_INLINE void Add(bool odd, Ints unsigned_word, Ints signed_word) {
    if (FPEMU_VNNI) {
      Ints& sum = odd ? high_ : low_;
      sum = DotQuads(sum, unsigned_word, signed_word);
    } else {
      low_ = BitCast(kI32, Chained(BitCast(kI16, low_) + DotBytePairs(unsigned_word, signed_word)));
    }
  }

  HWY_INLINE Ints Result() const { return FPEMU_VNNI ? JoinHalves(low_, high_) : low_; }

 private:
  Ints low_;
  Ints high_;
};

inline constexpr int kDigitBits = 5;

// One step of one panel.
struct Fp4Step {
  // The doubled elements. The dot-product instructions want one operand unsigned, so 12 is added to
  // each element of A.
  HWY_ALIGN int32_t words[kDuos * kDuoWords][kLanes];
  HWY_ALIGN int32_t offsets[kDuos][kLanes];      // -12 * each group's sum; B's cancel the 12
  HWY_ALIGN int32_t multipliers[kDuos][kLanes];  // the scales, in quanta of their row
};

// The data of a step that only the slower methods of Fp4Tile read.
struct Fp4Details {
  HWY_ALIGN double units[kGroups][kLanes];     // half of each scale
  HWY_ALIGN int32_t exponents[kDuos][kLanes];  // of the scales
  HWY_ALIGN int32_t nonzero[kDuos][kLanes];    // a bit for each element; none if the scale is zero
};

// A chunk of kLanes rows. A row's quantum is a power of two that divides all its factors in the
// chunk. Groups of zeros are left out of the quanta, exponents and norms, whatever their scales.
struct Fp4Panel {
  Fp4Step steps[kChunkSteps];
  Fp4Details details[kChunkSteps];
  HWY_ALIGN float quanta[kLanes];  // powers of two
  HWY_ALIGN double double_quanta[kLanes];
  // The spread of a step's scales decides how cheaply the step can be summed. Bit s is for step s.
  //   narrow  the product of two multipliers fits in 16 bits, and the step's sum in an f32
  //   medium  a multiplier fits in two digits of kDigitBits, and the step's sum in an int32
  //   wide    any other step, which is summed in doubles
  // In narrow and medium steps, the product of two quanta is also a normal f32.
  unsigned narrow_steps;
  unsigned medium_steps;  // includes the narrow steps
  int lowest_quantum;     // as an exponent
  int highest_exponent;
  double largest_norm;  // of a row within the chunk
};

class Fp4Packer {
 public:
  enum class Role : uint8_t { kA, kB };

  Fp4Packer(const Side& side, Role role)
      : operand_(*side.operand),
        format_(side.operand->format),
        role_(role),
        stager_(side),
        norm_squared_(RoundUp(side.rows.count, kColumnMultiple)),
        quantum_(norm_squared_.size(), kNoQuantum) {}

  void Select(Range elements) { runs_ = {operand_, elements}; }

  // Leaves the panel's codes in `chunk`.
  void Pack(int64_t first_row, StagedChunk& chunk, Fp4Panel& panel) {
    stager_.Stage(runs_, first_row, chunk);
    if (format_ == kNvfp4) return Convert<true, 16>(chunk, first_row, panel);
    if (format_ == kMxfp4) return Convert<false, 32>(chunk, first_row, panel);
    Convert<false, 16>(chunk, first_row, panel);
  }

  int steps() const { return runs_.steps; }
  // Each row's norm and quantum over all chunks packed so far. A NaN scale shows only in the norm.
  RowSizes sizes() const { return {norm_squared_.data(), quantum_.data()}; }

 private:
  static constexpr int kLargestNarrow = 181;
  static constexpr int kLargestMedium = (1 << (2 * kDigitBits)) - 1;
  static constexpr int kLargestQuantum = 63;  // as an exponent, of either sign

  // Writes a duo's words and offsets. `low` and `high` are its two groups, each as two words of
  // eight codes. Returns each group's sum of squared doubled elements, in its half of the lane.
  HWY_INLINE Ints ConvertElements(const Ints* low, const Ints* high, int duo, Fp4Step& step) const {
    const auto twelves = Set(kI8, 12);
    const auto shift = Set(kI8, role_ == Role::kA ? 12 : 0);
    DuoSum sums;
    DuoSum squares;

#pragma GCC unroll 8
    for (int i = 0; i < kDuoWords; ++i) {
      const bool odd = i % 2 == 1;
      const Ints x = low[i / 4];
      const Ints y = high[i / 4];
      const Ints even_word = FPEMU_VNNI ? x : JoinHalves(x, y);
      const Ints odd_word = FPEMU_VNNI ? y : JoinHalves(HighHalves(x), HighHalves(y));
      const Ints codes =
          And(ShiftRightSame(odd ? odd_word : even_word, i / 2 % 2 * 4), Set(kI32, 0x0F0F0F0F));
      const auto doubled = BitCast(kI8, DoubledPlus12(codes)) - twelves;
      Store(BitCast(kI32, doubled + shift), kI32, step.words[duo * kDuoWords + i]);
      sums.Add(odd, BitCast(kI32, twelves), BitCast(kI32, doubled));
      squares.Add(odd, BitCast(kI32, Abs(doubled)), BitCast(kI32, Abs(doubled)));
    }
    Store(BitCast(kI32, Neg(BitCast(kI16, sums.Result()))), kI32, step.offsets[duo]);
    return squares.Result();
  }

  // In the low half, a bit for each element of a group that is not zero.
  static HWY_INLINE Ints NonzeroBits(const Ints* codes) {
    const Ints sevens = Set(kI32, 0x77777777);
    const auto carries = [&](Ints word) HWY_ATTR {
      return BitCast(kU32, AndNot(sevens, And(word, sevens) + sevens));
    };
    const auto bits = Or(carries(codes[0]), hn::ShiftRight<1>(carries(codes[1])));
    return BitCast(kI32, Or(bits, hn::ShiftRight<18>(bits)));
  }

  // The scales as f32: significand * 2^(exponent - 3) for E4M3, and 2^exponent for E8M0. A NaN
  // scale becomes finite.
  template <bool E4m3>
  static HWY_INLINE Floats ScaleValues(Ints significands, Ints exponents) {
    const Ints field = E4m3 ? exponents + Set(kI32, 124) : exponents + Set(kI32, 127);
    if (E4m3) return ConvertTo(kFloat, significands) * BitCast(kFloat, hn::ShiftLeft<23>(field));
    return BitCast(kFloat, Max(hn::ShiftLeft<23>(Min(field, Set(kI32, 254))), Set(kI32, 1 << 22)));
  }

  template <bool E4m3, int BlockSize>
  void Convert(const StagedChunk& chunk, int64_t first_row, Fp4Panel& panel) {
    const Shorts all_ones = Set(kI16, E4m3 ? 0x7F : 0xFF);
    const Shorts none = Set(kI16, kNoQuantum);
    const Shorts zero = Zero(kI16);
    Shorts lowest = none;
    Shorts highest = Neg(none);
    Shorts highest_code = zero;
    Doubles norm_squared[2] = {Zero(kDouble), Zero(kDouble)};
    Ints squares[kChunkSteps][kDuos];
    for (int s = 0; s < steps(); ++s) {
      stager_.Prefetch(runs_, first_row + kLanes, s);
      Fp4Step& step = panel.steps[s];
      Fp4Details& details = panel.details[s];
      Ints words[2 * kGroups];
      chunk.LoadCodes(s, words);
      const Ints bytes = chunk.Scales<BlockSize>(s);
#pragma GCC unroll 2
      for (int d = 0; d < kDuos; ++d) {
        const Ints* low = words + 2 * d;
        const Ints* high = words + 2 * (d + kDuos);
        squares[s][d] = ConvertElements(low, high, d, step);
        const Ints spread = BlockSize == 16
                                ? ShiftRightSame(bytes, 8 * d)
                                : Or(bytes, hn::ShiftLeft<8>(And(bytes, Set(kI32, ~0xFF))));
        const Shorts code = And(BitCast(kI16, spread), all_ones);
        highest_code = Max(highest_code, code);
        const Shorts field = Max(hn::ShiftRight<3>(code), Set(kI16, 1));
        const Shorts exponent = E4m3 ? field - Set(kI16, 7) : code - Set(kI16, 127);
        const Shorts significand =
            E4m3 ? code + Set(kI16, 8) - hn::ShiftLeft<3>(field) : Set(kI16, 1);
        const Shorts nonzero = IfThenZeroElse(
            significand == zero, BitCast(kI16, JoinHalves(NonzeroBits(low), NonzeroBits(high))));
        lowest = Min(lowest, IfThenElse(nonzero == zero, none, exponent));
        highest = Max(highest, IfThenElse(nonzero == zero, Neg(none), exponent));
        Store(BitCast(kI32, exponent), kI32, details.exponents[d]);
        Store(BitCast(kI32, nonzero), kI32, details.nonzero[d]);
        Store(BitCast(kI32, significand), kI32, step.multipliers[d]);
#pragma GCC unroll 2
        for (int g = d; g < kGroups; g += kDuos) {
          const auto part = [&](auto duo) HWY_ATTR {
            return g == d ? LowHalves(BitCast(kI32, duo)) : HighHalves(BitCast(kI32, duo));
          };
          const Floats scale = ScaleValues<E4m3>(part(significand), part(exponent));
#pragma GCC unroll 2
          for (int half = 0; half < 2; ++half) {
            const Doubles unit = Widen(scale, half) * Set(kDouble, 0.5);
            Store(unit, kDouble, details.units[g] + half * kLanes / 2);
            norm_squared[half] =
                MulAdd(Widen(part(squares[s][d]), half) * unit, unit, norm_squared[half]);
          }
        }
      }
    }

    const auto lanes = [](Shorts duo, bool most) HWY_ATTR {
      const Ints low = LowHalves(BitCast(kI32, duo));
      const Ints high = HighHalves(BitCast(kI32, duo));
      return most ? Max(low, high) : Min(low, high);
    };
    const Ints smallest = lanes(lowest, false);
    // Doubling the elements costs one bit, and an E4M3 scale has three fraction bits.
    const Ints quanta = smallest + Set(kI32, E4m3 ? -4 : -1);
    SetMultipliers(smallest, quanta, squares, panel);
    panel.lowest_quantum = GetLane(MinOfLanes(kI32, quanta));
    panel.highest_exponent = GetLane(MaxOfLanes(kI32, lanes(highest, true)));
    panel.largest_norm =
        std::sqrt(GetLane(MaxOfLanes(kDouble, Max(norm_squared[0], norm_squared[1])))) * 1.001;

    int32_t* quantum = quantum_.data() + first_row;
    StoreU(Min(LoadU(kI32, quantum), quanta), kI32, quantum);
    const Floats nans = BitCast(kFloat, lanes(VecFromMask(kI16, highest_code == all_ones), false));
    for (int half = 0; half < 2; ++half) {
      double* total = norm_squared_.data() + first_row + half * kLanes / 2;
      StoreU(LoadU(kDouble, total) + norm_squared[half] + Widen(nans, half), kDouble, total);
    }
  }

  // Convert leaves each scale's significand in `multipliers`. This shifts it left by the distance
  // to the row's `smallest` exponent, and then classes each step as narrow, medium or wide.
  HWY_INLINE void SetMultipliers(Ints smallest, Ints quanta, const Ints (*squares)[kDuos],
                                 Fp4Panel& panel) const {
    const auto power = [](Shorts shift) HWY_ATTR {
      HWY_ALIGN static constexpr uint8_t kPowers[16] = {1, 2, 4, 8, 16, 32, 64, 128};
      return And(BitCast(kI16, TableLookupBytes(LoadDup128(kU8, kPowers), BitCast(kU8, shift))),
                 Set(kI16, 0xFF));
    };
    const Ints usable = IfThenElseZero(smallest < Set(kI32, kNoQuantum), quanta);
    panel.narrow_steps = panel.medium_steps = 0;
    if (!AllFalse(kI32, Abs(usable) > Set(kI32, kLargestQuantum))) return;
    Store(BitCast(kFloat, hn::ShiftLeft<23>(usable + Set(kI32, 127))), kFloat, panel.quanta);
    for (int half = 0; half < 2; ++half)
      Store(PowersOfTwo(usable, half), kDouble, panel.double_quanta + half * kLanes / 2);
    const Shorts base = BitCast(kI16, JoinHalves(smallest, smallest));
    for (int s = 0; s < steps(); ++s) {
      const Fp4Details& details = panel.details[s];
      Shorts largest = Zero(kI16);
      Ints norm_squared = Zero(kI32);
      Ints coarse_norm_squared = Zero(kI32);  // with the multipliers in eighths, rounded up
#pragma GCC unroll 2
      for (int d = 0; d < kDuos; ++d) {
        const auto load = [&](const int32_t(*duos)[kLanes])
                              HWY_ATTR { return BitCast(kI16, Load(kI32, duos[d])); };
        // The shift is clamped, which is harmless. Only a group of zeros lies below `base`, and its
        // multiplier does not matter. A non-zero group that reaches the upper limit makes the step
        // wide, and wide steps use no multipliers.
        const Shorts shift =
            Min(Max(load(details.exponents) - base, Zero(kI16)), Set(kI16, 2 * kDigitBits));
        const Shorts part = hn::ShiftRight<1>(shift);
        const Shorts multiplier =
            load(panel.steps[s].multipliers) * power(part) * power(shift - part);
        Store(BitCast(kI32, multiplier), kI32, panel.steps[s].multipliers[d]);
        const Shorts live = IfThenZeroElse(load(details.nonzero) == Zero(kI16), multiplier);
        largest = Max(largest, live);
        norm_squared = norm_squared + DotPairs(squares[s][d], BitCast(kI32, live * live));
        const Shorts coarse = hn::ShiftRight<3>(live + Set(kI16, 7));
        coarse_norm_squared =
            coarse_norm_squared + DotPairs(squares[s][d], BitCast(kI32, coarse * coarse));
      }
      // By the Cauchy-Schwarz inequality, a step's sum is at most the larger of the two rows'
      // squared norms, so each operand can be checked alone.
      const bool medium = AllFalse(kI16, largest > Set(kI16, kLargestMedium)) &&
                          AllTrue(kI32, coarse_norm_squared < Set(kI32, 1 << 25));
      const bool narrow = medium && AllFalse(kI16, largest > Set(kI16, kLargestNarrow)) &&
                          AllFalse(kI32, norm_squared > Set(kI32, 1 << 24));
      panel.medium_steps |= (medium ? 1U : 0U) << s;
      panel.narrow_steps |= (narrow ? 1U : 0U) << s;
    }
  }

  const Operand& operand_;
  BlockFormat format_;
  Role role_;
  Fp4Stager stager_;
  ChunkRuns runs_;
  std::vector<double> norm_squared_;
  std::vector<int32_t> quantum_;
};

}  // namespace fpemu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif  // FPEMU_HAS_SIMD

#endif  // the guard
