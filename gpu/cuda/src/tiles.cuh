// What the matrix kernels share besides their readers: the order of tiles, and mma.sync.
#pragma once

#include <algorithm>
#include <bit>

#include "launch.h"

namespace fpemu::cuda {

struct Tile {
  int batch;
  int m;  // the first row
  int n;  // the first column
};

// Divides numbers below 2^31 with a multiplication and a shift.
class Divisor {
 public:
  explicit Divisor(int64_t value)
      : value_(std::min(value, int64_t{1} << 31)),
        shift_(std::bit_width(value_ - 1)),
        factor_(((uint64_t{1} << 31 << shift_) + value_ - 1) / value_) {}

  // Returns number / value, and leaves the remainder in `number`.
  __device__ unsigned TakeFrom(unsigned& number) const {
    const unsigned quotient = __umulhi(2 * number, factor_) >> shift_;
    number -= quotient * value_;
    return quotient;
  }

 private:
  unsigned value_;
  unsigned shift_;
  unsigned factor_;
};

// So that the tiles in flight share operands in L2, they are visited in bands of 16 tile rows,
// column by column: (0, 0) to (15, 0), then (0, 1) to (15, 1), and so on.
class Tiling {
 public:
  Tiling(const Output& out, int tile_m, int tile_n)
      : Tiling(tile_m, tile_n, out.batches, CeilDiv(out.m, tile_m), CeilDiv(out.n, tile_n)) {}

  __device__ Tile operator[](unsigned index) const {
    const unsigned batch = per_batch_.TakeFrom(index);
    const unsigned band = per_band_.TakeFrom(index);
    unsigned in_last = index;
    const unsigned column_of_last = last_height_.TakeFrom(in_last);
    const bool last = band == whole_bands_;
    const unsigned row = last ? in_last : index % kBand;
    const unsigned column = last ? column_of_last : index / kBand;
    return {static_cast<int>(batch), static_cast<int>(band * kBand + row) * size_m,
            static_cast<int>(column) * size_n};
  }

  int size_m;
  int size_n;
  unsigned count;

 private:
  static constexpr int kBand = 16;

  Tiling(int tile_m, int tile_n, int64_t batches, int64_t rows, int64_t columns)
      : size_m(tile_m),
        size_n(tile_n),
        count(Blocks(batches * rows * columns)),
        whole_bands_(rows / kBand),
        per_batch_(rows * columns),
        per_band_(kBand * columns),
        last_height_((rows - 1) % kBand + 1) {}

  unsigned whole_bands_;
  Divisor per_batch_;
  Divisor per_band_;
  Divisor last_height_;
};

#define FPEMU_MMA(type)                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "  \
      "{%0, %1, %2, %3};"                                    \
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)           \
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(narrow.x), "r"(narrow.y))

// One 16 x 8 x 16 instruction. A lane gives four elements each of a row in the upper and in the
// lower half of the wide side, and of a row of the narrow side.
template <bool Bf16>
__device__ void Mma(float4& c, uint2 upper, uint2 lower, uint2 narrow) {
  if constexpr (Bf16) {
    FPEMU_MMA("bf16");
  } else {
    FPEMU_MMA("f16");
  }
}

#undef FPEMU_MMA

}  // namespace fpemu::cuda
