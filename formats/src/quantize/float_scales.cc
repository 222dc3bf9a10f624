#include "quantize/float_scales.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "fpemu/formats/block_quantizer.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/parallel.h"
#include "fpemu/formats/placement.h"

namespace fpemu {
namespace {

// A tensor's rows, counted over all its matrices, and the tiles that they lie in.
struct ScaleTiles {
  ScaleTiles(const Shape& shape, int64_t tile_rows, int64_t tile_columns)
      : columns(shape.back()),
        lines(columns == 0 ? 0 : ItemCount(shape) / columns),
        matrix_rows(tile_rows == kWhole || shape.size() < 2 ? lines : shape.end()[-2]),
        height(tile_rows),
        width(tile_columns),
        across(CeilDiv(columns, width)) {}

  // The index of the line's first scale.
  int64_t First(int64_t line) const {
    return (line / matrix_rows * CeilDiv(matrix_rows, height) + line % matrix_rows / height) *
           across;
  }

  // Calls visit(line, its values) for each line of `x`, on all threads.
  template <typename Visit>
  void ForEachLine(const Tensor& x, const Visit& visit) const {
    ParallelRuns(lines, 1 + (1 << 15) / (columns + 1), [&](int64_t first, int64_t end, int) {
      std::vector<float> values(columns);
      for (int64_t line = first; line < end; ++line) {
        WidenToFloat(x.dtype, x.data + line * columns * x.item_bytes(), columns, values.data());
        visit(line, std::span<const float>(values));
      }
    });
  }

  std::span<const float> Part(std::span<const float> line, int64_t tile) const {
    return line.subspan(tile * width, std::min(width, columns - tile * width));
  }

