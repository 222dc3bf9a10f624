// The quantizer's kernels. Included by simd.cc once for each target.

HWY_BEFORE_NAMESPACE();
namespace fpemu::simd::HWY_NAMESPACE {

#if HWY_TARGET == HWY_SCALAR

inline uint32_t FiniteMaximumOnTarget(DType, const uint8_t*, int64_t) { return 0; }
inline void BlockMaximaOnTarget(DType, const uint8_t*, int64_t, int, uint32_t*) {}
inline void EncodeOnTarget(const Encoding&, DType, const uint8_t*, int64_t, const float*,
                           uint8_t*) {}

#else

namespace hn = hwy::HWY_NAMESPACE;

using Words = hn::CappedTag<int32_t, 16>;
using Unsigned = hn::RebindToUnsigned<Words>;
using Floats = hn::RebindToFloat<Words>;
using WordVector = hn::Vec<Words>;
using FloatVector = hn::Vec<Floats>;
constexpr int kWords = hn::MaxLanes(Words());

HWY_INLINE WordVector LoadWords(const uint8_t* bytes) {
  return BitCast(Words(), LoadU(hn::Repartition<uint8_t, Words>(), bytes));
}

// Magnitudes are ordered like their bits. `Item` is a signed integer as wide as an element.
template <typename Item>
HWY_INLINE WordVector LoadMagnitudes(const uint8_t* bytes) {
  return And(LoadWords(bytes), Set(Words(), sizeof(Item) == 2 ? 0x7FFF7FFF : 0x7FFFFFFF));
}

template <typename Item>
HWY_INLINE WordVector MaxOfItems(WordVector a, WordVector b) {
  const hn::Repartition<Item, Words> d;
  return BitCast(Words(), Max(BitCast(d, a), BitCast(d, b)));
}

template <typename Item>
HWY_INLINE WordVector MaxWithinWords(WordVector v) {
  if (sizeof(Item) == 4) return v;
  return Max(hn::ShiftRight<16>(v), And(v, Set(Words(), 0xFFFF)));
}

template <typename Item>
uint32_t FiniteMaximumOf(const uint8_t* x, int64_t count, Item infinity) {
  const hn::Repartition<Item, Words> d;
  auto largest = Zero(d);
  for (const uint8_t* end = x + count * sizeof(Item); x < end; x += 4 * kWords) {
    const auto v = BitCast(d, LoadMagnitudes<Item>(x));
    largest = Max(largest, IfThenElseZero(Lt(v, Set(d, infinity)), v));
  }
  return GetLane(MaxOfLanes(Words(), MaxWithinWords<Item>(BitCast(Words(), largest))));
}

inline uint32_t FiniteMaximumOnTarget(DType dtype, const uint8_t* x, int64_t count) {
  if (dtype == DType::kF32) return FiniteMaximumOf<int32_t>(x, count, 0x7F800000);
  return FiniteMaximumOf<int16_t>(x, count, dtype == DType::kF16 ? 0x7C00 : 0x7F80);
}

// Lane i gets the maxima over the i-th run of kRun words.
template <typename Item, int kRun>
HWY_INLINE WordVector MaximaOfRuns(const uint8_t* x) {
  if constexpr (kRun == 1) {
    return LoadMagnitudes<Item>(x);
  } else {
    const WordVector low = MaximaOfRuns<Item, kRun / 2>(x);
    const WordVector high = MaximaOfRuns<Item, kRun / 2>(x + 2 * kRun * kWords);
    return MaxOfItems<Item>(ConcatEven(Words(), high, low), ConcatOdd(Words(), high, low));
  }
}

template <typename Item, int kBlock>
void BlockMaximaOf(const uint8_t* x, int64_t count, uint32_t* maxima) {
  for (int64_t i = 0; i < count / kBlock; i += kWords) {
    const WordVector v =
        MaximaOfRuns<Item, kBlock * sizeof(Item) / 4>(x + i * kBlock * sizeof(Item));
    StoreU(BitCast(Unsigned(), MaxWithinWords<Item>(v)), Unsigned(), maxima + i);
  }
}

inline void BlockMaximaOnTarget(DType dtype, const uint8_t* x, int64_t count, int block,
                                uint32_t* maxima) {
  if (dtype == DType::kF32) {
    (block == 16 ? BlockMaximaOf<int32_t, 16> : BlockMaximaOf<int32_t, 32>)(x, count, maxima);
  } else {
    (block == 16 ? BlockMaximaOf<int16_t, 16> : BlockMaximaOf<int16_t, 32>)(x, count, maxima);
  }
}

// A finite f16 in the upper half of each word.
HWY_INLINE FloatVector WidenF16(WordVector upper) {
  const WordVector moved = And(hn::ShiftRight<3>(upper), Set(Words(), int32_t(0x8FFFE000)));
  return Mul(BitCast(Floats(), moved), Set(Floats(), 0x1p112F));
}

// Of 2 * kWords elements, those at even and those at odd places.
template <DType kType>
HWY_INLINE void LoadPairs(const uint8_t* x, int64_t pair, FloatVector& even, FloatVector& odd) {
  if constexpr (kType == DType::kF32) {
    const WordVector low = LoadWords(x + 8 * pair);
    const WordVector high = LoadWords(x + 8 * pair + 4 * kWords);
    even = BitCast(Floats(), ConcatEven(Words(), high, low));
    odd = BitCast(Floats(), ConcatOdd(Words(), high, low));
  } else if constexpr (kType == DType::kF16) {
    const WordVector both = LoadWords(x + 4 * pair);
    even = WidenF16(hn::ShiftLeft<16>(both));
    odd = WidenF16(both);
  } else {
    const WordVector both = LoadWords(x + 4 * pair);
    even = BitCast(Floats(), hn::ShiftLeft<16>(both));
    odd = BitCast(Floats(), And(both, Set(Words(), int32_t(0xFFFF0000))));
  }
}

// Rounds to a format by adding a power of two whose last place is the format's, in y's binade.
class Encoder {
 public:
  explicit HWY_INLINE Encoder(const Encoding& encoding)
      : largest_(Bits(MaxFinite(encoding.element))),
        smallest_normal_(Bits(PowerOfTwo(MinExponent(encoding.element)))),
        to_magic_(Set(Words(), (23 - encoding.element.mantissa_bits) << 23)),
        step_down_(Set(Words(), encoding.tie == Rounding::kNearestTowardZero ? 1 : 0)),
        sign_bit_(Set(Words(), static_cast<int32_t>(SignBit(encoding.element)))),
        sign_bias_(Set(Floats(), encoding.sign_bias)),
        shift_(23 - encoding.element.mantissa_bits),
        nudges_(encoding.tie != Rounding::kNearestEven) {}

