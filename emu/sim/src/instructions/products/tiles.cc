#include "instructions/products/tiles.h"

#include <cstring>

namespace fpemu::sim {
namespace {

SharedMatrix Described(uint64_t descriptor, int64_t rank, uint64_t span) {
  if (Low(descriptor >> 49, 4) != 0)
    Fail("a matrix descriptor with a base offset or an absolute stride is not covered");
  const auto field = [&](int first) { return Low(descriptor >> first, 14) << 4; };
  return {InBlock(field(0), rank), field(16), field(32), span};
}

}  // namespace

void Tile::Condense(int row) {
  std::array<uint8_t, kRowBytes>& own = codes[row];
  for (int i = 0; i < kRowBytes / 2; ++i)
    own[i] = (own[2 * i] >> 2 & 15) | (own[2 * i + 1] >> 2 & 15) << 4;
}

// A row's unused end is copied too. The next step overwrites it.
void Panel::Put(const Tile& tile, const BlockFormat& format, int k, int rows, int first, int step) {
  uint8_t* codes =
      &codes_[first * kCodeStride + step * k / format.elements_per_item() * format.item_bytes()];
  for (int row = 0; row < rows; ++row)
    std::memcpy(codes + row * kCodeStride, tile.codes[row].data(), kRowBytes);
  if (!format.scaled()) return;
  uint8_t* scales = &scales_[first * kScaleStride + step * k / format.block];
  for (int row = 0; row < rows; ++row)
    std::memcpy(scales + row * kScaleStride, tile.scales[row].data(), 4);
}

SharedMatrix SharedMatrix::OfWgmma(uint64_t descriptor, int64_t rank) {
  constexpr uint64_t kSpans[] = {16, 128, 64, 32};
  return Described(descriptor, rank, kSpans[descriptor >> 62]);
}

SharedMatrix SharedMatrix::OfTcgen05(uint64_t descriptor, int64_t rank) {
  if ((descriptor >> 61 & 1) != 0) Fail("a swizzle with atoms of 32 bytes is not covered");
  return OfWgmma(descriptor, rank);
}

void SharedMatrix::ReadRows(const Memory& memory, int count, bool padded, Tile& tile, int first,
                            int skipped) const {
  const SharedMatrix matrix = *this;  // a copy, which the stores below cannot alias
  const uint64_t base = start & -(uint64_t{1} << kRankShift);
  const PieceReader reader = memory.ReaderOf(
      memory.cluster().block(static_cast<int64_t>((start - kSharedWindow) >> kRankShift)));
  const int size = padded ? 8 : 16;
  for (int row = 0; row < count; ++row) {
    bool undefined = false;
    for (int piece = 0; piece < kRowBytes / 16; ++piece) {
      const uint64_t at = matrix.AddressOf(skipped + row, 16 * piece);
      uint8_t* codes = &tile.codes[first + row][size * piece];
      if (padded || !reader.TryRead(at - base, codes))
        undefined |= memory.Read(at, size, codes).some_undefined;
    }
    tile.undefined[first + row] = undefined;
  }
}

void SharedMatrix::ReadColumns(const Memory& memory, int count, int element_bytes, Tile& tile,
                               int first, int skipped) const {
  const int together = std::min(16 / element_bytes, count);
  for (int row = 0; row < count; row += together) {
    const uint64_t x = (skipped + row) * element_bytes;
    const int rows = std::min(together, count - row);
    bool undefined = false;
    for (int k = 0; k < kRowBytes / element_bytes; ++k) {
      const uint64_t offset = span == 16 ? x / 16 * stride + k / 8 * leading
                                         : x / span * leading + x % span + k / 8 * stride;
      uint8_t piece[16];
      undefined |=
          !memory.Read(Swizzled(start + offset + k % 8 * span, span), rows * element_bytes, piece)
               .some_defined;
      for (int i = 0; i < rows * element_bytes; ++i)
        tile.codes[first + row + i / element_bytes][k * element_bytes + i % element_bytes] =
            piece[i];
    }
    std::fill_n(&tile.undefined[first + row], rows, undefined);
  }
}

BlockFormat FormatOf(const FloatFormat& element, const FloatFormat* scale, int block) {
  const BlockFormat wanted =
      scale == nullptr ? Unscaled(element) : BlockFormat{"", element, *scale, block};
  for (const BlockFormat& format : kBlockFormats) {
    if (format == wanted) return format;
  }
  Fail("fpemu has no model of {} operands with {} scales", element.name,
       scale == nullptr ? "no" : scale->name);
}

}  // namespace fpemu::sim
