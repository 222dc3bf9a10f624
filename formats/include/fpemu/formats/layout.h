// Memory layouts of scales and of packed data: rows of one table, read by one mechanism.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "fpemu/formats/placement.h"
#include "fpemu/formats/tensor.h"

namespace fpemu {

// kFloatScales is for the scales of block FP8, and kScales for those of NVFP4 and the MX formats.
enum class LayoutUse : uint8_t { kAny, kScales, kData, kFloatScales };

// What a layout does about a dimension that is no multiple of its tile.
struct Multiple {
  int64_t of = 1;
  bool pads = true;  // if not, the dimension must be a multiple already
};

struct Layout {
  std::string_view name;
  std::string_view summary;
  LayoutUse use = LayoutUse::kAny;
  // Slowest first. `rS:N` is the digit (row / S) % N, and `rS:*` is row / S. Likewise `c`.
  // H stands for half the number of rows.
  std::string_view digits;
  Multiple rows;
  Multiple columns;
  // The shape that its library gives it, from the padded sizes R and C. The batch size L goes in
  // front unless it is named.
  std::string_view stored_shape = "R C";
  // What its library writes into padding; nothing where that is left undefined (fpemu writes 0).
  std::optional<uint8_t> fill = 0;
  // Bits move within or between bytes too, so no Placement finds an element: use FromLayout.
  bool moves_bits = false;
};

// Under `moves_bits`, each four placed bytes become a little-endian word. This is where bits 0 to 3
// of each one's low nibble go. Those of its high nibble go 16 higher.
inline constexpr int kMovedBits[4][4] = {
    {6, 7, 8, 15}, {3, 4, 5, 12}, {0, 1, 2, 9}, {13, 10, 11, 14}};

// `linear` and `transposed` come first.
std::span<const Layout> Layouts();
const Layout& FindLayout(std::string_view name);

// Whether the layout can hold a matrix of rows x columns items.
bool Fits(const Layout& layout, int64_t rows, int64_t columns);
// Where its items go. `batch_stride` is the padded size of one matrix. Fails unless it fits.
Placement Place(const Layout& layout, int64_t rows, int64_t columns);

// The digit (index / step) % size of the row or the column, which adds digit * stride to the
// offset.
struct Digit {
  bool of_row = true;
  int64_t step = 1;
  int64_t size = 1;
  int64_t stride = 0;
  std::string_view step_text;  // as the table has them
  std::string_view size_text;

  // Whether it counts tiles, so that its size depends on the matrix.
  bool counts_tiles() const { return size_text[0] == '*' || size_text[0] == 'H'; }
};

// Slowest first, for a matrix of this size. Fails unless it fits.
std::vector<Digit> Digits(const Layout& layout, int64_t rows, int64_t columns);
int64_t Padded(const Multiple& multiple, int64_t size);
// The shape that ToLayout gives a tensor of `shape`.
Shape StoredShape(const Layout& layout, const Shape& shape);
// Fails unless `stored` has as many items as that.
void CheckStoredSize(const Tensor& stored, const Layout& layout, const Shape& shape);

// The item at an offset. It is padding if it lies outside the matrix.
struct MatrixIndex {
  int64_t row = 0;
  int64_t column = 0;
};
MatrixIndex Locate(const Layout& layout, int64_t rows, int64_t columns, int64_t offset);

// [R, C] or [L, R, C] into the layout, with padding, in the shape that its library gives it.
Tensor ToLayout(const Tensor& matrix, const Layout& layout);
// The way back, to `shape`: [R, C] or [L, R, C]. `stored` may have any shape of the right size.
Tensor FromLayout(const Tensor& stored, const Layout& layout, const Shape& shape);

// The same into memory of the caller's, which has room for the result.
void ToLayout(const Tensor& matrix, const Layout& layout, uint8_t* stored);
void FromLayout(const Tensor& stored, const Layout& layout, const Shape& shape, uint8_t* matrix);

// GPU MODE's view of `blocked_128x4` scales has the shape [32, 4, R / 128, 4, C / 4, L]. For a
// tensor of such a shape, with any strides, this says where (l, r, c) lies.
std::optional<Placement> PlaceSixDimensionalView(const Tensor& view);
// That view of the scales [L, R, C], and its bytes in `blocked_128x4` order.
Tensor ToSixDimensionalView(const Tensor& scales);
Tensor BlockedBytesOfView(const Tensor& view);

}  // namespace fpemu
