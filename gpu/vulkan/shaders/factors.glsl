// What the two general shaders share. An invocation owns one output, and takes it through a run of
// decoded positions.

layout(local_size_x = kLinearGroup) in;
layout(push_constant) uniform Constants { StepParams p; };

const uint kPlusInfinity = 1;
const uint kMinusInfinity = 2;
const uint kBothInfinities = 3;  // or a NaN

uvec3 at;
uint output_index;
uint a_first;
uint b_first;

// False if this invocation has nothing to do. Neighbours cover a strip of 32 columns, so that a
// workgroup shares the factors of both operands.
bool FindOutput() {
  const Extent extent = p.extent;
  const uint width = min(extent.columns, 32);
  const uint strips = (extent.columns + width - 1) / width;
  const uvec3 item = ItemAt(Extent(0, extent.rows, width, 0), gl_GlobalInvocationID.x);
  at = uvec3(item.x / strips, item.y, item.x % strips * width + item.z);
  if (at.x >= extent.batches || at.z >= extent.columns) return false;
  output_index = (at.x * extent.rows + at.y) * extent.columns + at.z;
  a_first = at.x * p.positions * extent.rows + at.y;
  b_first = at.x * p.positions * extent.columns + at.z;
  return (p.flags & kOnlyUnsure) == 0 || LoadWord(p.sums, at) == kUnsure;
}

ivec2 A(uint position) { return Factors(p.a).at[a_first + position * p.extent.rows]; }
ivec2 B(uint position) { return Factors(p.b).at[b_first + position * p.extent.columns]; }

// Of the sum of two factors' exponents.
bool IsFinite(int nominal) { return nominal < kNotFinite / 2; }

uint InitialCode() {
  if (p.acc.address == 0) return 0;
  return Encode(p.accumulator, Decode(kFormatF32, LoadWord(p.acc, at)));
}

uint InfinitiesOf(Real x) {
  if (x.kind == kInfinite) return x.negative ? kMinusInfinity : kPlusInfinity;
  return x.kind == kNan ? kBothInfinities : 0;
}

uint InfinitiesOf(ivec2 x, ivec2 y) {
  if (IsFinite(x.y + y.y)) return 0;
  if (x.x == 0 || y.x == 0) return kBothInfinities;
  return (x.x ^ y.x) < 0 ? kMinusInfinity : kPlusInfinity;
}

uint CodeOfInfinities(uint seen) {
  if (seen == kBothInfinities) return NanCode(p.accumulator);
  return InfinityCode(p.accumulator) | (seen == kMinusInfinity ? SignBit(p.accumulator) : 0);
}
