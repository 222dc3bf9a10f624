// How a lane reads an operand, for every kernel. A row is cut into pieces of kWidth elements, which
// 4 or 8 neighbouring lanes take in turns. Each reader offers:
//
//   At(rows, batch, row, piece)       the lane's place: its piece of the first turn
//   Load(rows, place, first, inside)  its piece of the turn that begins at `first`; zeros unless
//                                     `inside`
//   ScaleOf(piece, rule)              what Widen needs to know of the whole piece
//   Widen(piece, scale, q)            its elements 4q to 4q + 3 as two pairs of 16-bit numbers,
//                                     divided by 2^kShortfall
#pragma once

#include "launch.h"

namespace fpemu::cuda {

// ---- Pairs of bf16. None of these flushes subnormals.

constexpr uint32_t Twice(uint32_t code) { return code * 0x10001; }
constexpr uint32_t Bf16Power(int exponent) { return Twice((exponent + 127) << 7); }
inline constexpr uint32_t kSigns = Twice(0x8000);

__device__ inline uint32_t Fma(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t d;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

__device__ inline uint32_t Multiply(uint32_t a, uint32_t b) { return Fma(a, b, kSigns); }

// NaN if either is.
__device__ inline uint32_t Larger(uint32_t a, uint32_t b) {
  uint32_t d;
  asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
  return d;
}

__device__ inline uint32_t Magnitude(uint32_t a) {
  uint32_t d;
  asm("abs.bf16x2 %0, %1;" : "=r"(d) : "r"(a));
  return d;
}

// Unlike __byte_perm, a selector with bit 3 set fills its byte with the chosen byte's top bit.
__device__ inline uint32_t Permute(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t d;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(d) : "r"(low), "r"(high), "r"(selectors));
  return d;
}

// The byte 0 is a subnormal of bf16. The byte 255 starts as infinity, and infinity times 0 is NaN.
__device__ inline uint32_t WidenE8m0(uint32_t byte) {
  const uint32_t power = max(Twice(byte << 7), Twice(0x40));
  return Fma(power, 0, power);
}

// ---- Readers

// Loads are volatile, or the compiler would move those that are issued early down to their use.
__device__ inline uint4 LoadWords(const uint8_t* from, bool inside) {
  uint4 words = {};
  if (inside) {
    asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(from));
  }
  return words;
}

template <int Bytes>
__device__ uint32_t LoadBytes(const uint8_t* from, bool inside) {
  uint32_t bytes = 0;
  if (inside && Bytes == 1) asm volatile("ld.global.nc.u8 %0, [%1];" : "=r"(bytes) : "l"(from));
  if (inside && Bytes == 2) asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(bytes) : "l"(from));
  return bytes;
}

__device__ inline uint32_t Word(const uint4& words, int j) {
  return j == 0 ? words.x : j == 1 ? words.y : j == 2 ? words.z : words.w;
}

// Two pairs, each in both halves of its word.
using Scale = uint2;

template <int Block, bool E8m0>
struct Fp4Reader {
  static constexpr int kWidth = 32;
  static constexpr int kScales = kWidth / Block;
  static constexpr bool kE8m0 = E8m0;
  static constexpr bool kBf16 = true;
  static constexpr int kShortfall = E8m0 ? 0 : 8;

  struct Place {
    const uint8_t* codes;
    const uint8_t* scales;
  };
  struct Piece {
    uint4 codes;
    uint32_t scales;
  };

  __device__ static Place At(const Rows& rows, int batch, int row, uint32_t piece) {
    return {rows.codes.At(batch, row, piece), rows.scales.At(batch, row, piece)};
  }

  __device__ static Place ToUp(const Product& p, const Place& place) {
    return {place.codes + p.up_codes, place.scales + p.up_scales};
  }

  __device__ static Piece Load(const Rows& rows, const Place& place, int first, bool inside) {
    const Place at = Advance(rows, place, first);
    return {LoadWords(at.codes, inside), LoadBytes<kScales>(at.scales, inside)};
  }

  // Of the first or the second 16 elements.
  __device__ static uint32_t ScaleByte(const Piece& piece, int half) {
    return kScales == 1 ? piece.scales : piece.scales >> (8 * half) & 0xFF;
  }

  // For each 16 elements. A ue4m3 comes times 2^118, the most that bf16 has room for.
  __device__ static Scale ScaleOf(const Piece& piece, const ScaleRule& = {}) {
    if constexpr (E8m0) return {WidenE8m0(ScaleByte(piece, 0)), WidenE8m0(ScaleByte(piece, 1))};
    const uint32_t bytes = Permute(piece.scales, 0, 0x4140) & Twice(0x7F);
    const uint32_t nan_exponents = ((bytes + Twice(1)) & Twice(0x80)) * 0xFF;
    const uint32_t values = Multiply(bytes << 4 | nan_exponents, Bf16Power(120));
    const uint32_t both = Multiply(values, Bf16Power(126 - kShortfall));
    return {Permute(both, 0, 0x1010), Permute(both, 0, 0x3232)};
  }

  // With its exponent and mantissa at bits 8 to 6, an e2m1 code is a bf16 of 2^-126 times its
  // value. Only the multiplication by an e8m0 can round, and it does so as ReadFactor does.
  __device__ static uint2 Widen(const Piece& piece, const Scale& scale, int q) {
    const uint32_t word = Word(piece.codes, q / 2);
    const auto pair = [&](int byte) {
      // Each half gets its code in bits 7 to 4, below eight copies of its sign.
      uint32_t x = Permute(word << 4, word, 0xC480 + 0x1111 * byte) << 2 & Twice(0x81C0);
      if (E8m0) x = Multiply(x, Bf16Power(126));
      return Multiply(x, q < 4 ? scale.x : scale.y);
    };
    return {pair(q % 2 * 2), pair(q % 2 * 2 + 1)};
  }

