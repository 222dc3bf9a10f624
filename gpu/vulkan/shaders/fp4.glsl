// FP4 as small integers, four to a word. Doubled, the magnitudes are 0, 1, 2, 3, 4, 6, 8 and 12.

// glslc 2023 has no name for these. They need DotProductInput4x8BitPacked and DotProduct.
// The forms that also accumulate saturate, which is slower.
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019],
                  id = 4450)
int OpSDot(uint a, uint b, spirv_literal int packing);
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019],
                  id = 4451)
uint OpUDot(uint a, uint b, spirv_literal int packing);

#define DOT_SIGNED(a, b) OpSDot(a, b, 0)
#define DOT_UNSIGNED(a, b) OpUDot(a, b, 0)

const uint kLowNibbles = 0x0F0F0F0FU;

// Of eight codes, each in its own nibble.
uint Magnitudes(uint codes) {
  const uint extra = codes & (codes >> 2 & 0x11111111U) * 3;
  return (codes & 0x77777777U) + extra + (extra & extra << 1);
}

// All ones in the nibbles whose sign bit is set.
uint Negatives(uint codes) {
  const uint signs = codes & 0x88888888U;
  return 2 * signs - (signs >> 3);
}

// A ue4m3 scale in units of 2^kUe4m3Unit: at most 7 * 2^15.
const int kUe4m3Unit = -9;
int Ue4m3Integer(uint code) {
  const uint shift = max(code >> 3 & 15, 1) - 1;
  return int((code & 127) - 8 * shift << shift);
}