  int64_t columns;
  int64_t lines;
  int64_t matrix_rows;
  int64_t height;
  int64_t width;
  int64_t across;
};

// Encode to e4m3, saturating, in a form that the compiler turns into vectors. Adding a power of two
// whose last place is e4m3's does the rounding.
uint8_t SaturatedE4M3(float y) {
  constexpr int32_t kLargest = std::bit_cast<int32_t>(448.0F);
  constexpr int32_t kSmallestNormal = std::bit_cast<int32_t>(0x1p-6F);
  const auto bits = std::bit_cast<int32_t>(y);
  const int32_t size = std::min(bits & 0x7FFFFFFF, kLargest);
  const int32_t binade = std::max(size & 0x7F800000, kSmallestNormal);
  const int32_t magic = binade + (20 << 23);
  const auto sum = std::bit_cast<int32_t>(std::bit_cast<float>(size) + std::bit_cast<float>(magic));
  const int32_t code = (sum - magic + ((binade - kSmallestNormal) >> 20)) | (bits >> 24 & 0x80);
  return static_cast<uint8_t>((bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7F : code);
}

void EncodeTile(const Recipe& recipe, std::span<const float> x, float factor, uint8_t* codes) {
  const bool divides = recipe.floats.divides;
  if (!recipe.floats.integers) {
    for (size_t i = 0; !divides && i < x.size(); ++i) codes[i] = SaturatedE4M3(x[i] * factor);
    for (size_t i = 0; divides && i < x.size(); ++i) codes[i] = SaturatedE4M3(x[i] / factor);
    return;
  }
  for (size_t i = 0; i < x.size(); ++i) {
    const float y = divides ? x[i] / factor : x[i] * factor;
    const float whole = recipe.element.tie == Rounding::kNearestEven ? std::rint(y) : std::round(y);
    codes[i] = static_cast<int8_t>(std::isnan(y) ? 0 : std::clamp(whole, -127.0F, 127.0F));
  }
}

}  // namespace

Shape ScalesShape(const Recipe& recipe, Shape shape) {
  if (!recipe.has_float_scales()) return ScalesShape(recipe.format, shape);
  if (recipe.floats.rows == kWhole) return {1};
  shape.back() = CeilDiv(shape.back(), recipe.floats.columns);
  if (shape.size() > 1) shape.end()[-2] = CeilDiv(shape.end()[-2], recipe.floats.rows);
  return shape;
}

Tensor CodesAsOperand(const Quantized& quantized) {
  if (quantized.codes.dtype != DType::kI8) return quantized.codes;
  std::vector<uint16_t> codes;
  for (const double value : Values(quantized.codes)) codes.push_back(Encode(kBf16, value));
  return CopyTensor(DType::kBf16, quantized.codes.shape, codes);
}

Quantized QuantizeUnderFloatScales(const Tensor& x, const Recipe& recipe,
                                   const QuantizeOptions& options) {
  const FloatScaleRules& rules = recipe.floats;
  if (x.rank() == 0) Fail("{} needs an array, not a single number", recipe.name);
  if (rules.given != options.global.has_value() || !options.globals.empty()) {
    Fail("{} {}", recipe.name,
         rules.given ? "needs its one scale to be given" : "has no global scale");
  }
  if (options.amax && rules.rows != kWhole) Fail("{} takes no amax", recipe.name);

  const ScaleTiles tiles(x.shape, rules.rows, rules.columns);
  const NewTensor scales(DTypeOf(rules.scale), ScalesShape(recipe, x.shape));
  std::vector<float> by_line(tiles.lines * tiles.across);
  tiles.ForEachLine(x, [&](int64_t line, std::span<const float> values) {
    for (int64_t c = 0; c < tiles.across; ++c)
      by_line[line * tiles.across + c] = LargestMagnitude(tiles.Part(values, c));
  });
  std::vector<float> largest(scales.tensor.items());
  for (int64_t i = 0; i < std::ssize(by_line); ++i) {
    float& a = largest[tiles.First(i / tiles.across) + i % tiles.across];
    a = LargestMagnitude(std::array{a, by_line[i]});
  }

  std::vector<float> factors(largest.size());
  const int bytes = scales.tensor.item_bytes();
  for (size_t i = 0; i < largest.size(); ++i) {
    Terms terms = {.g = options.global.value_or(1), .a = options.amax.value_or(largest[i])};
    terms.t = rules.t.evaluate(terms);
    const uint32_t code = Encode(rules.scale, terms.t);
    terms.s = static_cast<float>(Decode(rules.scale, code));
    StoreItem(scales.data + i * bytes, bytes, code);
    factors[i] = rules.factor.evaluate(terms);
  }

  const NewTensor codes(rules.integers ? DType::kI8 : DType::kE4M3, x.shape);
  tiles.ForEachLine(x, [&](int64_t line, std::span<const float> values) {
    for (int64_t c = 0; c < tiles.across; ++c) {
      EncodeTile(recipe, tiles.Part(values, c), factors[tiles.First(line) + c],
                 codes.data + line * tiles.columns + c * tiles.width);
    }
  });
  return {
      .format = recipe.format,
      .codes = codes.tensor,
      .scales = scales.tensor,
      .nonfinite_blocks = std::ranges::count_if(largest, [](float a) { return !std::isfinite(a); }),
      .tile_rows = rules.rows,
      .tile_columns = rules.columns};
}

void DequantizeUnderFloatScales(const Quantized& quantized, DType dtype, uint8_t* values) {
  const Recipe tiling = {.floats = {quantized.tile_rows, quantized.tile_columns}};
  if (quantized.codes.rank() == 0 ||
      quantized.scales.shape != ScalesShape(tiling, quantized.codes.shape)) {
    Fail("the scales {} do not fit the codes {}", Describe(quantized.scales),
         Describe(quantized.codes));
  }
  const ScaleTiles tiles(quantized.codes.shape, quantized.tile_rows, quantized.tile_columns);
  const std::vector<double> scales = Values(quantized.scales);
  const Tensor codes = Contiguous(quantized.codes);
  const DTypeInfo& type = Info(dtype);
  ParallelFor(tiles.lines, [&](int64_t line, int /*thread*/) {
    for (int64_t c = 0, i = line * tiles.columns; c < tiles.columns; ++c, ++i) {
      const double q = codes.dtype == DType::kI8 ? static_cast<int8_t>(codes.data[i])
                                                 : Decode(kE4M3, codes.data[i]);
      const auto value = static_cast<float>(q * scales[tiles.First(line) + c / tiles.width]);
      StoreItem(values + i * type.item_bytes, type.item_bytes, Encode(*type.format, value));
    }
  });
}

}  // namespace fpemu