  HWY_INLINE WordVector Code(FloatVector y) const {
    const Words d;
    WordVector size = Min(BitCast(d, Abs(y)), largest_);
    // A tie has even bits. Making them odd moves it to one side, and nothing else across it.
    if (nudges_) size = Or(Sub(Max(size, step_down_), step_down_), Set(d, 1));
    const WordVector binade = Max(And(size, Set(d, 0x7F800000)), smallest_normal_);
    const WordVector magic = Add(binade, to_magic_);
    const FloatVector sum = Add(BitCast(Floats(), size), BitCast(Floats(), magic));
    const WordVector code =
        Add(Sub(BitCast(d, sum), magic), ShiftRightSame(Sub(binade, smallest_normal_), shift_));
    return OrAnd(code, BroadcastSignBit(BitCast(d, Add(y, sign_bias_))), sign_bit_);
  }

 private:
  static HWY_INLINE WordVector Bits(double value) {
    return BitCast(Words(), Set(Floats(), static_cast<float>(value)));
  }

  WordVector largest_, smallest_normal_, to_magic_, step_down_, sign_bit_;
  FloatVector sign_bias_;
  int shift_;
  bool nudges_;
};

template <DType kType>
void EncodeFrom(const Encoding& encoding, const uint8_t* x, int64_t count, const float* factors,
                uint8_t* codes) {
  const Encoder encoder(encoding);
  const bool divides = encoding.divides;
  const bool packs = encoding.element == kE2M1;
  const int pairs_shift = encoding.block == 16 ? 3 : 4;
  const auto block_of_lane =
      IndicesFromVec(Floats(), ShiftRightSame(Iota(Words(), 0), pairs_shift));
  for (int64_t pair = 0; pair < count / 2; pair += kWords) {
    FloatVector even;
    FloatVector odd;
    LoadPairs<kType>(x, pair, even, odd);
    hwy::Prefetch(x + (2 * pair + kChunk) * (kType == DType::kF32 ? 4 : 2));
    const FloatVector factor =
        TableLookupLanes(LoadU(Floats(), factors + (pair >> pairs_shift)), block_of_lane);
    const auto low =
        BitCast(Unsigned(), encoder.Code(divides ? Div(even, factor) : Mul(even, factor)));
    const auto high =
        BitCast(Unsigned(), encoder.Code(divides ? Div(odd, factor) : Mul(odd, factor)));
    if (packs) {
      const hn::Rebind<uint8_t, Words> bytes;
      // Not TruncateTo, which gives wrong bytes on AVX3_DL in Highway 1.0.3.
      StoreU(U8FromU32(Or(low, hn::ShiftLeft<4>(high))), bytes, codes + pair);
    } else {
      const hn::Rebind<uint16_t, Words> pairs;
      StoreU(TruncateTo(pairs, Or(low, hn::ShiftLeft<8>(high))), pairs,
             reinterpret_cast<uint16_t*>(codes) + pair);
    }
  }
}

inline void EncodeOnTarget(const Encoding& encoding, DType dtype, const uint8_t* x, int64_t count,
                           const float* factors, uint8_t* codes) {
  const auto encode = dtype == DType::kF32   ? EncodeFrom<DType::kF32>
                      : dtype == DType::kF16 ? EncodeFrom<DType::kF16>
                                             : EncodeFrom<DType::kBf16>;
  encode(encoding, x, count, factors, codes);
}

#endif

}  // namespace fpemu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
