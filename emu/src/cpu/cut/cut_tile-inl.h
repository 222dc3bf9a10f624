// Algorithm T with an f32 accumulator on a tile of outputs, at one multiply-add for each product.
//
// T cuts each product toward zero onto the grid, the multiples of 2^(lead - F), where the lead is
// the step's largest exponent and F is grid_bits. Here the floating-point unit does the cutting:
//
//   1. A step starts from a large positive double whose last bit is worth one unit of the grid.
//   2. Under rounding toward zero, a multiply-add onto that double adds the product's floor.
//   3. For a negative product T wants the floor plus 1: -2.25 units floor to -3, but cut to -2.
//      So the number of negative products is counted from the sign bits and added.
//   4. That would be wrong for a product exactly on the grid, such as -2. So the packer makes A's
//      magnitudes slightly too large, and zeros slightly non-zero: -2.0001 gives -3 + 1 = -2.
//
// The step's sum is then an integer in the double's low bits.
#if defined(FPEMU_CPU_CUT_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FPEMU_CPU_CUT_TILE_INL_H
#undef FPEMU_CPU_CUT_TILE_INL_H
#else
#define FPEMU_CPU_CUT_TILE_INL_H
#endif

#include <cstring>

#include "cpu/cut/cut_pack-inl.h"

#if FPEMU_HAS_SIMD
HWY_BEFORE_NAMESPACE();
namespace fpemu::cpu::HWY_NAMESPACE {

// Vector r holds the outputs of row r of the strip (A) against the panel (B). `Ordinary` says that
// the strip and the panel hold only factors with moderate exponents (cut_pack-inl.h).
template <bool Ordinary>
class CutTile {
 public:
  HWY_INLINE CutTile(const Datapath& datapath, const CutStrip& a, const CutPanel& b)
      : datapath_(datapath), a_(a), b_(b) {}

  // The thread must round toward zero. Outputs that leave the range of leads become NaN.
  HWY_INLINE void Run(int count, float* HWY_RESTRICT sums, int64_t stride) {
    const Floats limit = Set(kFloat, static_cast<float>(PowerOfTwo(kHighestLead)));
#pragma GCC unroll 8
    for (int r = 0; r < kStripRows; ++r) {
      c_[r] = Load(kFloat, sums + r * stride);
      // A C that starts below this limit cannot overflow f32 within one chunk.
      unproven_[r] = VecFromMask(kI32, RebindMask(kI32, Not(Abs(c_[r]) < limit)));
    }
    for (int k = 0, word = 0; k < count; k += datapath_.step, word += SignWords(datapath_))
      Step(k, word);
#pragma GCC unroll 8
    for (int r = 0; r < kStripRows; ++r)
      Store(Or(c_[r], BitCast(kFloat, unproven_[r])), kFloat, sums + r * stride);
  }

 private:
  static constexpr int kRowsAtOnce = kLanes == 16 ? 8 : 4;  // what the registers hold

  // The bits of the f32 2^exponent.
  static HWY_INLINE Ints Power(int exponent) { return Set(kI32, (exponent + 127) << 23); }

  static HWY_INLINE Ints Broadcast(const void* word) {
    int32_t bits = 0;
    std::memcpy(&bits, word, sizeof(bits));
    return Set(kI32, bits);
  }

  HWY_INLINE void Step(int k, int word) {
    Ints leads[kStripRows];
    Ints starts[kStripRows];
    Ordinary ? LeadsInBytes(k, leads) : LeadsInShorts(k, leads);
    const Ints field = Set(kI32, 0xFF << 23);
#pragma GCC unroll 8
    for (int r = 0; r < kStripRows; ++r) {
      leads[r] = Max(And(leads[r], field), And(BitCast(kI32, c_[r]), field));
      if (!Ordinary) {
        const auto tiny = And(leads[r] > Power(kIdleLead), leads[r] < Power(kLowestLead));
        const auto huge = leads[r] > Power(kHighestLead);
        unproven_[r] = Or(unproven_[r], VecFromMask(kI32, Or(tiny, huge)));
      }
      const Ints to_grid =
          Set(kI32, static_cast<int32_t>((254U + datapath_.grid_bits) << 23)) - leads[r];
      starts[r] = AddNegatives(r, word, CutToInts(c_[r] * BitCast(kFloat, to_grid)));
    }
    if (SignWords(datapath_) > 1) {
#pragma GCC unroll 8
      for (int r = 0; r < kStripRows; ++r) starts[r] = AddNegatives(r, word + 1, starts[r]);
    }
#pragma GCC unroll 2
    for (int r = 0; r < kStripRows; r += kRowsAtOnce) AddProducts(k, r, leads + r, starts + r);
    if (datapath_.result_bits == 23) return;
    const Floats mask = BitCast(kFloat, Set(kI32, -(1 << (23 - datapath_.result_bits))));
#pragma GCC unroll 8
    for (Floats& c : c_) c = And(c, mask);
  }

