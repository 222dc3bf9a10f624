// FP4 by FP4, as the exact sum or under algorithm G. Each scale is an integer multiple of a unit
// that its row shares, so each sum is a 64-bit integer. An invocation holds 4 x 4 of them.
#version 460
#include "memory.glsl"
#include "real.glsl"
#include "fp4.glsl"

layout(local_size_x = 256) in;
layout(constant_id = 0) const uint kCuts = 0;  // algorithm G
layout(push_constant) uniform Constants { Fp4Params p; };

// The unit of a row of e8m0 scales lies this many binades under its largest.
const uint kSpread = 16;
// Among the bits of a row's scales: one is NaN, or too small for the unit.
const uint kUnfit = 1U << 31;

// By operand, group and row. The padding spreads the four groups over the banks.
shared uvec4 elements[2][4][kFp4Tile + 2];
shared int scales[2][4][kFp4Tile + 8];
shared uint top_scale[2][kFp4Tile];
shared uint scale_bits[2][kFp4Tile];  // the OR of those under which an element is not zero

bool IsE8m0(uint operand) { return (p.e8m0 >> operand & 1) != 0; }

// Sixteen codes and their scale.
uvec3 Fetch(Side side, Line line, uint group) {
  const Column column = ColumnOf(side, group);
  if (column.code == kPadding) return uvec3(0);
  const uint64_t address = line.codes + (column.code >> 3);
  uvec2 codes = uvec2(0);
  if (side.byte_step == 0) {
    codes = WordPairs(address).at[0];
  } else {
    [[dont_unroll]] for (uint i = 0; i < 4; ++i) {
      codes |= uvec2(LoadByte(address + uint64_t(i) * side.byte_step),
                     LoadByte(address + uint64_t(i + 4) * side.byte_step)) << 8 * i;
    }
  }
  return uvec3(codes, LoadByte(line.scales + column.scale));
}

// Of one group in every step.
uint LargestScale(Side side, Line line, uint group) {
  uint top = 0;
  for (uint step = 0; step < p.steps; ++step) {
    const Column column = ColumnOf(side, 4 * step + group);
    if (column.code != kPadding) top = max(top, LoadByte(line.scales + column.scale));
  }
  return top;
}

// The even elements, then the odd ones.
uvec2 SignedBytes(uint codes) {
  const uvec2 sizes = uvec2(Magnitudes(codes)) >> uvec2(0, 4) & kLowNibbles;
  const uvec2 signs = uvec2(codes) >> uvec2(3, 7) & 0x01010101U;
  // (127 - x + 1) ^ 128 is -x, and never carries into the next byte.
  return (sizes ^ signs * 127) + signs ^ signs * 128;
}

// Returns what the group adds to its row's scale_bits.
uint Stage(uint operand, uint group, uint row, uvec3 raw) {
  elements[operand][group][row] = uvec4(SignedBytes(raw.x), SignedBytes(raw.y));
  const bool live = ((raw.x | raw.y) & 0x77777777U) != 0;
  int scale = Ue4m3Integer(raw.z);
  bool unfit = (raw.z & 127) == 127;
  if (IsE8m0(operand)) {
    const uint below = top_scale[operand][row] - raw.z;
    scale = 1 << kSpread >> min(below, 31);
    unfit = raw.z == 255 || (live && below > kSpread);
  }
  scales[operand][group][row] = scale;
  return (live ? scale : 0) | (unfit ? kUnfit : 0);
}

// Cuts a sum toward zero to 24 significant bits, and notes its size, in units of 2^24, in `peak`.
// A negative sum counts as one smaller, which changes the width only of a power of two.
void Cut(inout int64_t sum, inout uint peak) {
  const uint sign = uint(sum >> 63);
  const uint excess = uint(sum >> 24) ^ sign;
  const uint dropped = (1U << (findMSB(excess) + 1 & 31)) - 1;
  sum = sum + int64_t(dropped & sign) & ~int64_t(dropped);
  peak |= excess;
}

// Whether algorithm G made each step C = RZ32(C + its exact sum), as Cut did.
//
// All terms are multiples of 2^lowest units, and cutting toward zero keeps C one. Alignment drops
// nothing if the grid is never coarser than that, whether the scales set it or C does. Nor may C
// overflow, or lose bits as a subnormal. A step adds less than 2^50 units, so a sum cannot outgrow
// `peak` without first showing in its top bits.
bool AlignmentCutNothing(uint a_bits, uint b_bits, uint peak, int unit) {
  if (a_bits == 0 || b_bits == 0) return true;
  const int lowest = findLSB(a_bits) + findLSB(b_bits);
  const int scale_lead = findMSB(a_bits | 8) + findMSB(b_bits | 8) + 2;  // 8: ue4m3's subnormals
  const int sum_lead = 25 + findMSB(peak);
  return peak < 1U << 30 && max(scale_lead, sum_lead) - p.grid_bits <= lowest &&
         unit + lowest >= -149 && unit + sum_lead < 128;
}

