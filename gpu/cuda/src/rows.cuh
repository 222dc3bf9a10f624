// How a lane reads an operand, for every kernel. A row is cut into pieces of kWidth elements, which
// 4 or 8 neighbouring lanes take in turns: with 4 lanes, lane 1 reads piece 1 in the first turn,
// piece 5 in the second, and so on. Each reader offers:
//
//   At(rows, batch, row, piece)       the lane's place: its piece of the first turn
//   Advance(rows, place, first)       from there, its piece of the turn that begins at `first`
//   Beside(place, step)               the same piece of another row
//   Load(place, inside)               zeros unless `inside`
//   ScaleOf(piece, rule)              what Widen needs to know of the whole piece
//   Widen(piece, scale, q)            its elements 4q to 4q + 3 as two pairs of 16-bit numbers,
//                                     divided by 2^kShortfall
//   IsModerate(piece)                 whether the reader `Moderate`, which leaves out the steps
//                                     that guard against overflow, gives the same values
#pragma once

#include <type_traits>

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

__device__ inline uint2 Multiply(uint2 a, uint32_t b) {
  return {Multiply(a.x, b), Multiply(a.y, b)};
}

// NaN if either is.
__device__ inline uint32_t Larger(uint32_t a, uint32_t b) {
  uint32_t d;
  asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
  return d;
}

// The larger magnitude, with either sign. NaN if either is.
__device__ inline uint32_t Farther(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 860
  uint32_t d;
  asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
  return d;
#else
  return Larger(a & ~kSigns, b & ~kSigns);
#endif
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
// They carry their own condition, or it would put a branch around each.
#define FPEMU_LOAD_IF(inside, load) \
  "{ .reg .pred inside; setp.ne.u32 inside, " inside ", 0; @inside ld.global.nc." load "; }"

__device__ inline uint4 LoadWords(const uint8_t* from, bool inside) {
  uint4 words = {};
  asm volatile(FPEMU_LOAD_IF("%5", "v4.u32 {%0, %1, %2, %3}, [%4]")
               : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
               : "l"(from), "r"(int{inside}));
  return words;
}

template <int Bytes>
__device__ uint32_t LoadBytes(const uint8_t* from, bool inside) {
  uint32_t bytes = 0;
  asm volatile(FPEMU_LOAD_IF("%2", "u%3 %0, [%1]")
               : "+r"(bytes)
               : "l"(from), "r"(int{inside}), "n"(8 * Bytes));
  return bytes;
}

#undef FPEMU_LOAD_IF

// With no condition.
__device__ inline uint4 LoadWords(const uint8_t* from) {
  uint4 words;
  asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(from));
  return words;
}

template <int Bytes>
__device__ uint32_t LoadBytes(const uint8_t* from) {
  uint32_t bytes;
  asm volatile("ld.global.nc.u%2 %0, [%1];" : "=r"(bytes) : "l"(from), "n"(8 * Bytes));
  return bytes;
}

__device__ inline uint32_t Word(const uint4& words, int j) {
  return j == 0 ? words.x : j == 1 ? words.y : j == 2 ? words.z : words.w;
}

// Two pairs, each in both halves of its word.
using Scale = uint2;

struct ModerateMxfp4Reader;

template <int Block, bool E8m0>
struct Fp4Reader {
  using Moderate = std::conditional_t<Block == 32, ModerateMxfp4Reader, Fp4Reader>;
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

  __device__ static Place Beside(const Place& place, const RowStep& step) {
    return {place.codes + step.codes, place.scales + step.scales};
  }

  __device__ static Piece Load(const Place& at, bool inside) {
    return {LoadWords(at.codes, inside), LoadBytes<kScales>(at.scales, inside)};
  }

  __device__ static bool IsModerate(const Piece& piece) {
    return Block != 32 || piece.scales <= 128;
  }

  // Of the first or the second 16 elements.
  __device__ static uint32_t ScaleByte(const Piece& piece, int half) {
    return kScales == 1 ? piece.scales : piece.scales >> (8 * half) & 0xFF;
  }

  // For each 16 elements.
  __device__ static Scale ScaleOf(const Piece& piece, const ScaleRule& = {}) {
    if constexpr (E8m0) return {WidenE8m0(ScaleByte(piece, 0)), WidenE8m0(ScaleByte(piece, 1))};
    const uint32_t bytes = Permute(piece.scales, 0, 0x4140) & Twice(0x7F);
    const uint32_t nan_exponents = ((bytes + Twice(1)) & Twice(0x80)) * 0xFF;
    return FromPlaced(bytes << 4 | nan_exponents);
  }

