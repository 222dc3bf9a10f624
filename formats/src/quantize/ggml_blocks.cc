#include "fpemu/formats/ggml_blocks.h"

#include <algorithm>
#include <array>

#include "fpemu/formats/error.h"
#include "simd/simd.h"

namespace fpemu {
namespace {

constexpr int64_t kBlocksInBuffer = 256;

void Reorder(bool to_ggml, int block, int64_t bytes, const uint8_t* from, uint8_t* to) {
  if (simd::HasSimd()) return simd::ReorderNibbles(to_ggml, block, bytes, from, to);
  std::fill_n(to, bytes, 0);
  for (int64_t paired = 0; paired < 2 * bytes; ++paired) {
    const int64_t j = paired % block;
    const int64_t ggml = paired - j + j % (block / 2) * 2 + j / (block / 2);
    const int64_t source = to_ggml ? paired : ggml;
    const int64_t target = to_ggml ? ggml : paired;
    to[target / 2] |= (from[source / 2] >> source % 2 * 4 & 15) << target % 2 * 4;
  }
}

// One of ggml's blocks has kScales scale bytes, then kCodes bytes of codes. One thread is several
// times faster than a file takes them.
template <int kScales, int kCodes>
void Join(int64_t blocks, const uint8_t* codes, const uint8_t* scales, uint8_t* stream) {
  for (int64_t first = 0; first < blocks; first += kBlocksInBuffer) {
    const int64_t count = std::min(kBlocksInBuffer, blocks - first);
    std::array<uint8_t, kBlocksInBuffer * kCodes> reordered;
    Reorder(true, 2 * kCodes / kScales, count * kCodes, codes + first * kCodes, reordered.data());
    for (int64_t i = 0; i < count; ++i) {
      uint8_t* block = stream + (first + i) * (kScales + kCodes);
      std::memcpy(block, scales + (first + i) * kScales, kScales);
      std::memcpy(block + kScales, &reordered[i * kCodes], kCodes);
    }
  }
}

template <int kScales, int kCodes>
void Split(int64_t blocks, const uint8_t* stream, uint8_t* codes, uint8_t* scales) {
  for (int64_t first = 0; first < blocks; first += kBlocksInBuffer) {
    const int64_t count = std::min(kBlocksInBuffer, blocks - first);
    std::array<uint8_t, kBlocksInBuffer * kCodes> gathered;
    for (int64_t i = 0; i < count; ++i) {
      const uint8_t* block = stream + (first + i) * (kScales + kCodes);
      std::memcpy(scales + (first + i) * kScales, block, kScales);
      std::memcpy(&gathered[i * kCodes], block + kScales, kCodes);
    }
    Reorder(false, 2 * kCodes / kScales, count * kCodes, gathered.data(), codes + first * kCodes);
  }
}

}  // namespace

Shape GgmlStreamShape(const BlockFormat& format, Shape shape) {
  if (format != kNvfp4 && format != kMxfp4) Fail("ggml has no blocks of {}", format.name);
  if (shape.empty() || shape.back() % GgmlBlockElements(format) != 0) {
    Fail("ggml's {} needs rows of a multiple of {} elements, not the shape {}", format.name,
         GgmlBlockElements(format), ToString(shape));
  }
  shape.back() = shape.back() / GgmlBlockElements(format) * GgmlBlockBytes(format);
  return shape;
}

Tensor ToGgmlBlocks(const Quantized& quantized) {
  const BlockFormat& format = quantized.format;
  const NewTensor stream(DType::kU8, GgmlStreamShape(format, quantized.shape()));
  if (quantized.scales.byte_count() * format.block != 2 * quantized.codes.byte_count()) {
    Fail("the scales {} do not fit the codes {}", Describe(quantized.scales),
         Describe(quantized.codes));
  }
  (format == kNvfp4 ? Join<4, 32> : Join<1, 16>)(stream.tensor.items() / GgmlBlockBytes(format),
                                                 Contiguous(quantized.codes).data,
                                                 Contiguous(quantized.scales).data, stream.data);
  return stream.tensor;
}

Quantized FromGgmlBlocks(const Tensor& stream, const BlockFormat& format) {
  const int bytes = GgmlBlockBytes(format);
  if (stream.rank() == 0 || stream.item_bytes() != 1 || stream.shape.back() % bytes != 0) {
    Fail("ggml's {} has rows of a multiple of {} bytes, not {}", format.name, bytes,
         Describe(stream));
  }
  Shape shape = stream.shape;
  shape.back() = shape.back() / bytes * GgmlBlockElements(format);
  GgmlStreamShape(format, shape);
  const NewTensor codes(DType::kU8, CodesShape(format, shape));
  const NewTensor scales(DTypeOf(format.scale), ScalesShape(format, shape));
  (format == kNvfp4 ? Split<4, 32> : Split<1, 16>)(stream.items() / bytes, Contiguous(stream).data,
                                                   codes.data, scales.data);
  return {
      .format = format, .codes = codes.tensor, .scales = scales.tensor, .decoder = Decoder::kGgml};
}

}  // namespace fpemu