int UnitOf(uint operand, uint row) {
  return IsE8m0(operand) ? int(top_scale[operand][row] - kSpread) - 127 : kUe4m3Unit;
}

void Deliver(uvec2 in_tile, int64_t sum, uint peak) {
  const uvec3 at = uvec3(gl_WorkGroupID.z, gl_WorkGroupID.yx * kFp4Tile + in_tile);
  if (at.y >= p.extent.rows || at.z >= p.extent.columns) return;
  const uint a_bits = scale_bits[0][in_tile.x];
  const uint b_bits = scale_bits[1][in_tile.y];
  const int unit = UnitOf(0, in_tile.x) + UnitOf(1, in_tile.y) - 2;
  const bool sure = ((a_bits | b_bits) & kUnfit) == 0 &&
                    (kCuts == 0 || AlignmentCutNothing(a_bits, b_bits, peak, unit));
  StoreWord(p.sums, at, sure ? Encode(p.accumulator, FromInteger(sum, unit)) : kUnsure);
  if (!sure) Words(p.unsure).at[0] = 1;
}

void main() {
  // For loading, an invocation has one group of one row of each operand.
  const uint own_row = gl_LocalInvocationIndex / 4;
  const uint own_group = gl_LocalInvocationIndex % 4;
  const uvec2 last = uvec2(p.extent.rows, p.extent.columns) - 1;
  const uvec2 rows = min(gl_WorkGroupID.yx * kFp4Tile + own_row, last);
  const Line lines[] = {LineOf(p.a, gl_WorkGroupID.z, rows.x),
                        LineOf(p.b, gl_WorkGroupID.z, rows.y)};
  if (own_group < 2) top_scale[own_group][own_row] = scale_bits[own_group][own_row] = 0;
  barrier();
  if (IsE8m0(0)) atomicMax(top_scale[0][own_row], LargestScale(p.a, lines[0], own_group));
  if (IsE8m0(1)) atomicMax(top_scale[1][own_row], LargestScale(p.b, lines[1], own_group));

  const uvec2 corner = uvec2(gl_LocalInvocationIndex / 16, gl_LocalInvocationIndex % 16);
  int64_t sums[16];
  uint peaks[16];
  [[unroll]] for (uint i = 0; i < 16; ++i) {
    sums[i] = 0;
    peaks[i] = 0;
  }
  uvec2 bits = uvec2(0);
  uvec3 raw_a = Fetch(p.a, lines[0], own_group);
  uvec3 raw_b = Fetch(p.b, lines[1], own_group);
  for (uint step = 0; step < p.steps; ++step) {
    barrier();
    bits |= uvec2(Stage(0, own_group, own_row, raw_a), Stage(1, own_group, own_row, raw_b));
    barrier();
    const uint next = 4 * min(step + 1, p.steps - 1) + own_group;
    raw_a = Fetch(p.a, lines[0], next);
    raw_b = Fetch(p.b, lines[1], next);
    [[dont_unroll]] for (uint group = 0; group < 4; ++group) {
      uvec4 b[4];
      int b_scales[4];
      [[unroll]] for (uint j = 0; j < 4; ++j) {
        b[j] = elements[1][group][corner.y + 16 * j];
        b_scales[j] = scales[1][group][corner.y + 16 * j];
      }
      [[unroll]] for (uint i = 0; i < 4; ++i) {
        const uvec4 a = elements[0][group][corner.x + 16 * i];
        const int a_scale = scales[0][group][corner.x + 16 * i];
        [[unroll]] for (uint j = 0; j < 4; ++j) {
          // At most 2304, so it takes one scale within 32 bits.
          const int dot = DOT_SIGNED(a.x, b[j].x) + DOT_SIGNED(a.y, b[j].y) +
                          DOT_SIGNED(a.z, b[j].z) + DOT_SIGNED(a.w, b[j].w);
          sums[4 * i + j] += int64_t(dot * a_scale) * int64_t(b_scales[j]);
        }
      }
    }
    if (kCuts != 0) {
      [[unroll]] for (uint i = 0; i < 16; ++i) Cut(sums[i], peaks[i]);
    }
  }
  atomicOr(scale_bits[0][own_row], bits.x);
  atomicOr(scale_bits[1][own_row], bits.y);
  barrier();

  // Shifting the arrays down keeps them in registers, with one copy of Deliver.
  [[dont_unroll]] for (uint i = 0; i < 16; ++i) {
    Deliver(corner + 16 * uvec2(i / 4, i % 4), sums[0], peaks[0]);
    [[unroll]] for (uint j = 0; j < 15; ++j) {
      sums[j] = sums[j + 1];
      peaks[j] = peaks[j + 1];
    }
  }
}