  // From two ue4m3 in bits 10 to 4 of each half. They come times 2^118, the most that bf16 has room
  // for.
  __device__ static Scale FromPlaced(uint32_t placed) {
    const uint32_t both = Multiply(Multiply(placed, Bf16Power(120)), Bf16Power(126 - kShortfall));
    Scale scale;  // in this form, which a multiplication can take as part of its operand
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
        "mov.b32 %0, {low, low}; mov.b32 %1, {high, high}; }"
        : "=r"(scale.x), "=r"(scale.y)
        : "r"(both));
    return scale;
  }

  // With its exponent and mantissa at bits 8 to 6, an e2m1 code is a bf16 of 2^-126 times its
  // value.
  __device__ static uint2 Tiny(const Piece& piece, int q) {
    const uint32_t word = Word(piece.codes, q / 2);
    // Each half gets its code in bits 7 to 4, below eight copies of its sign.
    const auto pair = [&](int byte) {
      return Permute(word << 4, word, 0xC480 + 0x1111 * byte) << 2 & Twice(0x81C0);
    };
    return {pair(q % 2 * 2), pair(q % 2 * 2 + 1)};
  }

  // Only the multiplication by an e8m0 can round, and it does so as ReadFactor does.
  __device__ static uint2 Scaled(uint2 tiny, const Scale& scale, int q) {
    return Multiply(E8m0 ? Multiply(tiny, Bf16Power(126)) : tiny, q < 4 ? scale.x : scale.y);
  }

  __device__ static uint2 Widen(const Piece& piece, const Scale& scale, int q) {
    return Scaled(Tiny(piece, q), scale, q);
  }

  __device__ static Place Advance(const Rows& rows, const Place& place, uint32_t first) {
    __builtin_assume(first % 4 == 0);
    return {place.codes + rows.codes.pieces.Offset(first),
            place.scales + rows.scales.pieces.Offset(first)};
  }
};

using Nvfp4Reader = Fp4Reader<16, false>;
using Mxfp4Reader = Fp4Reader<32, true>;

// For scales of at most 2. The scale times 2^126 then fits in bf16, so Widen needs only one
// multiplication.
struct ModerateMxfp4Reader : Mxfp4Reader {
  __device__ static Scale ScaleOf(const Piece& piece, const ScaleRule& = {}) {
    return {Twice((piece.scales + 126) << 7)};
  }
  __device__ static uint2 Scaled(uint2 tiny, const Scale& scale, int) {
    return Multiply(tiny, scale.x);
  }
  __device__ static uint2 Widen(const Piece& piece, const Scale& scale, int q) {
    return Scaled(Tiny(piece, q), scale, q);
  }
};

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

  __device__ static Place Beside(Place place, const RowStep& step) { return place + step.codes; }

  __device__ static Place Advance(const Rows&, Place place, uint32_t first) {
    return place + 2 * Width * first;
  }

  __device__ static Piece Load(Place place, bool inside) {
    asm("" : "+l"(place));  // so that the loads share one address
    Piece piece;
#pragma unroll
    for (int j = 0; j < Width / 8; ++j) {
      piece.words[j] = LoadWords(place + 16 * j, inside);
    }
    return piece;
  }
};

struct F16Reader : HalfReader<8> {
  using Moderate = F16Reader;
  static constexpr bool kBf16 = false;

  __device__ static bool IsModerate(const Piece&) { return true; }
  __device__ static Scale ScaleOf(const Piece&, const ScaleRule&) { return {}; }
  __device__ static uint2 Widen(const Piece& piece, const Scale&, int q) {
    return {piece[2 * q], piece[2 * q + 1]};
  }
};

struct ModerateQuantizingReader;

// bf16, rounded to the values of its MXFP4 form. A piece is a block, so no lane needs another's
// help.
struct QuantizingReader : HalfReader<32> {
  using Moderate = ModerateQuantizingReader;

  // The code of the largest magnitude.
  __device__ static uint32_t Largest(const Piece& piece) {
    uint32_t tree[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) tree[i] = piece[i];
#pragma unroll
    for (int i = 15; i > 0; --i) tree[(i - 1) / 2] = Farther(tree[(i - 1) / 2], tree[i]);
    return Farther(tree[0], tree[0] >> 16) & 0x7FFF;
  }

  __device__ static bool IsModerate(const Piece& piece) {
    return Largest(piece) < Bf16Power(120) >> 16;
  }

