#include "instructions/memory/tensor_box.h"

#include <algorithm>

namespace fpemu::sim {
namespace {

constexpr int64_t kLongestSide = 256;
constexpr uint32_t kPaddedFp4 = 14;
// By the type's code. 0 for those that change or repack their values: f32.ftz, tf32 and FP6.
constexpr int kBitsOfTypes[] = {8, 16, 32, 32, 64, 64, 16, 32, 0, 64, 16, 0, 0, 4, 4};

}  // namespace

TensorBox::TensorBox(const Memory& memory, uint64_t map_address,
                     std::span<const int32_t> coordinates, bool gathers)
    : coordinates_(coordinates.begin(), coordinates.end()), gathers_(gathers) {
  memory.RequireAligned(map_address, 64);
  memory.Read(map_address, sizeof(map_), &map_);
  const size_t dimensions = gathers ? 2 : coordinates.size();
  if (map_.last_dimension + 1 != dimensions)
    Fail("the tensor map has {} dimensions, not {}", map_.last_dimension + 1, dimensions);
  bits_ = map_.type < std::size(kBitsOfTypes) ? kBitsOfTypes[map_.type] : 0;
  if (bits_ == 0) Fail("tensor maps of tf32, f32.ftz and FP6 are not covered");
  if (map_.interleave != 0 || map_.swizzle > 3 || map_.swizzle_atoms != 0)
    Fail("tensor maps that interleave, or swizzle wider atoms, are not covered");
  if (map_.type == kPaddedFp4) piece_bytes_ = 8;
  for (size_t i = 0; i < dimensions; ++i) {
    if (map_.box[i] < 1 || map_.box[i] > kLongestSide || map_.steps[i] != 1)
      Fail("the sides of a tensor map's box must be from 1 to {}, with no element stride",
           kLongestSide);
    if (i > 0) memory.RequireAligned(map_.address + map_.strides[i - 1], 16);
    if (i > 0) rows_ *= map_.box[i];
  }
  memory.RequireAligned(map_.address, 16);
  if (gathers) rows_ = 4;
  row_bytes_ = int64_t{map_.box[0]} * bits_ / 8;
  if (row_bytes_ % piece_bytes_ != 0 || row_bytes_ == 0)
    Fail("a row of a tensor map's box must be a multiple of 16 bytes");
  memory.RequireAligned(map_.address + int64_t{coordinates[0]} * bits_ / 8, 16);
}

TensorBox::Inside TensorBox::InsideOf(int64_t row) const {
  uint64_t address = map_.address;
  for (size_t i = 1; i <= map_.last_dimension; ++i) {
    const bool last = i == map_.last_dimension;  // which spares most boxes the divisions
    const int64_t index =
        gathers_ ? coordinates_[1 + row] : coordinates_[i] + (last ? row : row % map_.box[i]);
    if (index < 0 || index >= map_.sizes[i]) return {};
    address += index * map_.strides[i - 1];
    if (!last) row /= map_.box[i];
  }
  const int64_t start = int64_t{coordinates_[0]} * bits_ / 8;
  const int64_t first = std::clamp<int64_t>(-start, 0, row_bytes_);
  const int64_t end =
      std::clamp<int64_t>(int64_t{map_.sizes[0]} * bits_ / 8 - start, first, row_bytes_);
  return {address + start + first, first, end - first};
}

uint64_t TensorBox::PieceAt(uint64_t shared, int64_t row, int64_t byte) const {
  const int64_t dense = (row * row_bytes_ + byte) & -piece_bytes_;
  return Swizzled(shared + dense * (piece_bytes_ == 16 ? 1 : 2), 16U << map_.swizzle);
}

void TensorBox::Load(const Memory& memory, uint64_t shared) const {
  std::vector<uint8_t> line(row_bytes_);
  // Swizzling keeps each piece within its span. So a box of whole spans is written as one range.
  constexpr int64_t kLargestImage = 1 << 18;
  const bool at_once =
      piece_bytes_ == 16 && bytes() % (16 << map_.swizzle) == 0 && bytes() <= kLargestImage;
  const uint64_t span = 16U << map_.swizzle;
  std::vector<uint8_t> image(at_once ? bytes() : 0);
  // DeepGEMM rounds a tensor's rows up to 16 bytes in its map, but not the last in its memory. What
  // lies there is undefined.
  std::vector<uint64_t> undefined;
  for (int64_t row = 0; row < rows_; ++row) {
    Inside inside = InsideOf(row);
    for (int64_t left = inside.count > 0 ? memory.Overhang(inside.address, inside.count) : 0;
         left > 0; --left) {
      const int64_t byte = inside.first + --inside.count;
      undefined.push_back(PieceAt(shared, row, byte) + byte % piece_bytes_);
    }
    if (inside.count < row_bytes_ && map_.fills_nan != 0)
      Fail("the box reaches past its tensor, and the NaNs that its map fills in are not covered");
    if (inside.count < row_bytes_) std::ranges::fill(line, 0);
    if (inside.count > 0) memory.Read(inside.address, inside.count, &line[inside.first]);
    for (int64_t byte = 0; !at_once && byte < row_bytes_; byte += piece_bytes_)
      memory.Write(PieceAt(shared, row, byte), piece_bytes_, &line[byte]);
    uint64_t dense = shared + row * row_bytes_;
    for (size_t byte = 0; at_once && byte < line.size(); byte += 16, dense += 16)
      std::memcpy(&image[Swizzled(dense, span) - shared], &line[byte], 16);
  }
  if (at_once) memory.Write(shared, std::ssize(image), image.data());
  for (const uint64_t address : undefined) memory.Write(address, 1, line.data(), {kAllLanes});
}

void TensorBox::Store(uint64_t shared, const Mover& move) const {
  for (int64_t row = 0; row < rows_; ++row) {
    const Inside inside = InsideOf(row);
    for (int64_t byte = 0; byte < inside.count; byte += piece_bytes_)
      move(PieceAt(shared, row, inside.first + byte), inside.address + byte,
           std::min(piece_bytes_, inside.count - byte));
  }
}

const Type& TensorBox::type() const {
  constexpr std::string_view kNames[] = {"u8",  "u16", "u32", "s32", "u64", "s64",
                                         "f16", "f32", "",    "f64", "bf16"};
  if (map_.type >= std::size(kNames)) Fail("a reduction does not take 4-bit elements");
  return *FindType(kNames[map_.type]);
}

}  // namespace fpemu::sim