  // Each of `starts` is C in units of the grid, plus the number of negative products.
  HWY_INLINE void AddProducts(int k, int first, const Ints* leads, const Ints* starts) {
    const int grid_bits = datapath_.grid_bits;
    Doubles totals[kRowsAtOnce][2];
#pragma GCC unroll 8
    for (int r = 0; r < kRowsAtOnce; ++r) {
      // The high word of 1.5 * 2^(lead - F + 52).
      const Ints high =
          hn::ShiftRight<3>(leads[r]) + Set(kI32, (1023 - 127 - grid_bits + 52) << 20 | 1 << 19);
      totals[r][0] = BitCast(kDouble, InterleaveLower(kI32, starts[r], high));
      totals[r][1] = BitCast(kDouble, InterleaveUpper(kI32, starts[r], high));
    }
    ForEachInStep(k, [&](int i) HWY_ATTR {
      const Doubles lower = Load(kDouble, b_.values[i]);
      const Doubles upper = Load(kDouble, b_.values[i] + kLanes / 2);
#pragma GCC unroll 8
      for (int r = 0; r < kRowsAtOnce; ++r) {
        const Doubles x = Set(kDouble, a_.values[i][first + r]);
        totals[r][0] = MulAdd(x, lower, totals[r][0]);
        totals[r][1] = MulAdd(x, upper, totals[r][1]);
      }
    });
    const auto finish = [&](int r, Floats sum) HWY_ATTR {
      c_[first + r] = sum * BitCast(kFloat, leads[r] - Set(kI32, grid_bits << 23));
    };
    if (HWY_LIKELY(a_.leaves_room)) {
#pragma GCC unroll 8
      for (int r = 0; r < kRowsAtOnce; ++r)
        finish(r, ConvertTo(kFloat, LowWords(totals[r][0], totals[r][1])));
    } else {
#pragma GCC unroll 8
      for (int r = 0; r < kRowsAtOnce; ++r) finish(r, LongSum(totals[r], starts[r]));
    }
  }

  template <typename Visit>
  HWY_INLINE void ForEachInStep(int k, const Visit& visit) const {
    const int end = k + datapath_.step;
    do {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) visit(k + i);
      k += 4;
    } while (k < end);
  }

  HWY_INLINE Ints AddNegatives(int r, int word, Ints sum) const {
    HWY_ALIGN static constexpr uint8_t kBitsSet[16] = {0, 1, 1, 2, 1, 2, 2, 3,
                                                       1, 2, 2, 3, 2, 3, 3, 4};
    const Ints signs = Xor(Set(kI32, a_.signs[word][r]), Load(kI32, b_.signs[word]));
    const auto counts = TableLookupBytes(LoadDup128(kU8, kBitsSet), BitCast(kU8, signs));
    return DotQuads(sum, BitCast(kI32, counts), Set(kI32, 0x01010101));
  }

  // For a sum that may not fit in an int32. The low 12 bits and the rest are each exact in f32, so
  // adding the two parts rounds only once.
  static HWY_INLINE Floats LongSum(const Doubles* totals, Ints start) {
    const auto shifted = [&](int half) HWY_ATTR {
      return BitCast(kDouble, hn::ShiftRight<12>(BitCast(kU64, totals[half])));
    };
    // A negative start went in as an unsigned word, 2^32 too large.
    const Ints high =
        LowWords(shifted(0), shifted(1)) + hn::ShiftLeft<20>(hn::ShiftRight<31>(start));
    const Ints low = And(LowWords(totals[0], totals[1]), Set(kI32, 4095));
    return MulAdd(ConvertTo(kFloat, high), Set(kFloat, 4096), ConvertTo(kFloat, low));
  }

  // LeadsInBytes and LeadsInShorts find the largest nominal exponent of a non-zero product, or
  // kIdleLead if there is none. The result is in the exponent field of an f32, and the caller must
  // mask off the other bits.
  HWY_INLINE void LeadsInBytes(int k, Ints* leads) const {
    hn::Vec<decltype(kU8)> most[kStripRows / 4];
    for (auto& lanes : most) lanes = Set(kU8, kIdleLead + 127);
    ForEachInStep(k, [&](int i) HWY_ATTR {
      const auto y = BitCast(kU8, Load(kI32, b_.exponents[i]));
#pragma GCC unroll 2
      for (int q = 0; q < kStripRows / 4; ++q)
        most[q] = Max(most[q], SaturatedSub(BitCast(kU8, Broadcast(a_.exponents[i] + 4 * q)), y));
    });
#pragma GCC unroll 8
    for (int r = 0; r < kStripRows; ++r) {
      const Ints bytes = BitCast(kI32, most[r / 4]);
      leads[r] = r % 4 == 3 ? hn::ShiftRight<1>(bytes) : ShiftLeftSame(bytes, 23 - r % 4 * 8);
    }
  }

  // For factors of any size. A lead that does not fit in the exponent field is clamped to a value
  // that Step still sees as out of range.
  HWY_INLINE void LeadsInShorts(int k, Ints* leads) const {
    Shorts most[kStripRows / 2];
    for (Shorts& lanes : most) lanes = Zero(kI16);
    ForEachInStep(k, [&](int i) HWY_ATTR {
      const Shorts y = BitCast(kI16, Load(kI32, b_.tags[i]));
#pragma GCC unroll 4
      for (int p = 0; p < kStripRows / 2; ++p)
        most[p] = Max(most[p], BitCast(kI16, Broadcast(a_.tags[i] + 2 * p)) + y);
    });
#pragma GCC unroll 4
    for (int p = 0; p < kStripRows / 2; ++p) {
      const Shorts lowest = Set(kI16, kIdleLead + 127) + Min(most[p], Set(kI16, 1));
      const Shorts field = most[p] - Set(kI16, 2 * kExponentBias - 127);
      const Ints pair = BitCast(kI32, Min(Max(field, lowest), Set(kI16, 255)));
      leads[2 * p] = hn::ShiftLeft<23>(pair);
      leads[2 * p + 1] = hn::ShiftLeft<7>(pair);
    }
  }

  const Datapath& datapath_;
  const CutStrip& a_;
  const CutPanel& b_;
  Floats c_[kStripRows];
  Ints unproven_[kStripRows];
};

}  // namespace fpemu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif  // FPEMU_HAS_SIMD

#endif  // the guard
