// The operands of a matrix instruction, gathered into the form that Mma takes.
#pragma once

#include "instructions/memory/tensor_box.h"

namespace fpemu::sim {

// An instruction takes at most 32 bytes of each row, and a word of scales.
inline constexpr int kRowBytes = 32;
inline constexpr int kMostTileRows = 256;

struct Tile {
  TileView View() const { return {codes[0].data(), kRowBytes, scales[0].data(), 4}; }
  bool IsDefined(int rows) const { return std::memchr(undefined.data(), 1, rows) == nullptr; }
  // Makes dense FP4 of a row that has each element in bits 2 to 5 of a byte.
  void Condense(int row);

  std::array<std::array<uint8_t, kRowBytes>, kMostTileRows> codes;
  std::array<std::array<uint8_t, 4>, kMostTileRows> scales;
  std::array<bool, kMostTileRows> undefined;
};

// The tiles of consecutive instructions, side by side along K.
class Panel {
 public:
  static constexpr int kMostSteps = 16;

  explicit Panel(int rows) : codes_(rows * kCodeStride), scales_(rows * kScaleStride) {}

  // The tile's first `rows` rows, of `k` elements, go to the panel's rows from `first` on.
  void Put(const Tile& tile, const BlockFormat& format, int k, int rows, int first, int step);
  TileView View(int first = 0) const {
    return {&codes_[first * kCodeStride], kCodeStride, &scales_[first * kScaleStride],
            kScaleStride};
  }

 private:
  // No power of two, so that the rows do not compete for a few places in the cache.
  static constexpr int64_t kCodeStride = kMostSteps * kRowBytes + 64;
  static constexpr int64_t kScaleStride = kMostSteps * 4;

  std::vector<uint8_t> codes_;
  std::vector<uint8_t> scales_;
};

// A matrix in shared memory, as the descriptors of wgmma and tcgen05 give it.
struct SharedMatrix {
  static SharedMatrix OfWgmma(uint64_t descriptor, int64_t rank);
  static SharedMatrix OfTcgen05(uint64_t descriptor, int64_t rank);

  // Of byte `byte` of a row, where K is the contiguous dimension.
  uint64_t AddressOf(uint64_t row, uint64_t byte) const {
    const uint64_t along = span == 16 ? byte / 16 * leading : byte;
    return Swizzled(start + row / 8 * stride + row % 8 * span + along, span);
  }
  // Reads `count` rows into `tile`, from its row `first` on. `padded` is for FP4 beside a wider
  // format, which fills only the first half of each 16 bytes.
  void ReadRows(const Memory& memory, int count, bool padded, Tile& tile, int first,
                int skipped = 0) const;
  // The same where M or N is the contiguous dimension.
  void ReadColumns(const Memory& memory, int count, int element_bytes, Tile& tile, int first,
                   int skipped = 0) const;

  uint64_t start = 0;
  uint64_t leading = 0;  // the ISA's leading-dimension and stride-dimension byte offsets
  uint64_t stride = 0;
  uint64_t span = 16;  // of the swizzle
};

// Fails if fpemu knows no such operand. `scale` is null for none.
BlockFormat FormatOf(const FloatFormat& element, const FloatFormat* scale, int block);

}  // namespace fpemu::sim
