// One step of each accumulation algorithm, in integers. This is the definition: every fast path
// must give these bits. `A` and `B` are anything that yields an Unpacked factor from [k]. The
// accumulator `c` and the result are codes of the datapath's accumulator format.
//
// A step is the products that the hardware adds to `c` at once. A product's nominal exponent is the
// sum of its factors' exponents. The lead is the largest exponent among the terms, and the grid is
// the multiples of 2^(lead - grid_bits). To cut is to round toward zero.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "fpemu/emu/datapath.h"

namespace fpemu {

// Below the exponent of any term.
inline constexpr int kNoExponent = -8000;

// value * 2^shift, rounded toward minus infinity.
constexpr int64_t ShiftFloor(int64_t value, int shift) {
  return shift >= 0 ? value << (shift < 63 ? shift : 63) : value >> (shift > -63 ? -shift : 63);
}

// value * 2^shift, rounded toward zero.
constexpr int64_t ShiftCut(int64_t value, int shift) {
  const int64_t magnitude = ShiftFloor(value < 0 ? -value : value, shift);
  return value < 0 ? -magnitude : magnitude;
}

// The NaNs and infinities among the terms of a sum.
class NonFinite {
 public:
  constexpr void Add(const Unpacked& term) {
    if (term.kind == Kind::kNan) seen_ = kBoth;
    if (term.kind == Kind::kInfinite) AddInfinity(term.negative);
  }
  constexpr void AddInfinity(bool negative) { seen_ |= negative ? kMinus : kPlus; }
  constexpr void AddProduct(const Unpacked& a, const Unpacked& b) {
    if (a.kind == Kind::kFinite && b.kind == Kind::kFinite) return;
    if (MakesNan(a) || MakesNan(b)) seen_ = kBoth;
    AddInfinity(a.negative != b.negative);
  }

  constexpr bool any() const { return seen_ != 0; }
  constexpr uint32_t Code(const FloatFormat& format) const {
    return seen_ == kBoth ? NanCode(format) : OverflowCode(format, seen_ == kMinus);
  }

 private:
  enum : uint8_t { kPlus = 1, kMinus = 2, kBoth = 3 };

  // Whether x times a factor that is not finite is NaN.
  static constexpr bool MakesNan(const Unpacked& x) {
    return x.kind == Kind::kNan || (x.kind == Kind::kFinite && x.significand == 0);
  }

  int seen_ = 0;
};

// The last act of T and G: sum * 2^exponent into the accumulator. Unlike IEEE 754, cutting toward
// zero overflows to infinity, and no result is -0.
constexpr uint32_t ConvertSum(const Datapath& datapath, int64_t sum, int exponent) {
  const FloatFormat& format = datapath.accumulator;
  const bool half = format.mantissa_bits == 10;
  uint32_t code = Round(format, sum < 0, sum < 0 ? -sum : sum, exponent,
                        half ? Rounding::kNearestEven : Rounding::kTowardZero);
  code &= ~0U << (format.mantissa_bits - datapath.result_bits);
  return code == SignBit(format) ? 0 : code;
}

// Algorithms T (Group = 1) and G (Group = 16) on the products [first, first + count). A term is the
// exact sum of one group. Each is cut onto a grid below the largest nominal exponent, and they are
// added exactly.
template <int Group, typename A, typename B>
constexpr uint32_t AlignedStep(const Datapath& datapath, const A& a, const B& b, int64_t first,
                               int count, uint32_t c_code) {
  const Unpacked c = Unpack(datapath.accumulator, c_code);
  NonFinite specials;
  specials.Add(c);
  int lead =
      c.significand != 0 && c.exponent > datapath.min_exponent ? c.exponent : datapath.min_exponent;
  // Every non-zero product counts toward the lead, even if its group sums to zero.
  for (int64_t k = first; k < first + count; ++k) {
    const Unpacked x = a[k];
    const Unpacked y = b[k];
    specials.AddProduct(x, y);
    const int nominal = x.significand * y.significand != 0 ? x.exponent + y.exponent : kNoExponent;
    lead = nominal > lead ? nominal : lead;
  }
  if (specials.any()) return specials.Code(datapath.accumulator);

  const int grid = lead - datapath.grid_bits;
  const int product_grid = grid + datapath.fraction_bits();
  int64_t sum = ShiftCut(c.significand, c.exponent - datapath.accumulator.mantissa_bits - grid);
  for (int64_t k = first; k < first + count; k += Group) {
    int32_t term = 0;
    for (int i = 0; i < Group; ++i) term += a[k + i].significand * b[k + i].significand;
    sum += ShiftCut(term, a[k].exponent + b[k].exponent - product_grid);
  }
  return ConvertSum(datapath, sum, grid);
}

// An IEEE addition of two codes of f32 or f16. Going through f32 cannot round f16 twice.
constexpr uint32_t AddCodes(const FloatFormat& format, uint32_t x, uint32_t y) {
  return Encode(format,
                static_cast<float>(Decode(format, x)) + static_cast<float>(Decode(format, y)));
}

// The factors of one instruction at the positions 4i + offset and 4i + offset + 1.
template <typename Row>
struct EveryOtherPair {
  const Row& row;
  int64_t first;
  int count;
  int offset;

