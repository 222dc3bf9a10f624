// Kernels that look bytes up and move them. Included by simd.cc once for each target. They are
// bound by memory, so 16 bytes at a time are enough.

HWY_BEFORE_NAMESPACE();
namespace fpemu::simd::HWY_NAMESPACE {

inline bool IsVectorTarget() { return HWY_TARGET != HWY_SCALAR; }

#if HWY_TARGET == HWY_SCALAR

inline void DecodeOnTarget(const uint8_t*, int, int, int64_t, const uint8_t*, const uint8_t*,
                           uint8_t*) {}
inline void ShuffleOnTarget(const Shuffle&, layout::Loop, layout::Loop, const uint8_t*, uint8_t*) {}
inline void ReorderOnTarget(bool, int, int64_t, const uint8_t*, uint8_t*) {}

#else

namespace hn = hwy::HWY_NAMESPACE;

using Bytes16 = hn::Full128<uint8_t>;
using ByteVector = hn::Vec<Bytes16>;

HWY_INLINE ByteVector LowNibbles(ByteVector v) { return And(v, Set(Bytes16(), 0x0F)); }

template <int kItemBytes>
HWY_INLINE void DecodeSixteen(const uint8_t* planes, ByteVector codes, uint8_t* values) {
  const Bytes16 d;
  ByteVector bytes[kItemBytes];
  for (int i = 0; i < kItemBytes; ++i)
    bytes[i] = TableLookupBytes(LoadU(d, planes + 16 * i), codes);
  if constexpr (kItemBytes == 2) {
    StoreInterleaved2(bytes[0], bytes[1], d, values);
  } else {
    StoreInterleaved4(bytes[0], bytes[1], bytes[2], bytes[3], d, values);
  }
}

template <int kItemBytes, int kBlock>
void DecodeBlocks(const uint8_t* planes, int64_t blocks, const uint8_t* codes,
                  const uint8_t* scales, uint8_t* values) {
  const Bytes16 d;
  constexpr int kStep = 32 / kBlock;
  for (int64_t i = 0; i < blocks; i += kStep, codes += 16, values += 32 * kItemBytes) {
    const ByteVector packed = LoadU(d, codes);
    const ByteVector even = LowNibbles(packed);
    const ByteVector odd = hn::ShiftRight<4>(packed);
    const uint8_t* first = planes + scales[i] * 16 * kItemBytes;
    const uint8_t* second = planes + scales[i + kStep - 1] * 16 * kItemBytes;
    DecodeSixteen<kItemBytes>(first, InterleaveLower(d, even, odd), values);
    DecodeSixteen<kItemBytes>(second, InterleaveUpper(d, even, odd), values + 16 * kItemBytes);
  }
}

inline void DecodeOnTarget(const uint8_t* planes, int item_bytes, int block, int64_t blocks,
                           const uint8_t* codes, const uint8_t* scales, uint8_t* values) {
  const auto decode = item_bytes == 2 ? (block == 16 ? DecodeBlocks<2, 16> : DecodeBlocks<2, 32>)
                                      : (block == 16 ? DecodeBlocks<4, 16> : DecodeBlocks<4, 32>);
  decode(planes, blocks, codes, scales, values);
}

// Interleaving two vectors makes the bit that tells them apart the lowest bit of the index within a
// vector, and the highest bit of that index takes its place.
template <int kExchanged>
void ShuffleVectors(const Shuffle& shuffle, layout::Loop outer, layout::Loop inner,
                    const uint8_t* from, uint8_t* to) {
  constexpr int kVectors = 1 << kExchanged;
  const Bytes16 d;
  const ByteVector before = LoadU(d, shuffle.before.data());
  const ByteVector after = LoadU(d, shuffle.after.data());
  // Copies, because a store of bytes could change anything that is read through a reference.
  const auto sources = shuffle.from;
  const auto targets = shuffle.to;
  for (int64_t i = 0; i < outer.size; ++i) {
    const uint8_t* source = from + i * outer.from;
    uint8_t* target = to + i * outer.to;
    for (int64_t j = 0; j < inner.size; ++j, source += inner.from, target += inner.to) {
      ByteVector v[kVectors];
#pragma GCC unroll 16
      for (int n = 0; n < kVectors; ++n)
        v[n] = TableLookupBytes(LoadU(d, source + sources[n]), before);
#pragma GCC unroll 4
      for (int stage = 0; stage < kExchanged; ++stage) {
#pragma GCC unroll 16
        for (int n = 0; n < kVectors; ++n) {
          if ((n >> stage & 1) != 0) continue;
          const ByteVector lower = InterleaveLower(d, v[n], v[n | 1 << stage]);
          v[n | 1 << stage] = InterleaveUpper(d, v[n], v[n | 1 << stage]);
          v[n] = lower;
        }
      }
#pragma GCC unroll 16
      for (int n = 0; n < kVectors; ++n)
        StoreU(TableLookupBytes(v[n], after), d, target + targets[n]);
    }
  }
}

inline void ShuffleOnTarget(const Shuffle& shuffle, layout::Loop outer, layout::Loop inner,
                            const uint8_t* from, uint8_t* to) {
  constexpr std::array kShuffles = {ShuffleVectors<0>, ShuffleVectors<1>, ShuffleVectors<2>,
                                    ShuffleVectors<3>, ShuffleVectors<4>};
  kShuffles[shuffle.exchanged](shuffle, outer, inner, from, to);
}

// Either way, a byte takes the same nibble of two source bytes: the low or the high one.
inline void ReorderOnTarget(bool to_ggml, int block, int64_t bytes, const uint8_t* from,
                            uint8_t* to) {
  const Bytes16 d;
  const int half = block / 2;
  uint8_t first[16], second[16], takes_high[16];
  for (int i = 0; i < 16; ++i) {
    const int start = i / half * half;
    const int j = i % half;
    first[i] = start + (to_ggml ? j / 2 : 2 * j % half);
    second[i] = first[i] + (to_ggml ? half / 2 : 1);
    takes_high[i] = (to_ggml ? j % 2 == 1 : 2 * j >= half) ? 0xFF : 0;
  }
  const ByteVector first_index = LoadU(d, first);
  const ByteVector second_index = LoadU(d, second);
  const auto high = MaskFromVec(LoadU(d, takes_high));
  for (int64_t i = 0; i < bytes; i += 16) {
    const ByteVector v = LoadU(d, from + i);
    const ByteVector a = TableLookupBytes(v, first_index);
    const ByteVector b = TableLookupBytes(v, second_index);
    StoreU(IfThenElse(high, Or(hn::ShiftRight<4>(a), And(b, Set(d, 0xF0))),
                      Or(LowNibbles(a), hn::ShiftLeft<4>(b))),
           d, to + i);
  }
}

#endif

}  // namespace fpemu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
