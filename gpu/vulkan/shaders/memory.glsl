// What every shader begins with: its extensions, and memory by address.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_EXT_spirv_intrinsics : require

#include "params.h"

#define ARRAY(Name, Item, alignment) \
  layout(buffer_reference, std430, buffer_reference_align = alignment) buffer Name { Item at[]; }
ARRAY(Bytes, uint8_t, 1);
ARRAY(Halves, uint16_t, 2);
ARRAY(Words, uint, 4);
ARRAY(WordPairs, uvec2, 8);
ARRAY(WordQuads, uvec4, 16);
ARRAY(Longs, int64_t, 8);
ARRAY(LongPairs, u64vec2, 16);
ARRAY(Factors, ivec2, 8);
ARRAY(Views, View, 8);

uint LoadByte(uint64_t address) { return uint(Bytes(address).at[0]); }
uint LoadHalf(uint64_t address) { return uint(Halves(address).at[0]); }
uint LoadWord(uint64_t address) { return Words(address).at[0]; }

uint LoadItem(uint64_t address, uint bytes) {
  return bytes == 2 ? LoadHalf(address) : LoadWord(address);
}

// `at` is batch, row and column.
uint64_t AddressOf(View view, uvec3 at) {
  return view.address + (uint64_t(at.x) * view.batch_stride + uint64_t(at.y) * view.row_stride +
                         uint64_t(at.z) * view.column_stride) * view.item_bytes;
}

uint LoadWord(View view, uvec3 at) { return LoadWord(AddressOf(view, at)); }
void StoreWord(View view, uvec3 at, uint word) { Words(AddressOf(view, at)).at[0] = word; }

void StoreItem(View view, uvec3 at, uint code) {
  if (view.item_bytes == 2) {
    Halves(AddressOf(view, at)).at[0] = uint16_t(code);
  } else {
    StoreWord(view, at, code);
  }
}

Line LineOf(Side side, uint batch, uint row) {
  const u64vec2 pair = LongPairs(side.lines).at[batch * side.lines_per_batch + row];
  return Line(pair.x, pair.y);
}

Column ColumnOf(Side side, uint index) {
  const u64vec2 pair = LongPairs(side.columns).at[index];
  return Column(pair.x, pair.y);
}

// Item number `index` in row-major order. Its batch is out of range if there is none.
uvec3 ItemAt(Extent extent, uint index) {
  const uint line = index / extent.columns;
  return uvec3(line / extent.rows, line % extent.rows, index % extent.columns);
}
