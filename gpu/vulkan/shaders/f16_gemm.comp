// f16 by f16 on the unit `fp32`: the one shader that uses the device's floats. It needs only
// additions that round to nearest even, which it asks for. A product is exact in f32, so fusing
// changes nothing. Every sum is a multiple of 2^-48, so none is subnormal, and none is -0 or
// overflows. Outputs that meet a NaN or an infinity are left to the general shader.
#version 460
#include "memory.glsl"

// RoundingModeRTE for 32 bits.
spirv_execution_mode(capabilities = [4467], 4462, 32);

layout(local_size_x = 256) in;
layout(push_constant) uniform Constants { F16Params p; };

const uint kDepth = 16;
const uint kLoads = kF16Tile * kDepth / 256;

// By operand, position and four rows.
shared vec4 tiles[2][kDepth][kF16Tile / 4 + 1];
shared uint not_finite[2][kF16Tile];

// Row and position of an invocation's element. Neighbours read along whichever is denser in memory.
uvec2 Own(View view, uint i) {
  const uint index = 256 * i + gl_LocalInvocationIndex;
  return view.row_stride < view.column_stride ? uvec2(index % kF16Tile, index / kF16Tile)
                                              : uvec2(index / kDepth, index % kDepth);
}

uint Fetch(View view, uint first_row, uint rows, uint first, uint i) {
  const uvec2 at = uvec2(first_row, first) + Own(view, i);
  return at.x < rows && at.y < p.k ? LoadHalf(AddressOf(view, uvec3(gl_WorkGroupID.z, at))) : 0;
}

void Stage(uint operand, uvec2 at, uint code) {
  const uint magnitude = code & 0x7FFF;
  if (magnitude >= 0x7C00) atomicOr(not_finite[operand][at.x], 1);
  const float size = magnitude < 0x400 ? float(magnitude) * uintBitsToFloat(127 - 24 << 23)
                                       : uintBitsToFloat((magnitude << 13) + (127 - 15 << 23));
  tiles[operand][at.y][at.x / 4][at.x % 4] = code > 0x7FFF ? -size : size;
}

// An invocation has four rows in each half of the tile, and likewise for the columns.
uint InTile(uint corner, uint i) { return i / 4 * (kF16Tile / 2) + 4 * corner + i % 4; }

void main() {
  const uvec2 origin = gl_WorkGroupID.yx * kF16Tile;
  const uvec2 corner = uvec2(gl_LocalInvocationIndex / 16, gl_LocalInvocationIndex % 16);
  not_finite[gl_LocalInvocationIndex / kF16Tile][gl_LocalInvocationIndex % kF16Tile] = 0;
  precise vec4 sums[16];
  [[unroll]] for (uint i = 0; i < 16; ++i) sums[i] = vec4(0);
  for (uint first = 0; first < p.k; first += kDepth) {
    uvec2 codes[kLoads];
    [[unroll]] for (uint i = 0; i < kLoads; ++i) {
      codes[i] = uvec2(Fetch(p.a, origin.x, p.extent.rows, first, i),
                       Fetch(p.b, origin.y, p.extent.columns, first, i));
    }
    barrier();
    [[unroll]] for (uint i = 0; i < kLoads; ++i) {
      Stage(0, Own(p.a, i), codes[i].x);
      Stage(1, Own(p.b, i), codes[i].y);
    }
    barrier();
    [[dont_unroll]] for (uint k = 0; k < kDepth; ++k) {
      const vec4 a[] = {tiles[0][k][corner.x], tiles[0][k][corner.x + 16]};
      const vec4 b[] = {tiles[1][k][corner.y], tiles[1][k][corner.y + 16]};
      [[unroll]] for (uint i = 0; i < 16; ++i) {
        sums[i] = fma(vec4(a[i / 8][i / 2 % 4]), b[i % 2], sums[i]);
      }
    }
  }

  // Shifting the array down keeps it in registers.
  [[dont_unroll]] for (uint i = 0; i < 16; ++i) {
    [[unroll]] for (uint j = 0; j < 4; ++j) {
      const uvec2 own = uvec2(InTile(corner.x, i / 2), InTile(corner.y, i % 2 * 4 + j));
      const uvec3 at = uvec3(gl_WorkGroupID.z, origin + own);
      if (at.y < p.extent.rows && at.z < p.extent.columns) {
        const bool sure = (not_finite[0][own.x] | not_finite[1][own.y]) == 0;
        const uint code = floatBitsToUint(sums[0][j]);
        // A driver may take liberties with the sign of a zero.
        StoreWord(p.sums, at, !sure ? kUnsure : code << 1 == 0 ? 0 : code);
        if (!sure) Words(p.unsure).at[0] = 1;
      }
    }
    [[unroll]] for (uint j = 0; j < 15; ++j) sums[j] = sums[j + 1];
  }
}
