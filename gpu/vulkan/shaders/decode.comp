// Reads an operand in any format and layout as the factors that a unit multiplies, in the order of
// the path.
#version 460
#include "memory.glsl"
#include "real.glsl"

layout(local_size_x = kLinearGroup) in;
layout(push_constant) uniform Constants { DecodeParams p; };

ivec2 Read(Line line, Column column) {
  if (column.code == kPadding) return ivec2(0, p.padding);
  const uint64_t address = line.codes + (column.code >> 3);
  if (p.table != 0) {
    const uint code = LoadByte(address) >> uint(column.code & 7) & (1 << p.code_bits) - 1;
    const uint scale = p.scaled != 0 ? LoadByte(line.scales + column.scale) : 0;
    return Factors(p.table).at[scale << p.code_bits | code];
  }
  const int ignored_bits = int(p.code_bits) - 1 - findMSB(SignBit(p.format));
  const Real x = Decode(p.format, LoadItem(address, p.code_bits / 8) >> ignored_bits);
  const int sign = x.negative ? -1 : 1;
  if (x.kind != kFinite) return ivec2(x.kind == kNan ? 0 : sign, kNotFinite);
  if (x.magnitude == 0) return ivec2(0, x.negative ? kMinusZero : kPlusZero);
  return ivec2(sign * int(x.magnitude), x.exponent + MantissaBits(p.format));
}

void main() {
  const Extent transposed = Extent(p.extent.batches, p.extent.columns, p.extent.rows, 0);
  const uvec3 at = ItemAt(transposed, gl_GlobalInvocationID.x);
  if (at.x >= p.extent.batches) return;
  Factors(p.factors).at[gl_GlobalInvocationID.x] =
      Read(LineOf(p.side, at.x, at.z), ColumnOf(p.side, at.y));
}
