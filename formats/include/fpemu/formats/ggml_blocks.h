// ggml keeps scales and codes in one stream, and pairs elements that lie half a block apart.
#pragma once

#include "fpemu/formats/recipe.h"

namespace fpemu {

// The elements and bytes of one of ggml's blocks: 32 in 17 for MXFP4, 64 in 36 for NVFP4.
constexpr int GgmlBlockElements(const BlockFormat& format) { return format == kNvfp4 ? 64 : 32; }
constexpr int GgmlBlockBytes(const BlockFormat& format) { return format == kNvfp4 ? 36 : 17; }

// The shape of the stream, U8 [..., bytes of a row]. Fails unless ggml can hold such a tensor.
Shape GgmlStreamShape(const BlockFormat& format, Shape shape);

// Neither direction changes a code or a scale byte. The stream has no global scale.
Tensor ToGgmlBlocks(const Quantized& quantized);
Quantized FromGgmlBlocks(const Tensor& stream, const BlockFormat& format);

}  // namespace fpemu
