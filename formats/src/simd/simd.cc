#include "simd/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "simd/simd.cc"
#include <hwy/foreach_target.h>  // before highway.h
// Compiled once for each target:
#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "simd/simd_bytes-inl.h"
#include "simd/simd_quantize-inl.h"

#if HWY_ONCE
namespace fpemu::simd {

HWY_EXPORT(IsVectorTarget);
HWY_EXPORT(FiniteMaximumOnTarget);
HWY_EXPORT(BlockMaximaOnTarget);
HWY_EXPORT(EncodeOnTarget);
HWY_EXPORT(DecodeOnTarget);
HWY_EXPORT(ShuffleOnTarget);
HWY_EXPORT(ReorderOnTarget);

bool HasSimd() { return HWY_DYNAMIC_DISPATCH(IsVectorTarget)(); }

uint32_t FiniteMaximum(DType dtype, const uint8_t* x, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(FiniteMaximumOnTarget)(dtype, x, count);
}

void BlockMaxima(DType dtype, const uint8_t* x, int64_t count, int block, uint32_t* maxima) {
  HWY_DYNAMIC_DISPATCH(BlockMaximaOnTarget)(dtype, x, count, block, maxima);
}

void EncodeElements(const Encoding& encoding, DType dtype, const uint8_t* x, int64_t count,
                    const float* factors, uint8_t* codes) {
  HWY_DYNAMIC_DISPATCH(EncodeOnTarget)(encoding, dtype, x, count, factors, codes);
}

void DecodeElements(const uint8_t* planes, int item_bytes, int block, int64_t blocks,
                    const uint8_t* codes, const uint8_t* scales, uint8_t* values) {
  HWY_DYNAMIC_DISPATCH(DecodeOnTarget)(planes, item_bytes, block, blocks, codes, scales, values);
}

void ShuffleBytes(const Shuffle& shuffle, layout::Loop outer, layout::Loop inner,
                  const uint8_t* from, uint8_t* to) {
  HWY_DYNAMIC_DISPATCH(ShuffleOnTarget)(shuffle, outer, inner, from, to);
}

void ReorderNibbles(bool to_ggml, int block, int64_t bytes, const uint8_t* from, uint8_t* to) {
  HWY_DYNAMIC_DISPATCH(ReorderOnTarget)(to_ggml, block, bytes, from, to);
}

}  // namespace fpemu::simd
#endif
