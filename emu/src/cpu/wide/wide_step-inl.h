// One step of each algorithm of step.h, wholly in doubles. Doubles hold every factor, product and
// aligned sum exactly, and carry infinities and NaN as the algorithms do. So these steps need no
// proof, but they take about three times as long as those that work in f32.
#if defined(FPEMU_CPU_WIDE_STEP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FPEMU_CPU_WIDE_STEP_INL_H
#undef FPEMU_CPU_WIDE_STEP_INL_H
#else
#define FPEMU_CPU_WIDE_STEP_INL_H
#endif

#include <limits>

#include "cpu/simd-inl.h"
#include "fpemu/emu/step.h"

#if FPEMU_HAS_SIMD
HWY_BEFORE_NAMESPACE();
namespace fpemu::cpu::HWY_NAMESPACE {

inline constexpr int kChunk = 128;
inline constexpr int kWidth = kLanes / 2;  // of a vector of doubles
inline constexpr int kTileRows = kLanes == 16 ? 8 : 4;

// A chunk of a few rows of an operand.
template <int Rows>
struct WidePanel {
  HWY_ALIGN double values[kChunk][Rows];
  HWY_ALIGN double powers[kChunk][Rows];  // 2^exponent, or 0 for a factor that cannot lead
};

// kTileRows rows of A against kWidth rows of B. Vector r holds the outputs of A's row r. Leads and
// grids are held as powers of two, not as exponents.
class WideTile {
 public:
  HWY_INLINE WideTile(const Datapath& datapath, const WidePanel<kTileRows>& a,
                      const WidePanel<kWidth>& b)
      : datapath_(datapath), format_(datapath.accumulator), a_(a), b_(b) {}

