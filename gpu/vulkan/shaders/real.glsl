// Floating point in integers. Drivers differ in rounding, fusing, division and subnormals, and some
// have no doubles; none of that reaches this code.

const uint kFinite = 0;
const uint kInfinite = 1;
const uint kNan = 2;

// A finite one is worth magnitude * 2^exponent, with a magnitude below 2^63. Where an operation has
// to drop bits, it sets the lowest that it keeps, so that the rounding which follows is correct.
struct Real {
  uint64_t magnitude;  // 0 unless finite
  int exponent;
  bool negative;
  uint kind;
};

int MantissaBits(uint format) { return int(format & 255); }
int ExponentBits(uint format) { return int(format >> 8); }
int Bias(uint format) { return (1 << (ExponentBits(format) - 1)) - 1; }
uint SignBit(uint format) { return 1U << (ExponentBits(format) + MantissaBits(format)); }
uint NanCode(uint format) { return SignBit(format) - 1; }
uint InfinityCode(uint format) { return SignBit(format) - (1U << MantissaBits(format)); }

int BitWidth(uint64_t x) {
  const uvec2 words = unpackUint2x32(x);
  return words.y != 0 ? 33 + findMSB(words.y) : 1 + findMSB(words.x);
}

Real FromInteger(int64_t value, int exponent) {
  return Real(uint64_t(value < 0 ? -value : value), exponent, value < 0, kFinite);
}

bool IsZero(Real x) { return x.kind == kFinite && x.magnitude == 0; }

Real Decode(uint format, uint code) {
  const int bits = MantissaBits(format);
  const uint magnitude = code & NanCode(format);
  const bool negative = (code & SignBit(format)) != 0;
  if (magnitude >= InfinityCode(format)) {
    return Real(0, 0, negative, magnitude == InfinityCode(format) ? kInfinite : kNan);
  }
  const uint field = max(magnitude >> bits, 1);
  return Real(magnitude - ((field - 1) << bits), int(field) - Bias(format) - bits, negative,
              kFinite);
}

// magnitude / 2^shift as an integer, to nearest even or toward zero.
uint64_t ShiftRounded(uint64_t magnitude, int shift, bool toward_zero) {
  if (shift <= 0) return magnitude << min(-shift, 63);
  if (shift > 63) return 0;
  const uint64_t up = toward_zero ? 0UL : (1UL << (shift - 1)) - 1 + (magnitude >> shift & 1);
  return (magnitude + up) >> shift;
}

// Overflow gives infinity, also toward zero.
uint Encode(uint format, Real x, bool toward_zero) {
  if (x.kind == kNan) return NanCode(format);
  const int bits = MantissaBits(format);
  const int binade = max(BitWidth(x.magnitude) - 1 + x.exponent, 1 - Bias(format));
  const uint units = uint(ShiftRounded(x.magnitude, binade - bits - x.exponent, toward_zero));
  // The leading one adds 1 to the exponent field, and so does a carry out of the mantissa.
  uint code = (uint(binade + Bias(format) - 1) << bits) + units;
  if (binade > Bias(format)) code = InfinityCode(format);
  if (x.magnitude == 0) code = x.kind == kInfinite ? InfinityCode(format) : 0;
  return code | (x.negative ? SignBit(format) : 0);
}

uint Encode(uint format, Real x) { return Encode(format, x, false); }
Real RoundTo(uint format, Real x) { return Decode(format, Encode(format, x)); }

// With the leading one at bit 61. The magnitude must be below 2^62.
Real Normalized(Real x) {
  const int shift = 62 - BitWidth(x.magnitude);
  return Real(x.magnitude << shift, x.magnitude == 0 ? -100000 : x.exponent - shift, x.negative,
              x.kind);
}

// The operands have at most 53 significant bits.
Real Add(Real x, Real y) {
  const Real p = Normalized(x);
  const Real q = Normalized(y);
  const bool swap = q.exponent != p.exponent ? q.exponent > p.exponent : q.magnitude > p.magnitude;
  Real sum = swap ? q : p;
  const uint64_t small = swap ? p.magnitude : q.magnitude;
  const int shift = min(abs(p.exponent - q.exponent), 63);
  const uint64_t aligned = small >> shift | uint64_t(small >> shift << shift != small);
  sum.magnitude += x.negative == y.negative ? aligned : -aligned;
  if (sum.magnitude == 0) sum = Real(0, 0, x.negative && y.negative, kFinite);
  if (x.kind == kFinite && y.kind == kFinite) return sum;
  const bool opposed = x.kind == y.kind && x.negative != y.negative;
  return Real(0, 0, x.kind == kFinite ? y.negative : x.negative,
              opposed ? kNan : max(x.kind, y.kind));
}

// Exact. The magnitudes are below 2^24.
Real Multiply(Real x, Real y) {
  const uint kind = max(x.kind, y.kind);
  return Real(x.magnitude * y.magnitude, x.exponent + y.exponent, x.negative != y.negative,
              kind != kFinite && (IsZero(x) || IsZero(y)) ? kNan : kind);
}

// Good for rounding to f32. The magnitudes are below 2^24, and y is not zero.
Real Divide(Real x, Real y) {
  const Real p = Normalized(x);
  const uint64_t divisor = max(y.magnitude, 1UL);
  const uint64_t quotient = p.magnitude / divisor;
  const bool negative = x.negative != y.negative;
  if (y.kind != kFinite) {
    return Real(0, 0, negative, x.kind != kFinite || y.kind == kNan ? kNan : kFinite);
  }
  return Real(quotient | uint64_t(quotient * divisor != p.magnitude), p.exponent - y.exponent,
              negative, x.kind);
}
