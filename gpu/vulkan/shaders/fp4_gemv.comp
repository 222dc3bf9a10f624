// The exact NVFP4 product of a matrix with a few vectors. The sum is an integer, so its order is
// free: kLanes invocations share four rows, and each takes 64 elements of them at a time.
#version 460
#include "memory.glsl"
#include "real.glsl"
#include "fp4.glsl"

layout(local_size_x = kLinearGroup) in;
layout(constant_id = 0) const uint kLanes = 32;
layout(push_constant) uniform Constants { GemvParams p; };

shared int scale_values[128];
shared int64_t lane_sums[kLinearGroup * kGemvRows];  // by team, row and lane
shared int64_t quad_sums[kLinearGroup];
shared uint nan_seen;

struct Step {
  uvec4 codes[2];
  uint scales;
};

Step Fetch(Line line, Column column) {
  WordQuads codes = WordQuads(line.codes + (column.code >> 3));
  return Step(uvec4[](codes.at[0], codes.at[1]), LoadWord(line.scales + column.scale));
}

// Sets the top bit of each byte that is a NaN.
uint Nans(uint scales) { return (scales & 0x7F7F7F7FU) + 0x01010101U; }

// A team's rows are 32 apart, because the scales of such rows are neighbours in blocked_128x4.
uint RowOf(uint team_in_group, uint i) {
  const uint team = gl_WorkGroupID.x * (kLinearGroup / kLanes) + team_in_group;
  return team / 32 * 32 * kGemvRows + team % 32 + 32 * i;
}

void main() {
  const uint own = gl_LocalInvocationIndex;
  const uint team = own / kLanes;
  Line lines[kGemvRows];
  int64_t sums[kGemvRows];
  [[unroll]] for (uint i = 0; i < kGemvRows; ++i) {
    lines[i] = LineOf(p.a, gl_WorkGroupID.z, min(RowOf(team, i), p.rows - 1));
    sums[i] = 0;
  }
  const Line vector = LineOf(p.b, gl_WorkGroupID.z, gl_WorkGroupID.y);
  uint step = own % kLanes;
  Column a_column = ColumnOf(p.a, min(step, p.steps - 1));
  Column b_column = ColumnOf(p.b, min(step, p.steps - 1));
  scale_values[own] = Ue4m3Integer(own);
  if (own == 0) nan_seen = 0;
  barrier();

  uint nans = 0;
  while (step < p.steps) {
    const Step b = Fetch(vector, b_column);
    Step a[kGemvRows];
    [[unroll]] for (uint i = 0; i < kGemvRows; ++i) a[i] = Fetch(lines[i], a_column);
    step += kLanes;
    a_column = ColumnOf(p.a, min(step, p.steps - 1));
    b_column = ColumnOf(p.b, min(step, p.steps - 1));
    nans |= Nans(b.scales);
    [[unroll]] for (uint i = 0; i < kGemvRows; ++i) nans |= Nans(a[i].scales);

    [[unroll]] for (uint group = 0; group < 4; ++group) {
      const int b_scale = scale_values[b.scales >> 8 * group & 127];
      [[unroll]] for (uint i = 0; i < kGemvRows; ++i) {
        // Sixteen times the positive and the negative products: A's nibbles stay where they are,
        // and meet B's in the other half of the byte.
        uint plus = 0;
        uint minus = 0;
        [[unroll]] for (uint word = 2 * group; word < 2 * group + 2; ++word) {
          const uint x = a[i].codes[word / 4][word % 4];
          const uint y = b.codes[word / 4][word % 4];
          const uint even = (Magnitudes(y) & kLowNibbles) << 4;
          const uint odd = Magnitudes(y) >> 4 & kLowNibbles;
          const uint sizes = Magnitudes(x);
          const uint negative = Negatives(x ^ y);
          plus += DOT_UNSIGNED(sizes & ~negative & kLowNibbles, even);
          plus += DOT_UNSIGNED(sizes & ~negative & ~kLowNibbles, odd);
          minus += DOT_UNSIGNED(sizes & negative & kLowNibbles, even);
          minus += DOT_UNSIGNED(sizes & negative & ~kLowNibbles, odd);
        }
        const int a_scale = scale_values[a[i].scales >> 8 * group & 127];
        sums[i] += int64_t((int(plus - minus) >> 4) * a_scale) * int64_t(b_scale);
      }
    }
  }

  if ((nans & 0x80808080U) != 0) atomicOr(nan_seen, 1);
  [[unroll]] for (uint i = 0; i < kGemvRows; ++i) {
    lane_sums[(team * kGemvRows + i) * kLanes + own % kLanes] = sums[i];
  }
  barrier();
  const uint quads = kLanes / kGemvRows;  // of a row
  int64_t sum = 0;
  [[unroll]] for (uint i = 0; i < kGemvRows; ++i) {
    sum += lane_sums[own / quads * kLanes + i * quads + own % quads];
  }
  quad_sums[own] = sum;
  barrier();
  const uint row = RowOf(own / kGemvRows, own % kGemvRows);
  const uvec3 at = uvec3(gl_WorkGroupID.z, row, gl_WorkGroupID.y);
  if (own >= kLinearGroup / quads || at.y >= p.rows) return;
  sum = 0;
  [[unroll]] for (uint i = 0; i < quads; ++i) sum += quad_sums[own * quads + i];
  const uint code = Encode(kFormatF32, FromInteger(sum, 2 * kUe4m3Unit - 2));
  StoreWord(p.sums, at, nan_seen != 0 ? kUnsure : code);
  if (nan_seen != 0) Words(p.unsure).at[0] = 1;
  if (p.result.address != 0) {
    StoreItem(p.result, at, Encode(p.result_format, Decode(kFormatF32, code)));
  }
}
