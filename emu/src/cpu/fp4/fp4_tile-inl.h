// Runs the steps of one chunk of FP4 on one tile of outputs. kernel.h defines chunk, tile, panel,
// lead, grid and quantum; fp4_pack-inl.h defines duos, and narrow, medium and wide steps.
#if defined(FPEMU_CPU_FP4_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FPEMU_CPU_FP4_TILE_INL_H
#undef FPEMU_CPU_FP4_TILE_INL_H
#else
#define FPEMU_CPU_FP4_TILE_INL_H
#endif

#include <limits>

#include "cpu/fp4/fp4_pack-inl.h"

#if FPEMU_HAS_SIMD
HWY_BEFORE_NAMESPACE();
namespace fpemu::cpu::HWY_NAMESPACE {

inline constexpr int kTileRows = 4;
inline constexpr int kTilePanels = 2;
inline constexpr int kTileColumns = kTilePanels * kLanes;
inline constexpr int kVectors = kTileRows * kTilePanels;

// Four rows of a panel of A against two panels of B. Vector v holds the outputs of row v / 2
// against panel v % 2: vectors 0 and 1 are the first row, 2 and 3 the second, and so on.
//
// `Duos` is the number of duos that are scaled separately. It is 1 where both operands have one
// scale per 32 elements, since a step's two duos then share their scales and are added first.
template <int Duos>
class Fp4Tile {
 public:
  Fp4Tile(const Fp4Panel& a, int first_lane, const Fp4Panel* b, int steps, int64_t stride)
      : a_(a), b_(b), first_lane_(first_lane), steps_(steps), stride_(stride) {}

  // Algorithm G where aligning drops no bits: each step adds its exact sum to C and cuts the result
  // to f32. The thread must round toward zero.
  HWY_NOINLINE void CutSteps(float* HWY_RESTRICT sums) const {
    const unsigned narrow = narrow_steps();
    Floats quanta[kVectors];
    if (narrow != 0) Quanta(quanta);
    Floats c[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) c[v] = Load(kFloat, sums + Offset(v));
    for (int s = 0; s < steps_; ++s) {
      if ((narrow >> s & 1) == 0) {
        StepInDoubles(s, [&](int v, Doubles lower, Doubles upper) HWY_ATTR {
          c[v] = Narrow(Widen(c[v], 0) + lower, Widen(c[v], 1) + upper);
        });
        continue;
      }
      Ints step[kVectors];
#pragma GCC unroll 8
      for (Ints& lanes : step) lanes = Zero(kI32);
      AddNarrowStep(s, step);
      // The product is exact, so it does not matter whether this is fused.
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) c[v] = MulAdd(ConvertTo(kFloat, step[v]), quanta[v], c[v]);
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) Store(c[v], kFloat, sums + Offset(v));
  }

