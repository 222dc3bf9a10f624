// The vector types of the kernels, and the few operations that Highway 1.0.3 lacks.
// Highway compiles this file once for each target, hence the unusual guard.
#if defined(FPEMU_CPU_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FPEMU_CPU_SIMD_INL_H
#undef FPEMU_CPU_SIMD_INL_H
#else
#define FPEMU_CPU_SIMD_INL_H
#endif

#include <hwy/highway.h>

#include <cmath>
#include <cstdint>

#undef FPEMU_HAS_SIMD
#define FPEMU_HAS_SIMD (HWY_TARGET != HWY_SCALAR)
#undef FPEMU_X86
#define FPEMU_X86 (HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE4)
#undef FPEMU_VNNI
#define FPEMU_VNNI (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL)

#if FPEMU_HAS_SIMD
HWY_BEFORE_NAMESPACE();
namespace fpemu::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<int32_t> kI32;
inline constexpr hn::ScalableTag<uint32_t> kU32;
inline constexpr hn::ScalableTag<int16_t> kI16;
inline constexpr hn::ScalableTag<int64_t> kI64;
inline constexpr hn::ScalableTag<uint64_t> kU64;
inline constexpr hn::ScalableTag<uint8_t> kU8;
inline constexpr hn::ScalableTag<int8_t> kI8;
inline constexpr hn::ScalableTag<float> kFloat;
inline constexpr hn::ScalableTag<double> kDouble;
using Ints = hn::Vec<hn::ScalableTag<int32_t>>;
using Shorts = hn::Vec<hn::ScalableTag<int16_t>>;
using Floats = hn::Vec<hn::ScalableTag<float>>;
using Doubles = hn::Vec<hn::ScalableTag<double>>;

// Each step along K needs the result of the step before, so the lanes of a vector hold different
// outputs. A panel is kLanes rows of an operand, one in each 32-bit lane.
inline constexpr int kLanes = HWY_LANES(int32_t);

// The two 16-bit halves of each lane, with their signs.
HWY_INLINE Ints LowHalves(Ints v) { return hn::ShiftRight<16>(hn::ShiftLeft<16>(v)); }
HWY_INLINE Ints HighHalves(Ints v) { return hn::ShiftRight<16>(v); }

// The low halves of two vectors, side by side in each lane.
HWY_INLINE Ints JoinHalves(Ints low, Ints high) {
#if FPEMU_VNNI
  const __m512i up = _mm512_set4_epi32(0x0D0C0000, 0x09080000, 0x05040000, 0x01000000);
  return Ints{_mm512_mask_shuffle_epi8(low.raw, 0xCCCCCCCCCCCCCCCC, high.raw, up)};
#else
  return Or(And(low, Set(kI32, 0xFFFF)), hn::ShiftLeft<16>(high));
#endif
}

// The low 32 bits of each double, in the order that undoes an interleave: given
// InterleaveLower(x, y) and InterleaveUpper(x, y) of 32-bit lanes, returns x.
HWY_INLINE Ints LowWords(Doubles lower, Doubles upper) {
  const Floats x = BitCast(kFloat, lower);
  const Floats y = BitCast(kFloat, upper);
#if FPEMU_X86 && HWY_TARGET <= HWY_AVX3
  return BitCast(kI32, Floats{_mm512_shuffle_ps(x.raw, y.raw, 0x88)});
#elif FPEMU_X86 && HWY_TARGET == HWY_AVX2
  return BitCast(kI32, Floats{_mm256_shuffle_ps(x.raw, y.raw, 0x88)});
#else
  static_assert(kLanes == 4);
  return BitCast(kI32, ConcatEven(kFloat, y, x));
#endif
}

// A piece is 16 bytes from each of kLanes rows. This is the byte offset of row r in a piece, chosen
// so that LoadWords needs no shuffle across 128-bit blocks. With 8 lanes the rows lie in the order
// 0 4 1 5 2 6 3 7.
constexpr int PieceSlot(int r) { return (r % 4 * kLanes / 4 + r / 4) * 16; }

