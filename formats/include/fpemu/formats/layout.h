// Memory layouts of scales and of packed data: rows of one table, read by one mechanism.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "fpemu/formats/placement.h"
#include "fpemu/formats/tensor.h"

namespace fpemu {

enum class LayoutUse : uint8_t { kAny, kScales, kData };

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
  std::string_view digits;
  Multiple rows;
  Multiple columns;
  // Bits move within or between bytes too, so no Placement finds an element: use FromLayout.
  bool moves_bits = false;
};

// `linear` and `transposed` come first.
std::span<const Layout> Layouts();
const Layout& FindLayout(std::string_view name);

// Whether the layout can hold a matrix of rows x columns items.
bool Fits(const Layout& layout, int64_t rows, int64_t columns);
// Where its items go. `batch_stride` is the padded size of one matrix. Fails unless it fits.
Placement Place(const Layout& layout, int64_t rows, int64_t columns);

// [R, C] or [L, R, C] into the layout, with padding, in the shape that its library gives it.
Tensor ToLayout(const Tensor& matrix, const Layout& layout);
// The way back, to `shape`: [R, C] or [L, R, C]. `stored` may have any shape of the right size.
Tensor FromLayout(const Tensor& stored, const Layout& layout, const Shape& shape);

// GPU MODE's view of `blocked_128x4` scales has the shape [32, 4, R / 128, 4, C / 4, L]. For a
// tensor of such a shape, with any strides, this says where (l, r, c) lies.
std::optional<Placement> PlaceSixDimensionalView(const Tensor& view);

}  // namespace fpemu