  // Algorithm T.
  HWY_INLINE void AlignedStep(int k, int count, Doubles* c) const {
    Doubles to_grid[kTileRows];
    Doubles sums[kTileRows];
    Leads(k, count, to_grid);
    const Doubles lowest = Set(kDouble, PowerOfTwo(datapath_.min_exponent));
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) {
      const Doubles own = IfThenZeroElse(c[r] == Zero(kDouble), PowerOf(c[r]));
      to_grid[r] = ToGrid(Max(Max(to_grid[r], own), lowest));
    }
    Sums<Onto::kByCutting>(k, count, to_grid, sums);
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) {
      const Doubles sum = (sums[r] + Trunc(c[r] * to_grid[r])) * Inverse(to_grid[r], 0);
      c[r] = NoMinusZero(format_.mantissa_bits == kF16.mantissa_bits ? Nearest(sum) : Cut(sum));
    }
  }

  // Algorithm H. ForEachChunk has made each half of the step contiguous.
  HWY_INLINE void HalvedStep(int k, int count, Doubles* c) const {
    Doubles sums[kTileRows];
    for (Doubles& sum : sums) sum = Zero(kDouble);
    for (int i = 0; i < count; i += count / 2) AlignedStep(k + i, count / 2, sums);
    for (int r = 0; r < kTileRows; ++r) c[r] = Nearest(c[r] + sums[r]);
  }

  // Algorithms R and R8. For R8 the even products come first, then the odd ones.
  HWY_INLINE void RoundedStep(int k, int count, Doubles* c) const {
    constexpr int kKeptBits = 31;
    const Doubles guard = Set(kDouble, 256);
    const int sets = datapath_.algorithm == Algorithm::kR8 ? 2 : 1;
    Doubles to_grids[2][kTileRows];
    Doubles sums[2][kTileRows];
    for (int set = 0; set < sets; ++set) {
      const int first = k + set * count / 2;
      Leads(first, count / sets, to_grids[set]);
      Doubles highest = Zero(kDouble);
      for (Doubles& lead : to_grids[set]) {
        highest = Max(highest, lead);
        lead = ToGrid(lead);
      }
      Sums<Onto::kByCutting>(first, count / sets, to_grids[set], sums[set]);
      if (!AllTrue(kDouble, highest < Set(kDouble, 0x1p120)))
        AddOverflows(first, count / sets, sums[set]);
    }
    for (int r = 0; r < kTileRows; ++r) {
      const Doubles of_products = Min(to_grids[0][r], to_grids[sets - 1][r]);
      Doubles products = Zero(kDouble);
      for (int set = 0; set < sets; ++set)
        products = products + Floor(sums[set][r] * Ratio(of_products, to_grids[set][r]));
      const Doubles of_c = ToGrid(PowerOf(c[r]));
      const Doubles to_grid = Min(of_products, of_c);
      const auto vanishes =
          Ratio(to_grid, of_c) < Set(kDouble, sets == 2 ? PowerOfTwo(-datapath_.grid_bits - 1) : 0);
      const Doubles sum = (Floor(products * Ratio(to_grid, of_products) * guard) +
                           IfThenZeroElse(vanishes, Floor(c[r] * to_grid)) * guard) *
                          Inverse(to_grid * guard, 0);
      const Doubles to_kept = Inverse(PowerOf(sum), kKeptBits);
      c[r] = Nearest(NoMinusZero(Floor(sum * to_kept) * Inverse(to_kept, 0)));
    }
  }

  // Algorithms W, X4 and X8, whose products ForEachChunk has put in order.
  HWY_INLINE void FlooredStep(int k, int count, Doubles* c) const {
    const int size = FlooredSize(datapath_);
    for (int first = k; first < k + count; first += size) FlooredSum(first, size / 2, c);
  }

  // For `exact`: adds the products to `sums`, and their magnitudes to `sizes`.
  HWY_INLINE void AddProducts(int count, Doubles* sums, Doubles* sizes) const {
    for (int k = 0; k < count; ++k) {
#pragma GCC unroll 8
      for (int r = 0; r < kTileRows; ++r) {
        sums[r] = sums[r] + Product(k, r);
        sizes[r] = sizes[r] + Abs(Product(k, r));
      }
    }
  }

 private:
  enum class Onto : uint8_t { kByCutting, kByFlooring };

  // These stand in for the leads of zeros and of infinities. Every real lead lies far between them,
  // and their ratio is still a double.
  static constexpr double kLowestPower = 0x1p-400;
  static constexpr double kHighestPower = 0x1p400;

  static HWY_INLINE Doubles NoMinusZero(Doubles v) { return v + Zero(kDouble); }
  // Of two powers of two.
  static HWY_INLINE Doubles Ratio(Doubles x, Doubles y) { return x * Inverse(y, 0); }
  static HWY_INLINE Doubles InfiniteFrom(Doubles v, double limit) {
    const Doubles infinite = CopySign(Set(kDouble, std::numeric_limits<double>::infinity()), v);
    return IfThenElse(Abs(v) >= Set(kDouble, limit), infinite, v);
  }

  // 2^exponent, for the exponent that a value has in the accumulator's format.
  HWY_INLINE Doubles PowerOf(Doubles v) const {
    return Min(Max(Binade(v), Set(kDouble, PowerOfTwo(MinExponent(format_)))),
               Set(kDouble, kHighestPower));
  }
  // What turns a term into units of the grid below this lead.
  HWY_INLINE Doubles ToGrid(Doubles lead) const { return Inverse(lead, datapath_.grid_bits); }

  // Into the accumulator's format.
  HWY_INLINE Doubles Nearest(Doubles v) const {
    const Doubles to_ulps = Inverse(PowerOf(v), format_.mantissa_bits);
    return InfiniteFrom(Round(v * to_ulps) * Inverse(to_ulps, 0), PowerOfTwo(format_.bias + 1));
  }
  HWY_INLINE Doubles Cut(Doubles v) const {
    const Doubles to_ulps = Inverse(PowerOf(v), datapath_.result_bits);
    return InfiniteFrom(Trunc(v * to_ulps) * Inverse(to_ulps, 0), PowerOfTwo(format_.bias + 1));
  }

  HWY_INLINE Doubles Product(int k, int r) const {
    return Set(kDouble, a_.values[k][r]) * Load(kDouble, b_.values[k]);
  }

  HWY_INLINE void Leads(int k, int count, Doubles* leads) const {
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) leads[r] = Set(kDouble, kLowestPower);
    for (int i = k; i < k + count; ++i) {
#pragma GCC unroll 8
      for (int r = 0; r < kTileRows; ++r)
        leads[r] = Max(leads[r], Set(kDouble, a_.powers[i][r]) * Load(kDouble, b_.powers[i]));
    }
  }

  // The sums of the products, each taken onto the grid.
  template <Onto Mode>
  HWY_INLINE void Sums(int k, int count, const Doubles* to_grid, Doubles* sums) const {
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) sums[r] = Zero(kDouble);
    for (int i = k; i < k + count; ++i) {
#pragma GCC unroll 8
      for (int r = 0; r < kTileRows; ++r) {
        const Doubles term = Product(i, r) * to_grid[r];
        sums[r] = sums[r] + (Mode == Onto::kByCutting ? Trunc(term) : Floor(term));
      }
    }
  }

  // In algorithm R, a product beyond the range of f32 counts as an infinity.
  HWY_INLINE void AddOverflows(int k, int count, Doubles* sums) const {
    for (int i = k; i < k + count; ++i) {
      for (int r = 0; r < kTileRows; ++r) {
        const Doubles product = InfiniteFrom(Product(i, r), 0x1p128);
        sums[r] = sums[r] + IfThenZeroElse(Abs(product) < Set(kDouble, 0x1p128), product);
      }
    }
  }

  HWY_INLINE void FlooredSum(int k, int half_size, Doubles* c) const {
    constexpr double kExtraBitsOfC = 4;  // as a factor
    Doubles to_grids[2][kTileRows];
    Doubles sums[2][kTileRows];
    for (int half = 0; half < 2; ++half) {
      Leads(k + half * half_size, half_size, to_grids[half]);
      for (Doubles& lead : to_grids[half]) lead = ToGrid(lead);
      Sums<Onto::kByFlooring>(k + half * half_size, half_size, to_grids[half], sums[half]);
    }
    for (int r = 0; r < kTileRows; ++r) {
      const Doubles to_grid = Min(Min(to_grids[0][r], to_grids[1][r]),
                                  ToGrid(PowerOf(c[r])) * Set(kDouble, kExtraBitsOfC));
      const auto vanishes = And(Abs(c[r] * to_grid) < Set(kDouble, 1),
                                to_grid < Set(kDouble, PowerOfTwo(-MinExponent(format_))));
      Doubles sum = IfThenZeroElse(vanishes, Floor(c[r] * to_grid));
      for (int half = 0; half < 2; ++half)
        sum = sum + Floor(sums[half][r] * Ratio(to_grid, to_grids[half][r]));
      c[r] = NoMinusZero(Nearest(sum * Inverse(to_grid, 0)));
    }
  }

  const Datapath& datapath_;
  const FloatFormat& format_;
  const WidePanel<kTileRows>& a_;
  const WidePanel<kWidth>& b_;
};

}  // namespace fpemu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif  // FPEMU_HAS_SIMD

#endif  // the guard
