// The epilogue: Finish of emu/epilogue.h.
#version 460
#include "memory.glsl"
#include "real.glsl"
#include "activation.glsl"

layout(local_size_x = kLinearGroup) in;
layout(constant_id = 0) const uint kDual = 0;
layout(push_constant) uniform Constants { FinishParams p; };

const uint kOne = 0x3F800000U;

Real Input(int which, uvec3 at, uint otherwise) {
  const View view = Views(p.inputs).at[which];
  return Decode(kFormatF32, view.address != 0 ? LoadWord(view, at) : otherwise);
}

Real Alpha(int which, uvec3 at) { return RoundTo(p.alpha_format, Input(which, at, kOne)); }

void main() {
  const uvec3 at = ItemAt(p.extent, gl_GlobalInvocationID.x);
  if (at.x >= p.extent.batches) return;
  Real value = Input(0, at, 0);
  if (kDual != 0) {
    value = Gate(p.slope, p.limit, p.shift, Encode(kFormatF32, Multiply(Alpha(2, at), value)),
                 Encode(kFormatF32, Multiply(Alpha(3, at), Input(1, at, 0))));
  }
  if (Views(p.inputs).at[4].address != 0 || Views(p.inputs).at[5].address != 0) {
    value = Multiply(Alpha(4, at), value);
    if (p.fused == 0) value = F32(value);
    value = F32(Add(value, Input(5, at, SignBit(kFormatF32))));
  }
  uint code = Encode(p.result_format, value, p.toward_zero != 0);
  const bool overflowed = (code & NanCode(p.result_format)) == InfinityCode(p.result_format);
  if (p.toward_zero != 0 && overflowed && value.kind == kFinite) --code;
  StoreItem(p.result, at, code);
}
