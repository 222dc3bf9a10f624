// The vocabulary of the recipes' formulas, which the manual prints as they stand in the tables.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "fpemu/formats/approximate.h"
#include "fpemu/formats/recipe.h"

namespace fpemu::formulas {

inline constexpr float r6 = 1.0F / 6;
inline constexpr float r448 = 1.0F / 448;

inline float one0(float v) { return v == 0 ? 1 : v; }
inline float inv0(float v) { return v == 0 ? 0 : 1 / v; }
inline float inf0(float v) { return v == 0 ? INFINITY : v; }
inline float fin1(float v) { return std::isfinite(v) ? v : 1; }
inline float cap(float v) { return std::min(v, FLT_MAX); }
inline float normal(float v) { return std::max(v, FLT_MIN); }
inline float max(float v, float least) { return std::max(v, least); }
inline float rcp(float v) { return approximate::Rcp(v); }

// The power of two at or above v, and the one at or below it.
inline float up2(float v) {
  if (!std::isfinite(v)) return v;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(v) + 0x7FFFFF) & 0x7F800000);
}
inline float down2(float v) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(v) & 0x7F800000);
}
// As up2, but by a logarithm in f32, which takes what is just above a power of two for that power.
inline float uplog2(float v) {
  return std::exp2(std::ceil(static_cast<float>(std::log2(static_cast<double>(v)))));
}

inline float RoundedTo(const FloatFormat& format, float v) {
  return static_cast<float>(Decode(format, Encode(format, v)));
}

constexpr Recipe FormOf(std::string_view recipe, Recipe form) {
  form.of = recipe;
  return form;
}

std::span<const Recipe> FloatScaleRecipes();

}  // namespace fpemu::formulas

// clang-format off
#define FPEMU_FORMULA(expression)                                                        \
  Formula{#expression, [](const Terms& terms) -> float {                                 \
    [[maybe_unused]] const auto [input, A, g, a, t, s] = terms;                          \
    [[maybe_unused]] const auto T = [&](float v) { return RoundedTo(*terms.input, v); }; \
    return (expression);                                                                 \
  }}
// clang-format on
