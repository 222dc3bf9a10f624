// The exact sum on any format. Each output has a fixed-point number in memory, as digits of 32 bits
// whose carries wait until the end, and after them a word for the infinities that it has seen.
#version 460
#include "memory.glsl"
#include "real.glsl"
#include "factors.glsl"

// Products lie between 2^-298 and 2^286, and a step's window reaches less than 54 bits lower.
const int kLowestExponent = -352;

Longs Limb(uint i) {
  const Extent extent = p.extent;
  return Longs(p.state + 8UL * (i * extent.batches * extent.rows * extent.columns + output_index));
}

void Deposit(int64_t value, int exponent) {
  const uint position = exponent - kLowestExponent;
  const int64_t low = (value & 0xFFFFFFFFL) << position % 32;
  const int64_t high = (value >> 32 << position % 32) + (low >> 32);
  Limb(position / 32).at[0] += low & 0xFFFFFFFFL;
  Limb(position / 32 + 1).at[0] += high & 0xFFFFFFFFL;
  Limb(position / 32 + 2).at[0] += high >> 32;
}

// Products near the step's largest are added in a register, and only the others in memory. A
// product has at most fraction_bits + 3 bits, and 64 of them have 6 more.
uint AddStep(uint first) {
  int lead = 2 * kMinusZero;
  for (uint k = first; k < first + p.step; ++k) lead = max(lead, A(k).y + B(k).y);
  const int floor = lead - (54 - p.fraction_bits);
  uint seen = 0;
  int64_t near = 0;
  for (uint k = first; k < first + p.step; ++k) {
    const ivec2 x = A(k);
    const ivec2 y = B(k);
    const int64_t product = int64_t(x.x) * y.x;
    seen |= InfinitiesOf(x, y);
    if (x.y + y.y >= floor) {
      near += product << (x.y + y.y - floor);
    } else if (product != 0 && IsFinite(lead)) {
      Deposit(product, x.y + y.y - p.fraction_bits);
    }
  }
  if (near != 0 && IsFinite(lead)) Deposit(near, floor - p.fraction_bits);
  return seen;
}

// The two leading digits, and whether anything lies below them.
Real Total() {
  int64_t carry = 0;
  [[dont_unroll]] for (uint i = 0; i < kExactLimbs; ++i) carry = (carry + Limb(i).at[0]) >> 32;
  Real total = Real(0, 0, carry < 0, kFinite);
  uint previous = 0;
  uint dropped = 0;
  carry = 0;
  [[dont_unroll]] for (uint i = 0; i < kExactLimbs; ++i) {
    carry += total.negative ? -Limb(i).at[0] : Limb(i).at[0];
    const uint digit = uint(carry);
    carry >>= 32;
    if (digit != 0) {
      const bool sticky = (dropped | previous & 1) != 0;
      total.magnitude = packUint2x32(uvec2(previous, digit)) >> 1 | uint64_t(sticky);
      total.exponent = 32 * int(i) - 31 + kLowestExponent;
    }
    dropped |= previous;
    previous = digit;
  }
  return total;
}

void main() {
  if (!FindOutput()) return;
  uint seen = 0;
  if ((p.flags & kFirstRun) != 0) {
    [[dont_unroll]] for (uint i = 0; i <= kExactLimbs; ++i) Limb(i).at[0] = 0;
    const Real c = Decode(p.accumulator, InitialCode());
    seen = InfinitiesOf(c);
    Deposit(c.negative ? -int64_t(c.magnitude) : int64_t(c.magnitude), c.exponent);
  }
  seen |= uint(Limb(kExactLimbs).at[0]);
  for (uint k = 0; k < p.positions; k += p.step) seen |= AddStep(k);
  Limb(kExactLimbs).at[0] = seen;
  if ((p.flags & kLastRun) == 0) return;
  StoreWord(p.sums, at, seen != 0 ? CodeOfInfinities(seen) : Encode(p.accumulator, Total()));
}