// Transposes the four vectors of a piece in place: lane r of words[i] becomes bytes 4i to 4i + 3 of
// row r.
HWY_INLINE void TransposePiece(Ints* words) {
  const auto low01 = BitCast(kI64, InterleaveLower(kI32, words[0], words[1]));
  const auto high01 = BitCast(kI64, InterleaveUpper(kI32, words[0], words[1]));
  const auto low23 = BitCast(kI64, InterleaveLower(kI32, words[2], words[3]));
  const auto high23 = BitCast(kI64, InterleaveUpper(kI32, words[2], words[3]));
  words[0] = BitCast(kI32, InterleaveLower(kI64, low01, low23));
  words[1] = BitCast(kI32, InterleaveUpper(kI64, low01, low23));
  words[2] = BitCast(kI32, InterleaveLower(kI64, high01, high23));
  words[3] = BitCast(kI32, InterleaveUpper(kI64, high01, high23));
}

HWY_INLINE void LoadWords(const uint8_t* piece, Ints* words) {
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) words[i] = BitCast(kI32, Load(kU8, piece + i * 4 * kLanes));
  TransposePiece(words);
}

// 16 bytes at `offset` from each of the rows 0, 4, 8 and so on, as many as `d` holds.
template <typename D>
HWY_INLINE hn::Vec<D> LoadEveryFourth(D d, const uint8_t* const* rows, int64_t offset) {
  if constexpr (hn::MaxLanes(D()) == 16) {
    return LoadU(d, rows[0] + offset);
  } else {
    const hn::Half<D> half;
    return Combine(d, LoadEveryFourth(half, rows + hn::MaxLanes(D()) / 8, offset),
                   LoadEveryFourth(half, rows, offset));
  }
}

// LoadWords for a piece that still lies in its rows.
HWY_INLINE void LoadWords(const uint8_t* const* rows, int64_t offset, Ints* words) {
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) words[i] = BitCast(kI32, LoadEveryFourth(kU8, rows + i, offset));
  TransposePiece(words);
}

// a.low * b.low + a.high * b.high, for the two 16-bit halves of each lane.
HWY_INLINE Ints DotPairs(Ints a, Ints b) {
#if FPEMU_X86 && HWY_TARGET <= HWY_AVX3
  return Ints{_mm512_madd_epi16(a.raw, b.raw)};
#elif FPEMU_X86 && HWY_TARGET == HWY_AVX2
  return Ints{_mm256_madd_epi16(a.raw, b.raw)};
#elif FPEMU_X86
  return Ints{_mm_madd_epi16(a.raw, b.raw)};
#else
  return LowHalves(a) * LowHalves(b) + HighHalves(a) * HighHalves(b);
#endif
}

// In each 16-bit half, the two products of a's unsigned and b's signed bytes, whose sum must fit.
HWY_INLINE Shorts DotBytePairs(Ints a, Ints b) {
#if FPEMU_X86 && HWY_TARGET <= HWY_AVX3
  return Shorts{_mm512_maddubs_epi16(a.raw, b.raw)};
#elif FPEMU_X86 && HWY_TARGET == HWY_AVX2
  return Shorts{_mm256_maddubs_epi16(a.raw, b.raw)};
#elif FPEMU_X86
  return Shorts{_mm_maddubs_epi16(a.raw, b.raw)};
#else
  const auto x = BitCast(kI16, a);
  const auto y = BitCast(kI16, b);
  const auto low = Set(kI16, 0xFF);
  return And(x, low) * hn::ShiftRight<8>(hn::ShiftLeft<8>(y)) +
         And(hn::ShiftRight<8>(x), low) * hn::ShiftRight<8>(y);
#endif
}

