// Operands and outputs in the form in which kernels take them. Strides count bytes unless noted.
#pragma once

#include <cstdint>

#include "fpemu/emu/epilogue.h"
#include "fpemu/formats/placement.h"

namespace fpemu::cuda {

// An Axis of at most three digits, all of them powers of two, so that it needs no division.
struct BitAxis {
  struct Digit {
    int shift = 0;
    uint32_t mask = 0;
    uint32_t stride = 0;
  };
  static constexpr int kDigits = 3;

  Digit digits[kDigits];

  constexpr uint64_t Offset(uint32_t index) const {
    uint64_t offset = 0;
    for (const Digit& digit : digits) {
      offset += uint64_t{index >> digit.shift & digit.mask} * digit.stride;
    }
    return offset;
  }
};

// Where the pieces of a row lie, within 4 GiB. A piece is what one lane loads at a time (rows.cuh).
// The pattern repeats every 8 pieces: piece 13 is at strides[0] + strides[2] + strides[3].
struct PieceAxis {
  uint32_t strides[4] = {};  // of 1, 2, 4 and 8 pieces

  constexpr uint32_t Offset(uint32_t piece) const {
    return piece % 2 * strides[0] + piece / 2 % 2 * strides[1] + piece / 4 % 2 * strides[2] +
           piece / 8 * strides[3];
  }
};

struct View {
  const uint8_t* data = nullptr;
  int64_t batch_stride = 0;
  int first_row = 0;
  BitAxis row;
  PieceAxis pieces;

  constexpr const uint8_t* At(int batch, int r, uint32_t piece) const {
    return data + batch * batch_stride + row.Offset(first_row + r) + pieces.Offset(piece);
  }
};

// An operand that lanes can read in aligned pieces: 16 bytes of codes, and their scales in one
// load.
struct Rows {
  View codes;
  View scales;
};

// A box of a matrix that may lie in any way at all. The placement counts items.
struct Region {
  const uint8_t* data = nullptr;  // of the box's first batch
  Placement placement;
  int item_bytes = 1;
  int batches = 1;
  int first_row = 0;
  int rows = 0;
  int columns = 0;
  bool whole_words = false;  // the aligned 32-bit word around each item may be read

  constexpr const uint8_t* At(int batch, int r, int c) const {
    return data + placement.Offset(batch, first_row + r, c) * item_bytes;
  }
};

struct RawOperand {
  Region codes;
  Region scales;
};

// Indexed as the output is, with strides in items.
template <typename T>
struct Strided {
  T* data = nullptr;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  constexpr int64_t Offset(int batch, int row, int column) const {
    return batch * batch_stride + row * row_stride + column * column_stride;
  }
};

struct Output {
  int batches = 1;
  int m = 0;
  int n = 0;
  int item_bytes = 4;
  Strided<void> codes;
  bool direct = false;  // 16-bit codes, with no alpha or bias before the cast
  Epilogue epilogue;
  // Null where the problem has none.
  Strided<const float> alpha1, alpha2, alpha, bias;

  constexpr int64_t size() const { return int64_t{batches} * m * n; }
};

}  // namespace fpemu::cuda
