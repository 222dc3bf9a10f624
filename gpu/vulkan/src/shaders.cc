#include "shaders.h"

#include <initializer_list>

namespace fpemu::vulkan {

std::span<const uint32_t> CodeOf(Shader shader) {
  static const std::initializer_list<uint32_t> kCode[] = {
      {
#include "compare.inc"
      },
      {
#include "decode.inc"
      },
      {
#include "exact.inc"
      },
      {
#include "f16_gemm.inc"
      },
      {
#include "finish.inc"
      },
      {
#include "fp4_gemm.inc"
      },
      {
#include "fp4_gemv.inc"
      },
      {
#include "join.inc"
      },
      {
#include "quantize.inc"
      },
      {
#include "steps.inc"
      },
  };
  return kCode[static_cast<int>(shader)];
}

}  // namespace fpemu::vulkan
