// A value depends only on its code and its scale byte, so dequantizing is a table look-up.
#include <algorithm>
#include <cmath>

#include "fpemu/formats/error.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/parallel.h"
#include "fpemu/formats/recipe.h"
#include "quantize/float_scales.h"
#include "simd/simd.h"

namespace fpemu {
namespace {

constexpr int64_t kBlocksWorthThread = 8192;

float ValueOfCode(const Quantized& quantized, const GlobalScale& global, int scale, int code) {
  const BlockFormat& format = quantized.format;
  auto q = static_cast<float>(Decode(format.element, code));
  const auto s = static_cast<float>(Decode(format.scale, scale));
  if (quantized.decoder != Decoder::kStandard && q == 0) q = 0;
  if (quantized.decoder == Decoder::kGgml) {
    if (!std::isnan(s)) return q * s * global.Multiplier();
    return format.scale == kE8M0 ? 2 * q * 0x1p127F : q * 0 * global.Multiplier();
  }
  if (global.form == GlobalForm::kDivisor) return q * (s / global.stored);
  if (global.form == GlobalForm::kAmax) return q * s * global.stored / global.range;
  return q * (s * global.stored);
}

// [scale byte][byte of the item][code]
std::vector<uint8_t> BytePlanes(const Quantized& quantized, const GlobalScale& global,
                                const DTypeInfo& type) {
  const FloatEnvironment environment;
  const int codes = 1 << CodeBits(quantized.format.element);
  std::vector<uint8_t> planes(256 * type.item_bytes * codes);
  for (int scale = 0; scale < 256; ++scale) {
    for (int code = 0; code < codes; ++code) {
      const uint32_t item = Encode(*type.format, ValueOfCode(quantized, global, scale, code));
      for (int byte = 0; byte < type.item_bytes; ++byte) {
        planes[(scale * type.item_bytes + byte) * codes + code] = item >> 8 * byte;
      }
    }
  }
  return planes;
}

void DecodeBlocks(const std::vector<uint8_t>& planes, const BlockFormat& format, int item_bytes,
                  int64_t blocks, const uint8_t* codes, const uint8_t* scales, uint8_t* values) {
  const bool packed = format.elements_per_item() == 2;
  const int64_t fast = packed && simd::HasSimd() ? blocks - blocks % 2 : 0;
  simd::DecodeElements(planes.data(), item_bytes, format.block, fast, codes, scales, values);
  const int count = 1 << CodeBits(format.element);
  for (int64_t block = fast; block < blocks; ++block) {
    const uint8_t* own = &planes[scales[block] * item_bytes * count];
    for (int64_t i = block * format.block; i < (block + 1) * format.block; ++i) {
      const int code = (packed ? codes[i / 2] >> i % 2 * 4 : codes[i]) & (count - 1);
      for (int byte = 0; byte < item_bytes; ++byte) {
        values[i * item_bytes + byte] = own[byte * count + code];
      }
    }
  }
}

void Check(const Quantized& quantized, DType dtype) {
  if (dtype != DType::kF32 && dtype != DType::kBf16 && dtype != DType::kF16) {
    Fail("values can be dequantized to F32, BF16 or F16, not {}", Info(dtype).name);
  }
  if (quantized.tile_rows != 0) return;
  const BlockFormat& format = quantized.format;
  const Shape shape = quantized.shape();
  if (!format.scaled() || shape.empty() || shape.back() % format.block != 0 ||
      quantized.codes.item_bytes() != 1 || quantized.scales.item_bytes() != 1 ||
      quantized.scales.shape != ScalesShape(format, shape)) {
    Fail("codes {} and scales {} do not make {}, which has one scale byte for {} elements",
         Describe(quantized.codes), Describe(quantized.scales), format.name, format.block);
  }
  const auto given = quantized.global ? std::ssize(quantized.global->per_matrix) : 0;
  if (given != 0 && given != shape[0]) {
    Fail("{} global scales do not fit the shape {}", given, ToString(shape));
  }
}

}  // namespace

float GlobalScale::Multiplier() const {
  if (form != GlobalForm::kDivisor && form != GlobalForm::kAmax) return stored;
  const FloatEnvironment environment;
  // Volatile keeps the division between the two changes of environment.
  const volatile float value = stored;
  const volatile float result = form == GlobalForm::kDivisor ? 1 / value : value / range;
  return result;
}

void Dequantize(const Quantized& quantized, DType dtype, uint8_t* values) {
  Check(quantized, dtype);
  if (quantized.tile_rows != 0) return DequantizeUnderFloatScales(quantized, dtype, values);
  const BlockFormat& format = quantized.format;
  const Tensor codes = Contiguous(quantized.codes);
  const Tensor scales = Contiguous(quantized.scales);
  const DTypeInfo& type = Info(dtype);
  GlobalScale global = quantized.global.value_or(GlobalScale());
  const std::vector<float> all_stored = global.AllStored();
  const int64_t blocks = scales.items() / std::ssize(all_stored);
  int64_t done = 0;
  for (const float stored : all_stored) {
    global.stored = stored;
    const std::vector<uint8_t> planes = BytePlanes(quantized, global, type);
    ParallelRuns(blocks, kBlocksWorthThread, [&](int64_t begin, int64_t end, int /*thread*/) {
      const int64_t first = done + begin;
      DecodeBlocks(planes, format, type.item_bytes, end - begin,
                   codes.data + first * format.block / format.elements_per_item(),
                   scales.data + first, values + first * format.block * type.item_bytes);
    });
    done += blocks;
  }
}

Tensor Dequantize(const Quantized& quantized, DType dtype) {
  const NewTensor values(dtype, quantized.shape());
  Dequantize(quantized, dtype, values.data);
  return values.tensor;
}

}  // namespace fpemu
