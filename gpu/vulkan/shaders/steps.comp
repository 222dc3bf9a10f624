// Every algorithm but the exact sum, on any format: the steps of emu/step.h.
#version 460
#include "memory.glsl"
#include "real.glsl"
#include "factors.glsl"

// As in enum Algorithm.
const uint kFp32 = 1, kT = 2, kG = 3, kH = 4, kR = 5, kR8 = 6, kW = 7, kX4 = 8, kX8 = 9;
layout(constant_id = 0) const uint kAlgorithm = kT;

int64_t ShiftFloor(int64_t value, int shift) {
  return shift >= 0 ? value << min(shift, 63) : value >> min(-shift, 63);
}

int64_t Signed(Real x) { return x.negative ? -int64_t(x.magnitude) : int64_t(x.magnitude); }

// One product on the grid of T or R, `below` binades under the lead. It has at most F + 2 bits.
int CutProduct(int product, int below) {
  const int magnitude = abs(product) << (p.grid_bits - p.fraction_bits) >> clamp(below, 0, 31);
  return product < 0 ? -magnitude : magnitude;
}

// H takes every other pair of positions.
uint Nth(uint first, uint i) { return first + (kAlgorithm == kH ? i / 2 * 4 + i % 2 : i); }

uint AlignedStep(uint first, uint count, uint c_code) {
  Real c = Decode(p.accumulator, c_code);
  const int mantissa_bits = MantissaBits(p.accumulator);
  int lead = c.magnitude != 0 ? max(c.exponent + mantissa_bits, p.min_exponent) : p.min_exponent;
  // Every step is a multiple of four long, and loads that go out together wait only once.
  for (uint i = 0; i < count; i += 4) {
    [[unroll]] for (uint j = 0; j < 4; ++j) {
      lead = max(lead, A(Nth(first, i + j)).y + B(Nth(first, i + j)).y);
    }
  }
  if (!IsFinite(lead) || c.kind != kFinite) {
    uint seen = InfinitiesOf(c);
    for (uint i = 0; i < count; ++i) seen |= InfinitiesOf(A(Nth(first, i)), B(Nth(first, i)));
    return CodeOfInfinities(seen);
  }

  const int grid = lead - p.grid_bits;
  c.magnitude = ShiftRounded(c.magnitude, grid - c.exponent, true);
  int64_t sum = Signed(c);
  if (kAlgorithm == kG) {
    for (uint group = first; group < first + count; group += 16) {
      int term = 0;
      int nominal = kPlusZero;  // all non-zero products of a group have the same
      for (uint k = group; k < group + 16; ++k) {
        const ivec2 x = A(k);
        const ivec2 y = B(k);
        term += x.x * y.x;
        nominal = max(nominal, x.y + y.y);
      }
      const int64_t size = ShiftFloor(abs(term), nominal - p.fraction_bits - grid);
      sum += term < 0 ? -size : size;
    }
  } else {
    for (uint i = 0; i < count; i += 4) {
      int four = 0;
      [[unroll]] for (uint j = 0; j < 4; ++j) {
        const ivec2 x = A(Nth(first, i + j));
        const ivec2 y = B(Nth(first, i + j));
        four += CutProduct(x.x * y.x, lead - x.y - y.y);
      }
      sum += four;
    }
  }
  const uint code = Encode(p.accumulator, FromInteger(sum, grid), p.accumulator == kFormatF32) &
                    ~0U << (mantissa_bits - p.result_bits);
  return code == SignBit(p.accumulator) ? 0 : code;
}

uint HalvedStep(uint first, uint c) {
  uint sum = 0;
  [[dont_unroll]] for (uint offset = 0; offset < 4; offset += 2) {
    sum = AlignedStep(first + offset, p.step / 2, sum);
  }
  return Encode(p.accumulator, Add(Decode(p.accumulator, sum), Decode(p.accumulator, c)));
}

uint RoundedStep(uint first, uint c_code) {
  const int kGuardBits = 8;
  const int kKeptBits = 31;
  const uint sets = kAlgorithm == kR8 ? 2 : 1;
  const Real c = Decode(kFormatF32, c_code);
  uint seen = InfinitiesOf(c);
  int product_lead = 2 * kMinusZero;
  int64_t products = 0;
  for (uint set = 0; set < sets; ++set) {
    int lead = 2 * kMinusZero;
    for (uint k = first + set; k < first + p.step; k += sets) {
      const ivec2 x = A(k);
      const ivec2 y = B(k);
      const int product = x.x * y.x;
      lead = max(lead, x.y + y.y);
      seen |= InfinitiesOf(x, y);
      if (findMSB(abs(product)) + x.y + y.y - p.fraction_bits >= 128) {
        seen |= product < 0 ? kMinusInfinity : kPlusInfinity;
      }
    }
    int sum = 0;
    for (uint k = first + set; k < first + p.step; k += sets) {
      sum += CutProduct(A(k).x * B(k).x, lead - A(k).y - B(k).y);
    }
    const int both = max(lead, product_lead);
    products = ShiftFloor(products, product_lead - both) + ShiftFloor(sum, lead - both);
    product_lead = both;
  }
  if (seen != 0) return CodeOfInfinities(seen);

  const int c_lead = c.exponent + 23;
  const int lead = max(product_lead, c_lead);
  int64_t sum = ShiftFloor(products, product_lead - lead + kGuardBits);
  if (sets == 1 || c_lead >= lead - p.grid_bits - 1) {
    sum += ShiftFloor(Signed(c), c.exponent + p.grid_bits - lead) << kGuardBits;
  }
  const int exponent = lead - p.grid_bits - kGuardBits;
  const int top = BitWidth(FromInteger(sum, 0).magnitude) - 1 + exponent;
  const int excess = max(max(top, -126) - kKeptBits - exponent, 0);
  return Encode(kFormatF32, FromInteger(ShiftFloor(sum, -excess), exponent + excess));
}

