// One step of the algorithms T, H, R, R8, W, X4 and X8 on a tile of outputs.
//
// A first pass finds the lead, the step's largest exponent, with 16-bit additions and maxima. A
// second pass forms each product in f32, where it is exact, scales it so that the last bit kept
// (the grid) is worth 1, and drops the lower bits by converting to int32. This is exact only while
// the exponents stay clear of the ends of f32's range. So a tile tracks its lowest and highest
// leads, and outputs outside the range of aligning.h are given up.
#if defined(FPEMU_CPU_ALIGNED_STEP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FPEMU_CPU_ALIGNED_STEP_INL_H
#undef FPEMU_CPU_ALIGNED_STEP_INL_H
#else
#define FPEMU_CPU_ALIGNED_STEP_INL_H
#endif

#include <limits>

#include "cpu/aligning.h"
#include "cpu/packing/float_pack.h"
#include "cpu/simd-inl.h"

#if FPEMU_HAS_SIMD
HWY_BEFORE_NAMESPACE();
namespace fpemu::cpu::HWY_NAMESPACE {

inline constexpr int kChunk = 256;
inline constexpr int kTileRows = kLanes == 16 ? 4 : 2;
inline constexpr int kTilePanels = 2;
inline constexpr int kVectors = kTileRows * kTilePanels;

struct FloatPanel {
  HWY_ALIGN float values[kChunk][kLanes];
  HWY_ALIGN int32_t tags[kChunk / 2][kLanes];  // elements 2i and 2i + 1, 16 bits each
};

// A few rows of A against two panels of B. Vector v holds the outputs of row v / 2 against panel
// v % 2: vectors 0 and 1 are the first row, 2 and 3 the second.
class AlignedTile {
 public:
  HWY_INLINE AlignedTile(const Datapath& datapath, const FloatPanel& a, int first_lane,
                         const FloatPanel* b)
      : datapath_(datapath), a_(a), first_lane_(first_lane), b_(b) {
    for (int v = 0; v < kVectors; ++v) {
      lowest_[v] = Set(kU32, ~0U);
      highest_[v] = Zero(kI32);
    }
  }

  // Algorithm T with either accumulator, finished in doubles under the default rounding.
  HWY_INLINE void WideStep(int k, int count, Floats* c) {
    const bool half_precision = datapath_.accumulator == kF16;
    const Ints idle = Set(kI32, std::max(datapath_.min_exponent, kIdleLead));
    Ints lead[kVectors];
    Floats to_grid[kVectors];
    Leads(k, count, lead);
    Doubles total[kVectors][2];
    for (int v = 0; v < kVectors; ++v) {
      const Ints c_lead = Max(ExponentOf(c[v]), Set(kI32, MinExponent(datapath_.accumulator)));
      const auto no_c = RebindMask(kI32, c[v] == Zero(kFloat));
      lead[v] = Track(v, Max(Max(lead[v], idle), IfThenElse(no_c, idle, c_lead)));
      to_grid[v] = ToGrid(lead[v]);
      for (int half = 0; half < 2; ++half)
        total[v][half] = Widen(CutToInts(c[v] * to_grid[v]), half);
    }
    for (int i = 0; i < count; i += 16) {
      Ints sums[kVectors];
      Sums(k + i, count < 16 ? count : 16, to_grid, sums);
      for (int v = 0; v < kVectors; ++v) {
        for (int half = 0; half < 2; ++half) total[v][half] = total[v][half] + Widen(sums[v], half);
      }
    }
    for (int v = 0; v < kVectors; ++v) {
      const auto finish = [&](int half) HWY_ATTR {
        const Doubles sum =
            total[v][half] * PowersOfTwo(lead[v] - Set(kI32, datapath_.grid_bits), half);
        return half_precision ? RoundToF16(sum) : And(sum, FractionMask(datapath_.result_bits));
      };
      c[v] = Narrow(finish(0), finish(1));
    }
  }

