// How a lane reads an operand, for every kernel. A row is cut into pieces of kWidth elements. Each
// reader offers:
//
//   At(rows, batch, row, piece)      the lane's place: a piece below some power of two P
//   Load(rows, place, first, inside) the piece `first` further on, where P divides `first`; zeros
//                                    unless `inside`
//   Prefetch(rows, place, first)     brings it into L2
//   Widen(piece, j, rule, pairs)     its elements 8j to 8j + 7, as four pairs of 16-bit numbers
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

__device__ inline uint32_t Smaller(uint32_t a, uint32_t b) {
  uint32_t d;
  asm("min.bf16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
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

__device__ inline uint32_t WidenUe4m3(uint32_t byte) {
  const uint32_t magnitude = byte & 0x7F;
  return magnitude == 0x7F ? Twice(0x7FFF) : Multiply(Twice(magnitude << 4), Bf16Power(120));
}

// ---- Readers

__device__ inline uint4 LoadWords(const uint8_t* from, bool inside) {
  return inside ? __ldg(reinterpret_cast<const uint4*>(from)) : uint4{};
}

__device__ inline uint32_t Word(const uint4& words, int j) {
  return j == 0 ? words.x : j == 1 ? words.y : j == 2 ? words.z : words.w;
}

__device__ inline void PrefetchLine(const uint8_t* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

template <int Block, bool E8m0>
struct Fp4Reader {
  static constexpr int kWidth = 32;
  static constexpr int kScales = kWidth / Block;
  static constexpr bool kE8m0 = E8m0;
  static constexpr bool kBf16 = true;

  struct Place {
    const uint8_t* codes;
    const uint8_t* scales;
  };
  struct Piece {
    uint4 codes;
    uint32_t scales;
  };

  __device__ static Place At(const Rows& rows, int batch, int row, int piece) {
    return {rows.codes.At(batch, row, 16 * piece), rows.scales.At(batch, row, kScales * piece)};
  }

  __device__ static Piece Load(const Rows& rows, const Place& place, int first, bool inside) {
    const Place at = Advance(rows, place, first);
    Piece piece = {LoadWords(at.codes, inside), 0};
    if (inside) {
      piece.scales =
          kScales == 1 ? __ldg(at.scales) : __ldg(reinterpret_cast<const uint16_t*>(at.scales));
    }
    return piece;
  }

  __device__ static void Prefetch(const Rows& rows, const Place& place, int first) {
    const Place at = Advance(rows, place, first);
    PrefetchLine(at.codes);
    PrefetchLine(at.scales);
  }

  // Of the elements 8j to 8j + 7.
  __device__ static uint32_t ScaleByte(const Piece& piece, int j) {
    return kScales == 1 ? piece.scales : piece.scales >> (j / 2 * 8) & 0xFF;
  }

  // With its exponent and mantissa at bits 8 to 6, an e2m1 code is a bf16 of 2^-126 times its
  // value. Only the multiplication by the scale can round, and it does so as ReadFactor does.
  __device__ static void Widen(const Piece& piece, int j, const ScaleRule&, uint32_t (&pairs)[4]) {
    const uint32_t scale = E8m0 ? WidenE8m0(ScaleByte(piece, j)) : WidenUe4m3(ScaleByte(piece, j));
    const uint32_t word = Word(piece.codes, j);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Each half gets its code in bits 7 to 4, below eight copies of its sign.
      const uint32_t halves = Permute(word << 4, word, 0xC480 + 0x1111 * i);
      pairs[i] = Multiply(Multiply(halves << 2 & Twice(0x81C0), Bf16Power(126)), scale);
    }
  }

 private:
  __device__ static Place Advance(const Rows& rows, const Place& place, int first) {
    return {place.codes + rows.codes.column.Offset(16 * first),
            place.scales + rows.scales.column.Offset(kScales * first)};
  }
};

using Nvfp4Reader = Fp4Reader<16, false>;
using Mxfp4Reader = Fp4Reader<32, true>;

// Rows of 16-bit numbers, each of which is contiguous.
template <int Width>
struct HalfReader {
  static constexpr int kWidth = Width;

  using Place = const uint8_t*;
  struct Piece {
    uint4 words[Width / 8];
  };

  __device__ static Place At(const Rows& rows, int batch, int row, int piece) {
    return rows.codes.At(batch, row, 0) + 2 * Width * piece;
  }

  __device__ static Piece Load(const Rows&, Place place, int first, bool inside) {
    Piece piece;
#pragma unroll
    for (int j = 0; j < Width / 8; ++j) {
      piece.words[j] = LoadWords(place + int64_t{2 * Width} * first + 16 * j, inside);
    }
    return piece;
  }

  __device__ static void Prefetch(const Rows&, Place, int) {}
};

struct F16Reader : HalfReader<8> {
  static constexpr bool kBf16 = false;

  __device__ static void Widen(const Piece& piece, int j, const ScaleRule&, uint32_t (&pairs)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = Word(piece.words[j], i);
  }
};

// bf16, rounded to the values of its MXFP4 form. A piece is a block, so no lane needs another's
// help.
struct QuantizingReader : HalfReader<32> {
  __device__ static void Widen(const Piece& piece, int j, const ScaleRule& rule,
                               uint32_t (&pairs)[4]) {
    const uint32_t byte = ScaleByte(piece, rule);
    const uint32_t scale = WidenE8m0(byte);
    const uint32_t inverse = max(Twice((254 - byte) << 7), Twice(0x40));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t x = Word(piece.words[j], i);
      const uint32_t y = Smaller(Multiply(x & ~kSigns, inverse), Twice(0x40C0));  // at most 6
      // At 64 times y's binade, neighbouring bf16 numbers are as far apart as e2m1's are at y.
      const uint32_t binade = Larger(y & Twice(0x7F80), Bf16Power(0));
      const uint32_t rounded = Fma(binade, Bf16Power(6) | kSigns, Fma(binade, Bf16Power(6), y));
      pairs[i] = Multiply(rounded, scale | (x & kSigns));
    }
  }

 private:
  __device__ static uint32_t ScaleByte(const Piece& piece, const ScaleRule& rule) {
    uint32_t both = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) both = Larger(both, Word(piece.words[i / 4], i % 4) & ~kSigns);
    const uint32_t largest = max(both >> 16, both & 0xFFFF);
    const uint32_t exponent = (largest + rule.carry) >> 7;
    return largest >= 0x7F80 ? 255 : exponent == 255 ? rule.top : max(exponent, 2U) - 2;
  }
};

}  // namespace fpemu::cuda