// X4 and X8 take the products 0 to 3, 8 to 11, 4 to 7 and 12 to 15.
uint FlooredSource(uint position) {
  if (kAlgorithm == kW) return position;
  return (position & ~12U) | (position & 4) << 1 | (position & 8) >> 1;
}

uint FlooredSum(uint first, uint size, uint c_code) {
  const int kExtraBitsOfC = 2;
  const Real c = Decode(kFormatF32, c_code);
  uint seen = InfinitiesOf(c);
  int grid = c.exponent + 23 - p.grid_bits - kExtraBitsOfC;
  int grids[2];
  int sums[2];
  [[unroll]] for (uint part = 0; part < 2; ++part) {
    const uint begin = FlooredSource(first + part * size / 2);
    int lead = 2 * kMinusZero;
    for (uint k = begin; k < begin + size / 2; ++k) {
      lead = max(lead, A(k).y + B(k).y);
      seen |= InfinitiesOf(A(k), B(k));
    }
    sums[part] = 0;
    for (uint k = begin; k < begin + size / 2; ++k) {
      const int below = clamp(lead - A(k).y - B(k).y, 0, 31);
      sums[part] += A(k).x * B(k).x << (p.grid_bits - p.fraction_bits) >> below;
    }
    grids[part] = lead - p.grid_bits;
    grid = max(grid, grids[part]);
  }
  if (seen != 0) return CodeOfInfinities(seen);

  int64_t sum = ShiftFloor(sums[0], grids[0] - grid) + ShiftFloor(sums[1], grids[1] - grid);
  if (ShiftRounded(c.magnitude, grid - c.exponent, true) != 0 || grid <= -126) {
    sum += ShiftFloor(Signed(c), c.exponent - grid);
  }
  const uint code = Encode(kFormatF32, FromInteger(sum, grid));
  return code == SignBit(kFormatF32) ? 0 : code;
}

uint FlooredStep(uint first, uint c) {
  const uint size = kAlgorithm == kX4 ? 4 : kAlgorithm == kX8 ? 8 : p.step;
  [[dont_unroll]] for (uint i = 0; i < p.step; i += size) c = FlooredSum(first + i, size, c);
  return c;
}

// A factor as an f32, which a scale can push out of range.
Real AsF32(ivec2 x, int fraction_bits) {
  if (x.y == kNotFinite) return Real(0, 0, x.x < 0, x.x == 0 ? kNan : kInfinite);
  return RoundTo(kFormatF32,
                 Real(abs(x.x), x.y - fraction_bits, x.x < 0 || x.y == kMinusZero, kFinite));
}

// This unit has no grid, so `grid_bits` carries A's share of the fraction bits.
uint FusedStep(uint k, uint c) {
  const Real product =
      Multiply(AsF32(A(k), p.grid_bits), AsF32(B(k), p.fraction_bits - p.grid_bits));
  return Encode(kFormatF32, Add(product, Decode(kFormatF32, c)));
}

void main() {
  if (!FindOutput()) return;
  uint c = (p.flags & kFirstRun) != 0 ? InitialCode() : Words(p.state).at[output_index];
  for (uint k = 0; k < p.positions; k += kAlgorithm == kFp32 ? 1 : p.step) {
    if (kAlgorithm == kFp32) c = FusedStep(k, c);
    if (kAlgorithm == kT || kAlgorithm == kG) c = AlignedStep(k, p.step, c);
    if (kAlgorithm == kH) c = HalvedStep(k, c);
    if (kAlgorithm == kR || kAlgorithm == kR8) c = RoundedStep(k, c);
    if (kAlgorithm == kW || kAlgorithm == kX4 || kAlgorithm == kX8) c = FlooredStep(k, c);
  }
  if ((p.flags & kLastRun) != 0) {
    StoreWord(p.sums, at, c);
  } else {
    Words(p.state).at[output_index] = c;
  }
}