  // The scale and its reciprocal.
  __device__ static Scale ScaleOf(const Piece& piece, const ScaleRule& rule) {
    const uint32_t largest = Largest(piece);
    const uint32_t exponent = (largest + rule.carry) >> 7;
    uint32_t byte = max(exponent, 2U) - 2;
    if (exponent == 255) byte = rule.top;
    if (largest >= 0x7F80) byte = 255;
    return {WidenE8m0(byte), max(Twice((254 - byte) << 7), Twice(0x40))};
  }

  // Rounds a pair to the nearest `scale` times an e2m1 number, by adding and subtracting 96 times
  // the element's binade (the power of two at or below it, but at least `scale`). At that size,
  // neighbouring bf16 numbers are as far apart as e2m1's are at the element, and ties go the same
  // way. An element is below 7 times its scale, so nothing needs clamping.
  __device__ static uint32_t Round(uint32_t pair, uint32_t scale) {
    constexpr uint32_t k96 = Twice(0x42C0);
    const uint32_t binade = Larger(pair & Twice(0x7F80), scale);
    return Fma(binade, k96 | kSigns, Fma(binade, k96, pair));
  }

  __device__ static uint2 Widen(const Piece& piece, const Scale& scale, int q) {
    const uint2 scaled = Multiply({piece[2 * q], piece[2 * q + 1]}, scale.y);
    return Multiply({Round(scaled.x, Bf16Power(0)), Round(scaled.y, Bf16Power(0))}, scale.x);
  }
};

// Below 2^120, 96 times a binade is finite, and elements are rounded without being scaled.
struct ModerateQuantizingReader : QuantizingReader {
  __device__ static Scale ScaleOf(const Piece& piece, const ScaleRule& rule) {
    const int exponent = (Largest(piece) + rule.carry) & 0x7F80;
    return {Twice(max(exponent - (2 << 7), 0x40))};
  }
  __device__ static uint2 Widen(const Piece& piece, const Scale& scale, int q) {
    return {Round(piece[2 * q], scale.x), Round(piece[2 * q + 1], scale.x)};
  }
};

// Calls use() with the moderate forms of the readers if the whole warp finds its pieces `moderate`,
// and else with the readers themselves.
template <typename... Readers, typename Use>
__device__ void WithQuickest(bool moderate, Use use) {
  if constexpr (!(std::is_same_v<Readers, typename Readers::Moderate> && ...)) {
    if (__builtin_expect(__any_sync(~0U, !moderate), 0)) return use(Readers()...);
  }
  use(typename Readers::Moderate()...);
}

// Calls use(load(first)) for `first` = begin, begin + stride, ... below `end`. `next` is the first
// load, which the caller has made. With `Early`, each load is issued before the previous turn is
// used, to hide its latency. One load then goes past `end`, since the compiler would move a
// conditional load down behind the use.
template <bool Early, typename Turn, typename Load, typename Use>
__device__ void ForEachTurn(Turn next, int begin, int stride, int end, Load load, Use use) {
#pragma unroll 1
  for (int first = begin; first < end; first += stride) {
    const Turn now = next;
    if (Early) next = load(first + stride);
    use(now);
    if (!Early && first + stride < end) next = load(first + stride);
  }
}

// The outputs along N that 16 rows of a fragment make. For the dual GEMM its first 8 rows come from
// the gate and its last 8 from `up`, so that one thread ends with both sums of an output.
constexpr int FragmentWidth(const Output& out) { return out.epilogue.dual ? 8 : 16; }

// How far along N a lane's row number `i` of B is from its first.
constexpr int RowOfB(const Output& out, int i) {
  return i / 2 * FragmentWidth(out) + i % 2 * (FragmentWidth(out) - 8);
}

// The place of that row, from the place of the first.
template <typename Reader>
__device__ auto PlaceInB(const Product& p, typename Reader::Place place, int i) {
#pragma unroll
  for (int bit = 2; bit >= 0; --bit) {
    if ((i >> bit) % 2 == 1) place = Reader::Beside(place, p.steps[bit]);
  }
  return place;
}

// The true values of a widened pair, times 2^Extra.
template <typename Reader, int Extra = 0>
__device__ uint2 Restored(uint2 pairs) {
  constexpr uint32_t kPower = Bf16Power(Reader::kShortfall + Extra);
  if (kPower == Bf16Power(0)) return pairs;
  return Multiply(pairs, kPower);
}

}  // namespace fpemu::cuda
