// The compiled shaders, and one launch of one of them.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <span>

#include "../shaders/params.h"
#include "fpemu/formats/placement.h"

namespace fpemu::vulkan {

enum class Shader : uint8_t {
  kCompare,
  kDecode,
  kExact,
  kF16Gemm,
  kFinish,
  kFp4Gemm,
  kFp4Gemv,
  kJoin,
  kQuantize,
  kSteps,
};

std::span<const uint32_t> CodeOf(Shader shader);

// What every device has room for.
inline constexpr size_t kParamsBytes = 128;

struct Dispatch {
  template <typename Params>
  Dispatch(Shader shader, uint32_t variant, const Params& given, std::array<int64_t, 3> groups,
           int64_t work)
      : shader(shader), variant(variant), groups(groups), work(work) {
    static_assert(sizeof given <= kParamsBytes && sizeof given % 8 == 0);
    std::memcpy(params.data(), &given, sizeof given);
  }

  Shader shader;
  uint32_t variant;  // the shader's specialization constant
  std::array<int64_t, 3> groups;
  int64_t work;  // in the time of one product of a fast shader
  std::array<uint8_t, kParamsBytes> params = {};
};

// For a shader with one invocation for each item.
constexpr std::array<int64_t, 3> LinearGroups(int64_t items) {
  return {CeilDiv(items, kLinearGroup), 1, 1};
}

}  // namespace fpemu::vulkan