  // Algorithm H. ForEachChunk has reordered the step, so each of H's two halves is contiguous.
  HWY_INLINE void HalvedStep(int k, int count, Floats* c) {
    Floats sum[kVectors];
    for (Floats& lanes : sum) lanes = Zero(kFloat);
    for (int i = 0; i < count; i += count / 2) WideStep(k + i, count / 2, sum);
    for (int v = 0; v < kVectors; ++v) {
      c[v] = c[v] + sum[v];
      if (datapath_.accumulator == kF16)
        c[v] = Narrow(RoundToF16(Widen(c[v], 0)), RoundToF16(Widen(c[v], 1)));
    }
  }

  // Algorithms R and R8. For R8 the panels hold the even products first, then the odd ones.
  HWY_INLINE void RoundedStep(int k, int count, Floats* c) {
    const int sets = datapath_.algorithm == Algorithm::kR8 ? 2 : 1;
    const int grid_bits = datapath_.grid_bits;
    Ints leads[2][kVectors];
    Ints sums[2][kVectors];
    for (int set = 0; set < sets; ++set) {
      Floats to_grid[kVectors];
      Leads(k + set * count / 2, count / sets, leads[set]);
      for (int v = 0; v < kVectors; ++v) {
        leads[set][v] = Max(leads[set][v], Set(kI32, kIdleLead));
        to_grid[v] = ToGrid(leads[set][v]);
      }
      Sums(k + set * count / 2, count / sets, to_grid, sums[set]);
    }
    for (int v = 0; v < kVectors; ++v) {
      const Ints product_lead = Max(leads[0][v], leads[sets - 1][v]);
      Ints products = Zero(kI32);
      for (int set = 0; set < sets; ++set) {
        products = products + (sums[set][v] >> Min(product_lead - leads[set][v], Set(kI32, 31)));
      }
      const Ints lead = Track(v, Max(product_lead, ExponentOf(c[v])));
      Floats joined = c[v];
      if (sets == 2) {
        joined = IfThenZeroElse(
            RebindMask(kFloat, ExponentOf(joined) < lead - Set(kI32, grid_bits + 1)), joined);
      }
      const auto finish = [&](int half) HWY_ATTR {
        const Doubles grid = PowersOfTwo(lead - Set(kI32, grid_bits + 8), half);
        const Doubles sum =
            Floor(Widen(products, half) * PowersOfTwo(product_lead - lead + Set(kI32, 8), half)) +
            Floor(Widen(joined, half) * Inverse(grid, -8)) * Set(kDouble, 256);
        const Doubles last_bit = Max(Binade(sum) * Set(kDouble, 0x1p-31), Set(kDouble, 1));
        return Floor(sum * Inverse(last_bit, 0)) * last_bit * grid + Zero(kDouble);
      };
      c[v] = Narrow(finish(0), finish(1));
    }
  }

  // Algorithms W, X4 and X8. Even the tiniest negative product floors to -1, so it must not
  // underflow to zero. The products are therefore formed in doubles.
  HWY_INLINE void FlooredStep(int first, int count, Floats* c) {
    const int size = FlooredSize(datapath_);
    const Ints grid_bits = Set(kI32, datapath_.grid_bits);
    for (int k = first; k < first + count; k += size) {
      Ints leads[2][kVectors];
      for (int set = 0; set < 2; ++set) Leads(k + set * size / 2, size / 2, leads[set]);
      for (int v = 0; v < kVectors; ++v) {
        const Ints own[2] = {Max(leads[0][v], Set(kI32, kIdleLead)),
                             Max(leads[1][v], Set(kI32, kIdleLead))};
        const Ints lead = Track(v, Max(Max(own[0], own[1]), ExponentOf(c[v]) - Set(kI32, 2)));
        const auto finish = [&](int half) HWY_ATTR {
          const Doubles to_grid = PowersOfTwo(grid_bits - lead, half);
          const Doubles scaled_c = Widen(c[v], half) * to_grid;
          Doubles sum = IfThenZeroElse(Abs(scaled_c) < Set(kDouble, 1), Floor(scaled_c));
          for (int set = 0; set < 2; ++set) {
            const Doubles to_own_grid = PowersOfTwo(grid_bits - own[set], half);
            const Doubles products =
                FlooredProducts(k + set * size / 2, size / 2, v, half, to_own_grid);
            sum = sum + Floor(products * to_grid * Inverse(to_own_grid, 0));
          }
          return sum * Inverse(to_grid, 0) + Zero(kDouble);
        };
        c[v] = Narrow(finish(0), finish(1));
      }
    }
  }