  constexpr Unpacked operator[](int64_t i) const {
    const int64_t k = i / 2 * 4 + i % 2 + offset;
    return k < count ? row[first + k] : Unpacked{};
  }
};

// Algorithm H: two T steps from zero on interleaved halves, then an ordinary addition of C.
template <typename A, typename B>
constexpr uint32_t HalvedStep(const Datapath& datapath, const A& a, const B& b, int64_t first,
                              int count, uint32_t c_code) {
  uint32_t sum = 0;
  for (int offset = 0; offset < 4; offset += 2) {
    sum = AlignedStep<1>(datapath, EveryOtherPair<A>{a, first, count, offset},
                         EveryOtherPair<B>{b, first, count, offset}, 0, datapath.step / 2, sum);
  }
  return AddCodes(datapath.accumulator, sum, c_code);
}

// Algorithms R (Sets = 1) and R8 (Sets = 2: even and odd k apart). The products are added without
// C; from then on, bits are dropped toward minus infinity until the last rounding.
template <int Sets, typename A, typename B>
constexpr uint32_t RoundedStep(const Datapath& datapath, const A& a, const B& b, int64_t first,
                               int count, uint32_t c_code) {
  constexpr int kGuardBits = 8;
  constexpr int kKeptBits = 31;
  const Unpacked c = Unpack(datapath.accumulator, c_code);
  NonFinite specials;
  specials.Add(c);
  int leads[2] = {kNoExponent, kNoExponent};
  for (int i = 0; i < count; ++i) {
    const Unpacked x = a[first + i];
    const Unpacked y = b[first + i];
    specials.AddProduct(x, y);
    const int32_t product = x.significand * y.significand;
    if (product == 0) continue;
    const int nominal = x.exponent + y.exponent;
    if (nominal > leads[i % Sets]) leads[i % Sets] = nominal;
    if (BitWidth(product < 0 ? -product : product) + nominal - datapath.fraction_bits() > 128) {
      specials.AddInfinity(product < 0);
    }
  }
  if (specials.any()) return specials.Code(datapath.accumulator);

  int64_t sums[2] = {0, 0};
  for (int i = 0; i < count; ++i) {
    const Unpacked x = a[first + i];
    const Unpacked y = b[first + i];
    const int shift = x.exponent + y.exponent - leads[i % Sets] + datapath.grid_bits;
    sums[i % Sets] += ShiftCut(x.significand * y.significand, shift - datapath.fraction_bits());
  }
  const int product_lead = leads[0] > leads[1] ? leads[0] : leads[1];
  const int64_t products =
      ShiftFloor(sums[0], leads[0] - product_lead) + ShiftFloor(sums[1], leads[1] - product_lead);

  const int lead = product_lead > c.exponent ? product_lead : c.exponent;
  const bool c_vanishes = Sets == 2 && c.exponent < lead - datapath.grid_bits - 1;
  const int c_shift = c.exponent - datapath.accumulator.mantissa_bits + datapath.grid_bits - lead;
  int64_t sum = ShiftFloor(products, product_lead - lead + kGuardBits) +
                (c_vanishes ? 0 : ShiftFloor(c.significand, c_shift) << kGuardBits);
  int exponent = lead - datapath.grid_bits - kGuardBits;

  const int top = BitWidth(sum < 0 ? -sum : sum) - 1 + exponent;
  const int lowest = MinExponent(datapath.accumulator);
  const int excess = (top > lowest ? top : lowest) - kKeptBits - exponent;
  if (excess > 0) {
    sum = ShiftFloor(sum, -excess);
    exponent += excess;
  }
  return Round(datapath.accumulator, sum < 0, sum < 0 ? -sum : sum, exponent);
}

// RDNA4 spreads a row's 16 elements over two or four lanes, and kernels give each lane consecutive
// ones. Some instructions then take them in the order 0 1 2 3, 8 9 10 11, 4 5 6 7, 12 13 14 15: the
// algorithms X4 and X8. This is the element that comes at `position`.
constexpr int64_t FlooredSource(Algorithm algorithm, int64_t position) {
  if (algorithm == Algorithm::kW) return position;
  return (position & ~int64_t{12}) | (position & 4) << 1 | (position & 8) >> 1;
}

// The products that are added before a rounding.
constexpr int FlooredSize(const Datapath& datapath) {
  return datapath.algorithm == Algorithm::kX4   ? 4
         : datapath.algorithm == Algorithm::kX8 ? 8
                                                : datapath.step;
}

// Algorithm W, on the products from `position` on within the step [first, first + count). Each half
// of them is floored onto a grid of its own and added. The two sums and C are floored onto a common
// grid, added, and rounded to nearest even.
template <typename A, typename B>
constexpr uint32_t FlooredSum(const Datapath& datapath, const A& a, const B& b, int64_t first,
                              int count, int position, uint32_t c_code) {
  const int size = FlooredSize(datapath);
  constexpr int kExtraBitsOfC = 2;
  const FloatFormat& format = datapath.accumulator;
  const Unpacked c = Unpack(format, c_code);
  NonFinite specials;
  specials.Add(c);
  int grid = c.exponent - datapath.grid_bits - kExtraBitsOfC;
  int grids[2] = {};
  int64_t sums[2] = {};
  for (int half = 0; half < 2; ++half) {
    const int64_t begin = first + FlooredSource(datapath.algorithm, position + half * size / 2);
    const int64_t end = begin + size / 2 < first + count ? begin + size / 2 : first + count;
    int lead = kNoExponent;
    for (int64_t k = begin; k < end; ++k) {
      specials.AddProduct(a[k], b[k]);
      const int nominal = a[k].exponent + b[k].exponent;
      if (a[k].significand * b[k].significand != 0 && nominal > lead) lead = nominal;
    }
    grids[half] = lead - datapath.grid_bits;
    if (grids[half] > grid) grid = grids[half];
    for (int64_t k = begin; k < end; ++k) {
      sums[half] +=
          ShiftFloor(a[k].significand * b[k].significand,
                     a[k].exponent + b[k].exponent - datapath.fraction_bits() - grids[half]);
    }
  }
  if (specials.any()) return specials.Code(format);

  // A negative C that lies wholly below the grid counts as 0, not as -1, unless the grid itself
  // lies at or below the smallest normal number.
  const int c_shift = c.exponent - format.mantissa_bits - grid;
  const bool c_vanishes = ShiftCut(c.significand, c_shift) == 0 && grid > MinExponent(format);
  const int64_t sum = ShiftFloor(sums[0], grids[0] - grid) + ShiftFloor(sums[1], grids[1] - grid) +
                      (c_vanishes ? 0 : ShiftFloor(c.significand, c_shift));
  const uint32_t code = Round(format, sum < 0, sum < 0 ? -sum : sum, grid);
  return code == SignBit(format) ? 0 : code;
}

// Algorithms W, X4 and X8.
template <typename A, typename B>
constexpr uint32_t FlooredStep(const Datapath& datapath, const A& a, const B& b, int64_t first,
                               int count, uint32_t c) {
  for (int position = 0; position < datapath.step; position += FlooredSize(datapath))
    c = FlooredSum(datapath, a, b, first, count, position, c);
  return c;
}

// The unit `fp32`: one fused multiply-add for each product.
template <typename A, typename B>
FPEMU_HOST_DEVICE uint32_t FusedSteps(const Datapath& datapath, const A& a, const B& b,
                                      int64_t first, int count, uint32_t c_code) {
  auto sum = std::bit_cast<float>(c_code);
  for (int64_t k = first; k < first + count; ++k) {
    sum = fmaf(static_cast<float>(ValueOf(a[k], datapath.a.fraction_bits())),
               static_cast<float>(ValueOf(b[k], datapath.b.fraction_bits())), sum);
  }
  return Encode(datapath.accumulator, sum);
}

// One step of any algorithm but kExact, on at most datapath.step products.
template <typename A, typename B>
FPEMU_HOST_DEVICE uint32_t Step(const Datapath& datapath, const A& a, const B& b, int64_t first,
                                int count, uint32_t c) {
  switch (datapath.algorithm) {
    case Algorithm::kT:
      return AlignedStep<1>(datapath, a, b, first, count, c);
    case Algorithm::kG:
      return AlignedStep<kGroupSize>(datapath, a, b, first, count, c);
    case Algorithm::kH:
      return HalvedStep(datapath, a, b, first, count, c);
    case Algorithm::kR:
      return RoundedStep<1>(datapath, a, b, first, count, c);
    case Algorithm::kR8:
      return RoundedStep<2>(datapath, a, b, first, count, c);
    case Algorithm::kW:
    case Algorithm::kX4:
    case Algorithm::kX8:
      return FlooredStep(datapath, a, b, first, count, c);
    default:
      return FusedSteps(datapath, a, b, first, count, c);
  }
}

// The unit `exact`: a fixed-point number wide enough for any sum of products of any two formats.
class ExactSum {
 public:
  constexpr void Add(const Unpacked& term, int fraction_bits) {
    specials_.Add(term);
    Add(term.significand, term.exponent - fraction_bits);
  }

