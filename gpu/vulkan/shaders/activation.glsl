// Exp and Gate of emu/epilogue.h, operation for operation, with doubles made of integers.

Real F32(Real x) { return RoundTo(kFormatF32, x); }

// x < y, for f32 codes.
bool Less(uint x, uint y) {
  const ivec2 sizes = ivec2(uvec2(x, y) & 0x7FFFFFFF);
  const ivec2 ordered = mix(sizes, -sizes, lessThan(ivec2(x, y), ivec2(0)));
  return max(sizes.x, sizes.y) <= 0x7F800000 && ordered.x < ordered.y;
}

// No double here comes near either end of the range.
Real F64(Real x) {
  const int shift = BitWidth(x.magnitude) - 53;
  return Real(ShiftRounded(x.magnitude, shift, false), x.exponent + shift, x.negative, kFinite);
}

Real DoubleOf(uint64_t bits) {
  return Real(bits & (1UL << 52) - 1 | 1UL << 52, int(bits >> 52) - 1075, false, kFinite);
}

Real MultiplyDoubles(Real x, Real y) {
  const Real p = Normalized(x);
  const Real q = Normalized(y);
  const u64vec2 a = u64vec2(unpackUint2x32(p.magnitude));
  const u64vec2 b = u64vec2(unpackUint2x32(q.magnitude));
  const uint64_t low = a.x * b.x;
  const uint64_t middle = a.x * b.y + a.y * b.x + (low >> 32);
  const uint64_t high = a.y * b.y + (middle >> 32);
  return F64(Real(high | uint64_t(uint(low | middle) != 0), p.exponent + q.exponent + 64,
                  x.negative != y.negative, kFinite));
}

// x * y + z, rounded twice.
Real MultiplyThenAdd(Real x, Real y, Real z) { return F64(Add(MultiplyDoubles(x, y), z)); }

const uint64_t kLog2E = 0x3FF71547652B82FEUL;
const uint64_t kLn2[] = {0x3FE62E42FEE00000UL, 0x3DEA39EF35793C76UL};
// 1 / 2! to 1 / 13!
const uint64_t kTaylor[] = {0x3FE0000000000000UL, 0x3FC5555555555555UL, 0x3FA5555555555555UL,
                            0x3F81111111111111UL, 0x3F56C16C16C16C17UL, 0x3F2A01A01A01A01AUL,
                            0x3EFA01A01A01A01AUL, 0x3EC71DE3A556C734UL, 0x3E927E4FB7789F5CUL,
                            0x3E5AE64567F544E4UL, 0x3E21EED8EFF8D898UL, 0x3DE6124613A86D09UL};

Real Exp(uint code) {
  const uint k89 = 0x42B20000U;
  const uint kMinus104 = 0xC2D00000U;
  Real r = Decode(kFormatF32, code);
  if (!Less(code, k89)) return Real(0, 0, false, max(r.kind, kInfinite));
  if (Less(code, kMinus104)) return FromInteger(0, 0);
  const Real biased = MultiplyThenAdd(r, DoubleOf(kLog2E), FromInteger(401, -1));
  const int n = int(biased.magnitude >> -biased.exponent) - 200;
  // Not by FromInteger: lavapipe 22.3 gets that wrong for a negative integer of 32 bits.
  const Real minus_n = Real(abs(n), 0, n > 0, kFinite);
  [[dont_unroll]] for (int i = 0; i < 2; ++i) {
    r = MultiplyThenAdd(minus_n, DoubleOf(kLn2[i]), r);
  }
  const Real s = MultiplyDoubles(r, r);
  // The two series take turns, so that their code is there once.
  Real odd = DoubleOf(kTaylor[11]);
  Real even = DoubleOf(kTaylor[10]);
  [[dont_unroll]] for (int i = 9; i >= 0; --i) {
    const Real next = MultiplyThenAdd(s, odd, DoubleOf(kTaylor[i]));
    odd = even;
    even = next;
  }
  Real power = F64(Add(FromInteger(1, 0), MultiplyThenAdd(s, MultiplyThenAdd(r, odd, even), r)));
  power.exponent += n;
  return F32(power);
}

// All arguments are f32 codes.
Real Gate(uint slope, uint limit, uint shift, uint gate, uint up) {
  const uint kSign = SignBit(kFormatF32);
  if (Less(limit, gate)) gate = limit;
  if (Less(limit, up)) up = limit;
  if (Less(up, limit ^ kSign)) up = limit ^ kSign;
  const Real g = Decode(kFormatF32, gate);
  Real u = Decode(kFormatF32, up);
  if ((shift & ~kSign) != 0) u = F32(Add(u, Decode(kFormatF32, shift)));
  const Real power = Exp(Encode(kFormatF32, Multiply(Decode(kFormatF32, slope), g)) ^ kSign);
  return F32(Multiply(F32(Divide(g, F32(Add(FromInteger(1, 0), power)))), u));
}
