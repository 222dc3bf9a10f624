// The inner loops, compiled for each SIMD target. Callers use them only where HasSimd().
#pragma once

#include <array>
#include <cstdint>

#include "fpemu/formats/tensor.h"
#include "layout/rearrange.h"

namespace fpemu::simd {

bool HasSimd();

// The kernels of the quantizer take a multiple of this many elements.
inline constexpr int64_t kElementsAtOnce = 512;
// They are called for runs of this many, and fetch the next run while they work.
inline constexpr int64_t kChunk = 8 * kElementsAtOnce;
// EncodeElements may read this many floats past the last factor.
inline constexpr int kFactorSlack = 16;

// The bits of the largest finite magnitude, and of each block's largest magnitude.
uint32_t FiniteMaximum(DType dtype, const uint8_t* x, int64_t count);
void BlockMaxima(DType dtype, const uint8_t* x, int64_t count, int block, uint32_t* maxima);

struct Encoding {
  FloatFormat element;
  int block;
  bool divides;
  Rounding tie;
  float sign_bias;  // the code is negative where y + sign_bias has its sign bit
};

// Scales each block by its factor and writes the codes, packed. Valid where no y is NaN.
void EncodeElements(const Encoding& encoding, DType dtype, const uint8_t* x, int64_t count,
                    const float* factors, uint8_t* codes);

// Decodes FP4 to items of 2 or 4 bytes. `planes` has [scale byte][byte of the item][code].
void DecodeElements(const uint8_t* planes, int item_bytes, int block, int64_t blocks,
                    const uint8_t* codes, const uint8_t* scales, uint8_t* values);

// Exchanges `exchanged` bits of the index within 16 bytes for bits of the index of 16-byte vectors.
struct Shuffle {
  int exchanged = 0;
  std::array<uint8_t, 16> before = {};  // moves the bits that leave to the top
  std::array<uint8_t, 16> after = {};   // puts the bits in their final order
  std::array<int64_t, 16> from = {};    // of each vector
  std::array<int64_t, 16> to = {};
};

void ShuffleBytes(const Shuffle& shuffle, layout::Loop outer, layout::Loop inner,
                  const uint8_t* from, uint8_t* to);

// Between FP4 in pairs and ggml's order, in which a byte holds elements j and j + block / 2.
// `bytes` is a multiple of 16.
void ReorderNibbles(bool to_ggml, int block, int64_t bytes, const uint8_t* from, uint8_t* to);

}  // namespace fpemu::simd
