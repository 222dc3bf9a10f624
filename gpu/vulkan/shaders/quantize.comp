// bf16 to MXFP4, a block to an invocation. The recipe comes as two tables.
#version 460
#include "memory.glsl"
#include "real.glsl"

layout(local_size_x = kLinearGroup) in;
layout(push_constant) uniform Constants { QuantizeParams p; };

const uint kBlock = 32;

uint Element(uvec3 block, uint i) {
  return LoadHalf(AddressOf(p.values, uvec3(block.xy, block.z * kBlock + i)));
}

void main() {
  const uvec3 block = ItemAt(p.extent, gl_GlobalInvocationID.x);
  if (block.x >= p.extent.batches) return;
  uint largest = 0;  // as integers, NaNs lie above infinity
  [[dont_unroll]] for (uint i = 0; i < kBlock; ++i) {
    largest = max(largest, Element(block, i) & 0x7FFF);
  }
  const uint entry = Words(p.scale_table).at[largest];
  Bytes(AddressOf(p.scales, block)).at[0] = uint8_t(entry & 255);
  // The factor is a power of two, so only products that become zeros anyway are rounded.
  const Real factor = Decode(kFormatBf16, entry >> 16);
  uint word = 0;
  [[dont_unroll]] for (uint i = 0; i < kBlock; ++i) {
    const Real value = Decode(kFormatBf16, Element(block, i));
    const uint scaled = Encode(kFormatBf16, Multiply(value, factor));
    word = word >> 4 | LoadByte(p.code_table + scaled) << 28;
    if (i % 8 == 7) StoreWord(p.codes, uvec3(block.xy, (block.z * kBlock + i - 7) / 2), word);
  }
}