  // `c`, with NaN in each lane where a lead was outside [kLowestLead, kHighestLead].
  HWY_INLINE Floats Proven(int v, Floats c) const {
    const auto tiny = RebindMask(kI32, lowest_[v] < Set(kU32, kLowestLead + 2 * kExponentBias));
    const auto unproven = Or(tiny, highest_[v] > Set(kI32, kHighestLead));
    return Or(c, BitCast(kFloat, VecFromMask(kI32, unproven)));
  }

 private:
  static HWY_INLINE Ints ExponentOf(Floats v) {
    return BitCast(kI32, hn::ShiftRight<23>(BitCast(kU32, Abs(v)))) - Set(kI32, 127);
  }

  // To nearest even, and never -0.
  static HWY_INLINE Doubles RoundToF16(Doubles v) {
    const Doubles shifter = Max(Binade(v), Set(kDouble, 0x1p-14)) * Set(kDouble, 0x1.8p42);
    const Doubles overflowed = v * Set(kDouble, std::numeric_limits<double>::infinity());
    return IfThenElse(Abs(v) < Set(kDouble, 65520), (v + shifter) - shifter, overflowed);
  }

  HWY_INLINE Ints Track(int v, Ints lead) {
    highest_[v] = Max(highest_[v], lead);
    return lead;
  }

  // 2^(grid_bits - lead), which turns a term into units of the grid.
  HWY_INLINE Floats ToGrid(Ints lead) const {
    return BitCast(kFloat, hn::ShiftLeft<23>(Set(kI32, 127 + datapath_.grid_bits) - lead));
  }

  // For each output, the largest nominal exponent among the non-zero products [k, k + count). If
  // all are zero, the result is far below any real exponent.
  HWY_INLINE void Leads(int k, int count, Ints* lead) {
    Shorts most[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) most[v] = Set(kI16, 2 * kZeroTag);
    for (int i = k / 2; i < (k + count) / 2; ++i) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const Ints x = Set(kI32, a_.tags[i][first_lane_ + v / 2]);
        most[v] = Max(most[v], BitCast(kI16, x) + BitCast(kI16, Load(kI32, b_[v % 2].tags[i])));
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      const Ints both = BitCast(kI32, most[v]);
      const Ints biased = hn::ShiftRight<16>(Max(both, hn::ShiftLeft<16>(both)));
      lowest_[v] = Min(lowest_[v], BitCast(kU32, biased));  // steps of zeros are negative
      lead[v] = biased - Set(kI32, 2 * kExponentBias);
    }
  }

  HWY_INLINE void Sums(int k, int count, const Floats* to_grid, Ints* sums) const {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) sums[v] = Zero(kI32);
    for (int i = k; i < k + count; ++i) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const Floats product =
            Set(kFloat, a_.values[i][first_lane_ + v / 2]) * Load(kFloat, b_[v % 2].values[i]);
        sums[v] = sums[v] + CutToInts(product * to_grid[v]);
      }
    }
  }

  HWY_INLINE Doubles FlooredProducts(int k, int count, int v, int half, Doubles to_grid) const {
    Doubles sum = Zero(kDouble);
    for (int i = k; i < k + count; ++i) {
      const Doubles product = Set(kDouble, a_.values[i][first_lane_ + v / 2]) *
                              Widen(Load(kFloat, b_[v % 2].values[i]), half);
      sum = sum + Floor(product * to_grid);
    }
    return sum;
  }

  const Datapath& datapath_;
  const FloatPanel& a_;
  int first_lane_;
  const FloatPanel* b_;
  hn::Vec<hn::ScalableTag<uint32_t>> lowest_[kVectors];
  Ints highest_[kVectors];
};

}  // namespace fpemu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif  // FPEMU_HAS_SIMD

#endif  // the guard
