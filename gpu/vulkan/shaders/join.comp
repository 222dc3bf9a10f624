// Adds one accumulator's partial sums to the totals: Join of emu/path.h.
#version 460
#include "memory.glsl"
#include "real.glsl"

layout(local_size_x = kLinearGroup) in;
layout(push_constant) uniform Constants { JoinParams p; };

void main() {
  const uvec3 at = ItemAt(p.extent, gl_GlobalInvocationID.x);
  if (at.x >= p.extent.batches) return;
  Real total = RoundTo(p.partial_format, Decode(p.accumulator, LoadWord(p.partials, at)));
  if (p.first == 0) {
    total = RoundTo(kFormatF32, Add(Decode(kFormatF32, LoadWord(p.totals, at)), total));
  }
  StoreWord(p.totals, at, Encode(kFormatF32, RoundTo(p.total_format, total)));
}
