// Counts the items in which two outputs differ.
#version 460
#include "memory.glsl"

layout(local_size_x = kLinearGroup) in;
layout(push_constant) uniform Constants { CompareParams p; };

void main() {
  const uint index = gl_GlobalInvocationID.x;
  if (index >= p.count) return;
  const uint offset = index * p.item_bytes;
  const uint found = LoadItem(p.found + offset, p.item_bytes);
  if (found == LoadItem(p.expected + offset, p.item_bytes)) return;
  atomicAdd(Words(p.summary).at[0], 1);
  atomicMin(Words(p.summary).at[1], index);
}