  constexpr void AddProduct(const Unpacked& a, const Unpacked& b, int fraction_bits) {
    specials_.AddProduct(a, b);
    Add(int64_t{a.significand} * b.significand, a.exponent + b.exponent - fraction_bits);
  }

  // Rounded once, to nearest even. A sum of zero is +0.
  constexpr uint32_t Result(const FloatFormat& format) const {
    if (specials_.any()) return specials_.Code(format);
    int64_t carry = 0;
    for (const int64_t limb : limbs_) carry = (carry + limb) >> kLimbBits;
    const bool negative = carry < 0;
    // Keep the three leading digits of the magnitude, and whether anything lies below them.
    uint64_t window = 0;
    uint64_t leading = 0;
    int leading_limb = 0;
    bool dropped = false;
    bool sticky = false;
    carry = 0;
    for (int i = 0; i < kLimbs; ++i) {
      carry += negative ? -limbs_[i] : limbs_[i];
      const auto digit = static_cast<uint64_t>(carry & kLimbMask);
      carry >>= kLimbBits;
      dropped = dropped || (window & kLimbMask) != 0;
      window = window >> kLimbBits | digit << (2 * kLimbBits);
      if (digit == 0) continue;
      leading = window;
      leading_limb = i;
      sticky = dropped;
    }
    return Round(format, negative, leading | (sticky ? 1 : 0),
                 (leading_limb - 2) * kLimbBits + kLowestExponent);
  }

 private:
  // Products lie between 2^-298 (f32 subnormals) and 2^286 (MXFP8 at the largest scales). A limb
  // takes less than 2^32 at a time, so 2^31 additions need no carries.
  static constexpr int kLowestExponent = -304;
  static constexpr int kLimbBits = 16;
  static constexpr int kLimbs = 40;
  static constexpr int64_t kLimbMask = (1 << kLimbBits) - 1;

  // |value| < 2^48
  constexpr void Add(int64_t value, int exponent) {
    const auto position = static_cast<unsigned>(exponent - kLowestExponent);
    const int64_t shifted = value << (position % kLimbBits);
    limbs_[position / kLimbBits] += shifted & 0xFFFFFFFF;
    limbs_[position / kLimbBits + 2] += shifted >> 32;
  }

  int64_t limbs_[kLimbs] = {};
  NonFinite specials_;
};

}  // namespace fpemu