// Keeps GCC from turning a chain of integer additions into a tree, whose leaves would not fit in
// the registers.
template <typename V>
HWY_INLINE V Chained(V sum) {
#if FPEMU_X86
  asm("" : "+v"(sum.raw));
#endif
  return sum;
}

// sum + the four products of a's unsigned and b's signed bytes in each lane. No two neighbouring
// products may add up to more than 16 bits.
HWY_INLINE Ints DotQuads(Ints sum, Ints a, Ints b) {
#if FPEMU_VNNI
  // Highway 1.0.3 checks for this instruction, but does not let the compiler use it.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
#else
  return sum + DotPairs(BitCast(kI32, DotBytePairs(a, b)), Set(kI32, 0x00010001));
#endif
}

// Converts toward zero. Unlike ConvertTo, this spends no instructions on values out of range.
HWY_INLINE Ints CutToInts(Floats v) {
#if FPEMU_X86 && HWY_TARGET <= HWY_AVX3
  return Ints{_mm512_cvttps_epi32(v.raw)};
#elif FPEMU_X86 && HWY_TARGET == HWY_AVX2
  return Ints{_mm256_cvttps_epi32(v.raw)};
#elif FPEMU_X86
  return Ints{_mm_cvttps_epi32(v.raw)};
#else
  return ConvertTo(kI32, v);
#endif
}

// MulAdd rounds twice on targets with no such instruction; this never does.
HWY_INLINE Floats Fused(Floats a, Floats b, Floats c) {
#if (FPEMU_X86 && HWY_TARGET <= HWY_AVX2) || (HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_EMU128)
  return MulAdd(a, b, c);
#else
  HWY_ALIGN float lanes[3][kLanes];
  Store(a, kFloat, lanes[0]);
  Store(b, kFloat, lanes[1]);
  Store(c, kFloat, lanes[2]);
  for (int i = 0; i < kLanes; ++i) lanes[0][i] = std::fma(lanes[0][i], lanes[1][i], lanes[2][i]);
  return Load(kFloat, lanes[0]);
#endif
}

// The lower (0) or upper (1) half of the lanes.
template <typename V>
HWY_INLINE auto HalfOf(V v, int half) {
  const hn::Half<hn::DFromV<V>> d;
  return half == 0 ? LowerHalf(d, v) : UpperHalf(d, v);
}

template <typename V>
HWY_INLINE Doubles Widen(V v, int half) {
  return PromoteTo(kDouble, HalfOf(v, half));
}

// Rounds as the thread's mode says.
HWY_INLINE Floats Narrow(Doubles lower, Doubles upper) {
  const hn::Rebind<float, hn::ScalableTag<double>> d;
  return Combine(kFloat, DemoteTo(d, upper), DemoteTo(d, lower));
}

HWY_INLINE Doubles PowersOfTwo(Ints exponents, int half) {
  return BitCast(kDouble,
                 hn::ShiftLeft<52>(PromoteTo(kI64, HalfOf(exponents + Set(kI32, 1023), half))));
}

// The power of two at or below each magnitude; zero for zero.
HWY_INLINE Doubles Binade(Doubles v) {
  return And(v, BitCast(kDouble, Set(kI64, int64_t{0x7FF} << 52)));
}

// 2^exponent / power, for a power of two.
HWY_INLINE Doubles Inverse(Doubles power, int exponent) {
  return BitCast(kDouble, BitCast(kI64, Set(kDouble, 0x1p1023)) - BitCast(kI64, power) +
                              Set(kI64, exponent * (int64_t{1} << 52)));
}

// ANDed with a double, this cuts it toward zero to that many fraction bits.
HWY_INLINE Doubles FractionMask(int bits) {
  return BitCast(kDouble, Set(kI64, int64_t{-1} * (int64_t{1} << (52 - bits))));
}

}  // namespace fpemu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif  // FPEMU_HAS_SIMD

#endif  // the guard
