// How a layer's weights, its activations or a KV cache are quantized, in no library's words.
#pragma once

#include <cstdint>
#include <string>

#include "fpemu/formats/block_format.h"

namespace fpemu {

// ModelOpt's W4A8 models have NVFP4's two levels of scales over blocks of 32.
inline constexpr BlockFormat kNvfp4Block32{"nvfp4_block32", kE2M1, kUE4M3, 32};

enum class ScaleType : uint8_t {
  kFloat,
  kE8M0,
  kE4M3,  // under a global scale
};

struct Scheme {
  FloatFormat element;
  // The tile of elements that share a scale, where 0 stands for all. So 0 x 0 is one scale for the
  // tensor, and 1 x 0 one for each channel or token.
  int64_t rows = 0;
  int64_t columns = 0;
  ScaleType scale = ScaleType::kFloat;
  // Every scale is computed while the model runs. NVFP4 activations are not dynamic in this sense,
  // since their global scale comes from calibration.
  bool dynamic = false;

  bool operator==(const Scheme& other) const = default;
};

constexpr Scheme SchemeOf(const BlockFormat& format, bool dynamic = false) {
  return {format.element, 1, format.block,
          format.scale == kE8M0 ? ScaleType::kE8M0 : ScaleType::kE4M3, dynamic};
}

inline constexpr Scheme kFp8PerTensor{kE4M3};
inline constexpr Scheme kFp8PerChannel{kE4M3, 1};
inline constexpr Scheme kFp8PerToken{kE4M3, 1, 0, ScaleType::kFloat, /*dynamic=*/true};

// "nvfp4", "e4m3 per tensor", "dynamic e4m3 per 1x128".
std::string Describe(const Scheme& scheme);

}  // namespace fpemu
