// Moves tensors into and out of layouts: a padding, then a permutation of digits.
#include <algorithm>
#include <array>

#include "fpemu/formats/error.h"
#include "fpemu/formats/layout.h"
#include "layout/rearrange.h"

namespace fpemu {
namespace {

// A batch of matrices as [L, R, C], and the same with the layout's padding.
struct Extent {
  Extent(const Layout& layout, const Shape& shape) {
    StoredShape(layout, shape);
    plain = {ItemCount({shape.begin(), shape.end() - 2}), shape.end()[-2], shape.back()};
    padded = {plain[0], Padded(layout.rows, plain[1]), Padded(layout.columns, plain[2])};
  }

  Shape plain;
  Shape padded;
};

// From [L, R, C] with these strides to the layout.
std::vector<layout::Loop> LayoutLoops(const Layout& layout, const Shape& padded,
                                      const Shape& strides, int64_t bytes) {
  std::vector<layout::Loop> loops = {{padded[0], strides[0] * bytes, padded[1] * padded[2] * bytes},
                                     {bytes, 1, 1}};
  for (const Digit& digit : Digits(layout, padded[1], padded[2])) {
    loops.push_back(
        {digit.size, digit.step * strides[digit.of_row ? 1 : 2] * bytes, digit.stride * bytes});
  }
  return loops;
}

void CopyMatrices(const Shape& shape, int64_t bytes, const uint8_t* from, const Shape& from_strides,
                  uint8_t* to, const Shape& to_strides) {
  std::vector<layout::Loop> loops = {{bytes, 1, 1}};
  for (int i = 0; i < 3; ++i) {
    loops.push_back({shape[i], from_strides[i] * bytes, to_strides[i] * bytes});
  }
  layout::Rearrange(loops, from, to);
}

void MoveBits(bool forward, const uint8_t* from, uint8_t* to, int64_t bytes) {
  std::array<std::array<uint32_t, 256>, 4> moved = {};
  for (int plain = 0; plain < 32; ++plain) {
    const int packed = kMovedBits[plain / 8][plain % 4] + plain / 4 % 2 * 16;
    const int source = forward ? plain : packed;
    for (uint32_t byte = 0; byte < 256; ++byte) {
      moved[source / 8][byte] |= (byte >> source % 8 & 1) << (forward ? packed : plain);
    }
  }
  for (int64_t i = 0; i < bytes; i += 4) {
    StoreItem(
        to + i, 4,
        moved[0][from[i]] | moved[1][from[i + 1]] | moved[2][from[i + 2]] | moved[3][from[i + 3]]);
  }
}

void CheckItems(const Tensor& tensor, const Layout& layout) {
  if (layout.moves_bits && tensor.item_bytes() != 1) {
    Fail("the layout {} holds packed FP4, not {}", layout.name, Describe(tensor));
  }
}

}  // namespace

void CheckStoredSize(const Tensor& stored, const Layout& layout, const Shape& shape) {
  const Shape expected = StoredShape(layout, shape);
  if (stored.items() != ItemCount(expected)) {
    Fail("{} in the layout {} has {} items ({}), but {} has {}. Check the shape and the layout.",
         ToString(shape), layout.name, ItemCount(expected), ToString(expected), Describe(stored),
         stored.items());
  }
}

void ToLayout(const Tensor& matrix, const Layout& layout, uint8_t* stored) {
  CheckItems(matrix, layout);
  const Extent extent(layout, matrix.shape);
  if (matrix.items() == 0) return;  // its other sizes may be so large that strides overflow
  const int bytes = matrix.item_bytes();
  Tensor source = matrix.rank() > 3 ? Reinterpret(matrix, matrix.dtype, extent.plain) : matrix;
  source.strides.insert(source.strides.begin(), 3 - source.rank(), 0);
  if (extent.padded != extent.plain) {
    const NewTensor padded(matrix.dtype, extent.padded);
    std::fill_n(padded.data, padded.tensor.byte_count(), layout.fill.value_or(0));
    CopyMatrices(extent.plain, bytes, source.data, source.strides, padded.data,
                 padded.tensor.strides);
    source = padded.tensor;
  }
  layout::Rearrange(LayoutLoops(layout, extent.padded, source.strides, bytes), source.data, stored);
  if (layout.moves_bits) MoveBits(true, stored, stored, ItemCount(extent.padded));
}

Tensor ToLayout(const Tensor& matrix, const Layout& layout) {
  const NewTensor stored(matrix.dtype, StoredShape(layout, matrix.shape));
  ToLayout(matrix, layout, stored.data);
  return stored.tensor;
}

void FromLayout(const Tensor& stored, const Layout& layout, const Shape& shape, uint8_t* matrix) {
  CheckItems(stored, layout);
  CheckStoredSize(stored, layout, shape);
  if (stored.items() == 0) return;
  const Extent extent(layout, shape);
  const int bytes = stored.item_bytes();
  Tensor source = Contiguous(stored);
  if (layout.moves_bits) {
    const NewTensor plain_bits(stored.dtype, stored.shape);
    MoveBits(false, source.data, plain_bits.data, source.items());
    source = plain_bits.tensor;
  }
  const Shape strides = RowMajorStrides(extent.padded);
  std::vector<layout::Loop> loops = LayoutLoops(layout, extent.padded, strides, bytes);
  for (layout::Loop& loop : loops) std::swap(loop.from, loop.to);
  if (extent.padded == extent.plain) return layout::Rearrange(loops, source.data, matrix);
  const NewTensor padded(stored.dtype, extent.padded);
  layout::Rearrange(loops, source.data, padded.data);
  CopyMatrices(extent.plain, bytes, padded.data, strides, matrix, RowMajorStrides(extent.plain));
}

Tensor FromLayout(const Tensor& stored, const Layout& layout, const Shape& shape) {
  CheckStoredSize(stored, layout, shape);
  const NewTensor matrix(stored.dtype, shape);
  FromLayout(stored, layout, shape, matrix.data);
  return matrix.tensor;
}

Tensor ToSixDimensionalView(const Tensor& scales) {
  const Layout& layout = FindLayout("blocked_128x4");
  const Shape padded = Extent(layout, scales.shape).padded;
  const Shape memory = {padded[0], padded[1] / 128, padded[2] / 4, 32, 4, 4};
  return Permute(Reinterpret(ToLayout(scales, layout), scales.dtype, memory), {3, 4, 1, 5, 2, 0});
}

Tensor BlockedBytesOfView(const Tensor& view) {
  if (!PlaceSixDimensionalView(view)) {
    Fail("{} is not a 6-D view of scales, [32, 4, R / 128, 4, C / 4, L]", Describe(view));
  }
  return Contiguous(Permute(view, {5, 2, 4, 0, 1, 3}));
}

}  // namespace fpemu