  __device__ static Place Advance(const Rows& rows, const Place& place, uint32_t first) {
    __builtin_assume(first % 4 == 0);
    return {place.codes + rows.codes.pieces.Offset(first),
            place.scales + rows.scales.pieces.Offset(first)};
  }
};

using Nvfp4Reader = Fp4Reader<16, false>;
using Mxfp4Reader = Fp4Reader<32, true>;

// Rows of 16-bit numbers, each of which is contiguous.
template <int Width>
struct HalfReader {
  static constexpr int kWidth = Width;
  static constexpr int kShortfall = 0;

  using Place = const uint8_t*;
  struct Piece {
    uint4 words[Width / 8];

    __device__ uint32_t operator[](int pair) const { return Word(words[pair / 4], pair % 4); }
  };

  __device__ static Place At(const Rows& rows, int batch, int row, uint32_t piece) {
    const View& view = rows.codes;
    return view.data + batch * view.batch_stride +
           uint64_t{view.row.digits[0].stride} * static_cast<uint32_t>(view.first_row + row) +
           2 * Width * piece;
  }

  __device__ static Place ToUp(const Product& p, Place place) { return place + p.up_codes; }

  __device__ static Piece Load(const Rows&, Place place, uint32_t first, bool inside) {
    Piece piece;
#pragma unroll
    for (int j = 0; j < Width / 8; ++j) {
      piece.words[j] = LoadWords(place + 2 * Width * first + 16 * j, inside);
    }
    return piece;
  }
};

struct F16Reader : HalfReader<8> {
  static constexpr bool kBf16 = false;

  __device__ static Scale ScaleOf(const Piece&, const ScaleRule&) { return {}; }
  __device__ static uint2 Widen(const Piece& piece, const Scale&, int q) {
    return {piece[2 * q], piece[2 * q + 1]};
  }
};

// bf16, rounded to the values of its MXFP4 form. A piece is a block, so no lane needs another's
// help.
struct QuantizingReader : HalfReader<32> {
  // The scale and its reciprocal.
  __device__ static Scale ScaleOf(const Piece& piece, const ScaleRule& rule) {
    uint32_t tree[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) tree[i] = Magnitude(piece[i]);
#pragma unroll
    for (int i = 15; i > 0; --i) tree[(i - 1) / 2] = Larger(tree[(i - 1) / 2], tree[i]);
    const uint32_t largest = max(tree[0] >> 16, tree[0] & 0xFFFF);
    const uint32_t exponent = (largest + rule.carry) >> 7;
    uint32_t byte = max(exponent, 2U) - 2;
    if (exponent == 255) byte = rule.top;
    if (largest >= 0x7F80) byte = 255;
    return {WidenE8m0(byte), max(Twice((254 - byte) << 7), Twice(0x40))};
  }

  // A scaled element is below 7, so nothing needs clamping. At 96 times its binade, neighbouring
  // bf16 numbers are as far apart as e2m1's are at the element, and ties go the same way.
  __device__ static uint2 Widen(const Piece& piece, const Scale& scale, int q) {
    constexpr uint32_t k96 = Twice(0x42C0);
    const auto pair = [&](uint32_t x) {
      const uint32_t y = Multiply(x, scale.y);
      const uint32_t binade = Larger(y & Twice(0x7F80), Bf16Power(0));
      return Multiply(Fma(binade, k96 | kSigns, Fma(binade, k96, y)), scale.x);
    };
    return {pair(piece[2 * q]), pair(piece[2 * q + 1])};
  }
};

// Calls use(load(first)) for `first` = begin, begin + stride, ... below `end`. With `Early`, each
// load is under way while the one before it is used.
template <bool Early, typename Load, typename Use>
__device__ void ForEachTurn(int begin, int stride, int end, Load load, Use use) {
  if constexpr (Early) {
    if (begin >= end) return;
    auto next = load(begin);
#pragma unroll 1
    for (int first = begin; first < end; first += stride) {
      const auto now = next;
      if (first + stride < end) next = load(first + stride);
      use(now);
    }
  } else {
#pragma unroll 1
    for (int first = begin; first < end; first += stride) use(load(first));
  }
}

// The place in B of half `h` of a fragment whose lane has the column `n`. Beyond the edge it
// repeats the last row, and the result is dropped.
template <typename Reader>
__device__ auto PlaceInB(const Product& p, int batch, int n, int h, int lane) {
  const int row = min(p.out.epilogue.dual ? n : n + 8 * h, p.out.n - 1);
  const auto place = Reader::At(p.b, batch, row, lane % 4);
  return h == 0 ? place : Reader::ToUp(p, place);
}

// The true values of a widened pair, times 2^Extra.
template <typename Reader, int Extra = 0>
__device__ uint2 Restored(uint2 pairs) {
  constexpr uint32_t kPower = Bf16Power(Reader::kShortfall + Extra);
  if (kPower == Bf16Power(0)) return pairs;
  return {Multiply(pairs.x, kPower), Multiply(pairs.y, kPower)};
}

}  // namespace fpemu::cuda