  // For the exact sum: adds every step to `totals` in doubles. Certify's error bound relies on a
  // product going through at most kGroups additions for each step.
  HWY_NOINLINE void AddSteps(double* HWY_RESTRICT totals) const {
    const auto add = [&](int v, Doubles lower, Doubles upper) HWY_ATTR {
      double* total = totals + Offset(v);
      Store(Load(kDouble, total) + lower, kDouble, total);
      Store(Load(kDouble, total + kLanes / 2) + upper, kDouble, total + kLanes / 2);
    };
    const unsigned narrow = narrow_steps();
    for (int s = 0; s < steps_; ++s) {
      if ((narrow >> s & 1) == 0) StepInDoubles(s, add);
    }
    if (narrow == 0) return;
    Ints sums[kVectors];
#pragma GCC unroll 8
    for (Ints& lanes : sums) lanes = Zero(kI32);
    for (int s = 0; s < steps_; ++s) {
      if ((narrow >> s & 1) != 0) AddNarrowStep(s, sums);
    }
    Floats quanta[kVectors];
    Quanta(quanta);
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      add(v, Widen(sums[v], 0) * Widen(quanta[v], 0), Widen(sums[v], 1) * Widen(quanta[v], 1));
    }
  }

  // AddSteps for scales that lie far apart. This also adds the magnitude of each term to `sizes`.
  HWY_NOINLINE void AddTerms(double* HWY_RESTRICT totals, double* HWY_RESTRICT sizes) const {
    Ints duos[kChunkSteps][Duos][kVectors];
    for (int s = 0; s < steps_; ++s) {
      for (int d = 0; d < Duos; ++d) DuoSums<kDuos / Duos>(s, d, duos[s][d]);
    }
    for (int v = 0; v < kVectors; ++v) {
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const int64_t offset = Offset(v) + half * kLanes / 2;
        Doubles total = Load(kDouble, totals + offset);
        Doubles size = Load(kDouble, sizes + offset);
        for (int i = 0; i < steps_ * Duos; ++i) {
          const int s = i / Duos;
          const int d = i % Duos;
          const Doubles low = Term(duos[s][d][v], s, d, v, half);
          const Doubles high = Term(duos[s][d][v], s, d + kDuos, v, half);
          total = total + (low + high);
          size = size + (Abs(low) + Abs(high));
        }
        Store(total, kDouble, totals + offset);
        Store(size, kDouble, sizes + offset);
      }
    }
  }

  // CutSteps for the long steps of 96 elements. Three packed steps of 64 make two long steps: the
  // first takes groups 0 and 1 of the middle packed step, and the second takes groups 2 and 3.
  HWY_NOINLINE void CutLongSteps(float* HWY_RESTRICT sums) const {
    Floats c[kVectors];
    for (int v = 0; v < kVectors; ++v) c[v] = Load(kFloat, sums + Offset(v));
    for (int s = 0; s < steps_; s += 3) {
      Doubles totals[2][kVectors][2];
      for (int i = 0; i < 2; ++i) {
        const auto start = [&](int v, Doubles lower, Doubles upper) HWY_ATTR {
          totals[i][v][0] = lower;
          totals[i][v][1] = upper;
        };
        if (s + 2 * i < steps_) {
          StepInDoubles(s + 2 * i, start);
        } else {
          for (int v = 0; v < kVectors; ++v) start(v, Zero(kDouble), Zero(kDouble));
        }
      }
      for (int d = 0; d < Duos && s + 1 < steps_; ++d) {
        Ints duos[kVectors];
        DuoSums<kDuos / Duos>(s + 1, d, duos);
        for (int v = 0; v < kVectors; ++v) {
#pragma GCC unroll 4
          for (int j = 0; j < 4; ++j) {
            Doubles& total = totals[j / 2][v][j % 2];
            total = total + Term(duos[v], s + 1, d + j / 2 * kDuos, v, j % 2);
          }
        }
      }
      for (int v = 0; v < kVectors; ++v) {
        for (const auto& total : totals)
          c[v] = Narrow(Widen(c[v], 0) + total[v][0], Widen(c[v], 1) + total[v][1]);
      }
    }
    for (int v = 0; v < kVectors; ++v) Store(c[v], kFloat, sums + Offset(v));
  }

  // Algorithm G in full, in steps of `Groups` groups. Doubles hold every intermediate exactly.
  template <int Groups>
  HWY_NOINLINE void AlignSteps(const Datapath& datapath, float* HWY_RESTRICT sums) const {
    // A sum that has overflowed stays as it is.
    bool overflowed = true;
    for (int v = 0; v < kVectors; ++v)
      overflowed &= AllFalse(kFloat, IsFinite(Load(kFloat, sums + Offset(v))));
    if (overflowed) return;
    Doubles totals[kVectors][2];
    for (int i = 0; i < 2 * kVectors; ++i)
      totals[i / 2][i % 2] = Widen(Load(kFloat, sums + Offset(i / 2)), i % 2);
    // A long step spans two packed steps, so the sums of packed step s are kept in duos[s % 2].
    Ints duos[2][kDuos][kVectors];
    int summed = 0;
    for (int first = 0; first < steps_ * kGroups; first += Groups) {
      const int end =
          Groups == kGroups ? first + Groups : std::min(first + Groups, steps_ * kGroups);
      for (; summed * kGroups < end; ++summed) {
        for (int d = 0; d < kDuos; ++d) DuoSums<1>(summed, d, duos[summed % 2][d]);
      }
      for (int v = 0; v < kVectors; ++v) {
        const Ints lead = Lead(datapath, first, end, v);
#pragma GCC unroll 2
        for (int half = 0; half < 2; ++half) {
          const Doubles c = totals[v][half];
          const Doubles c_lead =
              IfThenZeroElse(c == Zero(kDouble), Max(Binade(c), Set(kDouble, 0x1p-126)));
          const Doubles to_grid = Inverse(Max(PowersOfTwo(lead, half), c_lead), datapath.grid_bits);
          Doubles sum = Trunc(c * to_grid);
#pragma GCC unroll 4
          for (int i = 0; i < end - first; ++i) {
            const int s = Groups == kGroups ? first / kGroups : (first + i) / kGroups;
            const int g = Groups == kGroups ? i : (first + i) % kGroups;
            sum = sum + Trunc(Term(duos[s % 2][g % kDuos][v], s, g, v, half) * to_grid);
          }
          const Doubles result = CutToF32(sum * Inverse(to_grid, 0));
          totals[v][half] = IfThenElse(Abs(c) < Set(kDouble, 0x1p128), result, c);
        }
      }
    }
    for (int v = 0; v < kVectors; ++v)
      Store(Narrow(totals[v][0], totals[v][1]), kFloat, sums + Offset(v));
  }

 private:
  int64_t Offset(int v) const { return v / 2 * stride_ + v % 2 * kLanes; }
  unsigned narrow_steps() const {
    return a_.narrow_steps & b_[0].narrow_steps & b_[1].narrow_steps;
  }
  unsigned medium_steps() const {
    return a_.medium_steps & b_[0].medium_steps & b_[1].medium_steps;
  }

  // ConvertSum (step.h) for an f32 accumulator.
  static HWY_INLINE Doubles CutToF32(Doubles sum) {
    const Doubles subnormal =
        Trunc(sum * Set(kDouble, 0x1p149)) * Set(kDouble, 0x1p-149) + Zero(kDouble);
    const Doubles infinite = CopySign(Set(kDouble, std::numeric_limits<double>::infinity()), sum);
    return IfThenElse(
        Abs(sum) < Set(kDouble, 0x1p-126), subnormal,
        IfThenElse(Abs(sum) < Set(kDouble, 0x1p128), And(sum, FractionMask(23)), infinite));
  }

  HWY_INLINE void Quanta(Floats* quanta) const {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v)
      quanta[v] = Set(kFloat, a_.quanta[first_lane_ + v / 2]) * Load(kFloat, b_[v % 2].quanta);
  }

  // The sums of products of `Count` duos together.
  template <int Count>
  HWY_INLINE void DuoSums(int s, int duo, Ints* results) const {
    DuoSum sums[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      const auto* offsets = b_[v % 2].steps[s].offsets;
      Shorts start = BitCast(kI16, Load(kI32, offsets[duo]));
      if (Count == 2) start = start + BitCast(kI16, Load(kI32, offsets[1]));
      sums[v].Start(BitCast(kI32, start));
    }
    const int32_t* a = a_.steps[s].words[duo * kDuoWords] + first_lane_;
    const int32_t* b0 = b_[0].steps[s].words[duo * kDuoWords];
    const int32_t* b1 = b_[1].steps[s].words[duo * kDuoWords];
    const auto add = [&](int i, bool odd) HWY_ATTR {
      const Ints left = Load(kI32, b0 + i * kLanes);
      const Ints right = Load(kI32, b1 + i * kLanes);
#pragma GCC unroll 4
      for (int r = 0; r < kTileRows; ++r) {
        const Ints word = Set(kI32, a[i * kLanes + r]);
        sums[2 * r].Add(odd, word, left);
        sums[2 * r + 1].Add(odd, word, right);
      }
    };
#pragma GCC unroll 8
    for (int i = 0; i < Count * kDuoWords; i += 2) {
      add(i, false);
      add(i + 1, true);
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) results[v] = sums[v].Result();
  }

  // Adds the sums of step s to `sums`, in units of A's quantum times B's quantum.
  HWY_INLINE void AddNarrowStep(int s, Ints* sums) const {
#pragma GCC unroll 2
    for (int d = 0; d < Duos; ++d) {
      Ints duos[kVectors];
      DuoSums<kDuos / Duos>(s, d, duos);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const Shorts multipliers =
            BitCast(kI16, Set(kI32, a_.steps[s].multipliers[d][first_lane_ + v / 2])) *
            BitCast(kI16, Load(kI32, b_[v % 2].steps[s].multipliers[d]));
        sums[v] = sums[v] + DotPairs(duos[v], BitCast(kI32, multipliers));
      }
    }
  }

  // The sum of a medium step, in the same units. A's multipliers are split into two digits, so that
  // each digit times a multiplier of B fits in 16 bits.
  HWY_INLINE Ints MediumSum(const Ints (*duos)[kVectors], int s, int v) const {
    Ints low = Zero(kI32);
    Ints high = Zero(kI32);
#pragma GCC unroll 2
    for (int d = 0; d < Duos; ++d) {
      const Shorts x = BitCast(kI16, Set(kI32, a_.steps[s].multipliers[d][first_lane_ + v / 2]));
      const Shorts y = BitCast(kI16, Load(kI32, b_[v % 2].steps[s].multipliers[d]));
      low = low + DotPairs(duos[d][v], BitCast(kI32, And(x, Set(kI16, (1 << kDigitBits) - 1)) * y));
      high = high + DotPairs(duos[d][v], BitCast(kI32, hn::ShiftRight<kDigitBits>(x) * y));
    }
    return hn::ShiftLeft<kDigitBits>(high) + low;
  }

  // The scaled sum of group g, from the duo that holds it.
  HWY_INLINE Doubles Term(Ints duo, int s, int g, int v, int half) const {
    return Widen(g < kDuos ? LowHalves(duo) : HighHalves(duo), half) *
           Load(kDouble, b_[v % 2].details[s].units[g] + half * kLanes / 2) *
           Set(kDouble, a_.details[s].units[g][first_lane_ + v / 2]);
  }

  // Calls use(v, lower, upper) with the two halves of each vector's step sum.
  template <typename Use>
  HWY_INLINE void StepInDoubles(int s, const Use& use) const {
    Ints duos[Duos][kVectors];
#pragma GCC unroll 2
    for (int d = 0; d < Duos; ++d) DuoSums<kDuos / Duos>(s, d, duos[d]);
    if ((medium_steps() >> s & 1) != 0) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const Ints sum = MediumSum(duos, s, v);
        const auto scaled = [&](int half) HWY_ATTR {
          return Widen(sum, half) * Load(kDouble, b_[v % 2].double_quanta + half * kLanes / 2) *
                 Set(kDouble, a_.double_quanta[first_lane_ + v / 2]);
        };
        use(v, scaled(0), scaled(1));
      }
      return;
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      const auto sum = [&](int half) HWY_ATTR {
        const auto both = [&](int d) HWY_ATTR {
          return Term(duos[d][v], s, d, v, half) + Term(duos[d][v], s, d + kDuos, v, half);
        };
        return Duos == 1 ? both(0) : both(0) + both(Duos - 1);
      };
      use(v, sum(0), sum(1));
    }
  }

  // The largest nominal exponent among the chunk's groups [first, end) that have a non-zero
  // product, and at least min_exponent. `first` and `end` must be even.
  HWY_INLINE Ints Lead(const Datapath& datapath, int first, int end, int v) const {
    const int lane = first_lane_ + v / 2;
    Ints largest = Set(kI32, datapath.min_exponent);
    for (int s = first / kGroups; s * kGroups < end; ++s) {
      const Fp4Details& a = a_.details[s];
      const Fp4Details& b = b_[v % 2].details[s];
      Shorts lead = Set(kI16, static_cast<int16_t>(datapath.min_exponent));
#pragma GCC unroll 2
      for (int d = 0; d < kDuos; ++d) {
        const Ints products = And(Set(kI32, a.nonzero[d][lane]), Load(kI32, b.nonzero[d]));
        const Shorts nominal = BitCast(kI16, Set(kI32, a.exponents[d][lane])) +
                               BitCast(kI16, Load(kI32, b.exponents[d]));
        lead = IfThenElse(BitCast(kI16, products) == Zero(kI16), lead, Max(lead, nominal));
      }
      if (s * kGroups >= first) largest = Max(largest, LowHalves(BitCast(kI32, lead)));
      if (s * kGroups + kDuos < end) largest = Max(largest, HighHalves(BitCast(kI32, lead)));
    }
    return largest;
  }

  const Fp4Panel& a_;
  const Fp4Panel* b_;
  int first_lane_;
  int steps_;
  int64_t stride_;
};

}  // namespace fpemu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif  // FPEMU_HAS_SIMD

#endif  // the guard
