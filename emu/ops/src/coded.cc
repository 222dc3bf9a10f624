#include "fpemu/ops/coded.h"

#include <algorithm>
#include <utility>

#include "fpemu/emu/selection.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/error.h"
#include "stages.h"

namespace fpemu::ops {
namespace {

bool SameCode(const FloatFormat& format, uint32_t x, uint32_t y) {
  return x == y || (Unpack(format, x).kind == Kind::kNan && Unpack(format, y).kind == Kind::kNan);
}

std::vector<float> GlobalScalesOf(const Layer& layer, const Piece& piece) {
  std::vector<float> divisors;
  for (size_t i = 0; !layer.output.global_scales.empty() && i < piece.rows.size(); ++i)
    divisors.push_back(layer.output.global_scales[piece.rows[i]]);
  return divisors;
}

// The outputs of a piece, from linear matrices of codes and scales. Row i of the piece is row
// rows[i] of those, and its first column is their `first`.
Coded Gathered(const Layer& layer, const Piece& piece, const Recipe* recipe, const Tensor& codes,
               const Tensor& scales, std::span<const int64_t> rows, int64_t first) {
  Coded coded = {.element = recipe != nullptr ? recipe->format.element : layer.output.format,
                 .columns = piece.columns.count,
                 .global_scales = GlobalScalesOf(layer, piece)};
  coded.codes.resize(rows.size() * coded.columns);
  const int bytes = codes.item_bytes();
  const bool packed = coded.element == kE2M1;
  const bool integers = recipe != nullptr && recipe->floats.integers;
  stages::ForEachLine(std::ssize(rows), coded.columns, [&](int64_t line) {
    const uint8_t* row = codes.data + rows[line] * codes.shape[1] * bytes;
    uint32_t* to = &coded.codes[line * coded.columns];
    for (int64_t c = first; c < first + coded.columns; ++c) {
      *to++ = packed     ? row[c / 2] >> c % 2 * 4 & 15
              : integers ? Encode(kBf16, static_cast<int8_t>(row[c]))
                         : LoadItem(row + c * bytes, bytes);
    }
  });
  if (recipe == nullptr) return coded;

  const bool floats = recipe->has_float_scales();
  coded.scale = floats ? recipe->floats.scale : recipe->format.scale;
  coded.block = floats ? recipe->floats.columns : recipe->format.block;
  const int64_t height = floats ? recipe->floats.rows : 1;
  const int64_t across = scales.shape.back();
  for (const int64_t row : rows) {
    for (int64_t c = first; c < first + coded.columns; c += coded.block) {
      const int64_t index = row / height * across + c / coded.block;
      coded.scales.push_back(
          LoadItem(scales.data + index * scales.item_bytes(), scales.item_bytes()));
    }
  }
  return coded;
}

// The values of float or e8m0 scales, in the recipe's own dtype.
Tensor AsFloatScales(Tensor scales, const Recipe& recipe) {
  const FloatFormat& format = recipe.floats.scale;
  if (scales.dtype == DTypeOf(format)) return Contiguous(scales);
  if (scales.item_bytes() == 1) scales.dtype = DType::kE8M0;
  const NewTensor floats(DTypeOf(format), scales.shape);
  uint8_t* to = floats.data;
  for (const double value : Values(scales)) {
    StoreItem(to, floats.tensor.item_bytes(), Encode(format, value));
    to += floats.tensor.item_bytes();
  }
  return floats.tensor;
}

// `stored` has items of the right size. A batch is laid out matrix by matrix, or as one tall
// matrix.
std::optional<Tensor> Unlaid(const Tensor& stored, const Layout& layout, const Shape& shape) {
  const Shape stacked = {ItemCount(shape) / shape.back(), shape.back()};
  for (const Shape& as : {shape.size() > 2 ? shape : stacked, stacked}) {
    if (Fits(layout, as.end()[-2], as.back()) &&
        ItemCount(StoredShape(layout, as)) == stored.items()) {
      return Reinterpret(FromLayout(stored, layout, as), stored.dtype, stacked);
    }
  }
  // Some libraries pad linear scales to whole tiles.
  if (layout.name != "linear" || stored.rank() != 2 || stored.shape[0] < stacked[0] ||
      stored.shape[0] >= stacked[0] + 256 || stored.shape[1] < stacked[1] ||
      stored.shape[1] > CeilDiv(stacked[1], 4) * 4 || stored.item_bytes() > 1) {
    return std::nullopt;
  }
  return Contiguous(Narrow(Narrow(stored, 0, 0, stacked[0]), 1, 0, stacked[1]));
}

}  // namespace

double Coded::ScaleAt(int64_t i) const {
  const double own = scales.empty() ? 1 : Decode(scale, scales[ScaleIndex(i)]);
  return global_scales.empty() ? own : own / global_scales[i / columns];
}

bool Coded::SameAt(const Coded& other, int64_t i) const {
  if (scales.empty()) return SameCode(element, codes[i], other.codes[i]);
  const uint32_t own = scales[ScaleIndex(i)];
  if (!SameCode(scale, own, other.scales[ScaleIndex(i)])) return false;
  // Libraries leave the codes under a NaN scale undefined.
  return SameCode(element, codes[i], other.codes[i]) || Unpack(scale, own).kind == Kind::kNan;
}

const Recipe* ResultRecipe(const Layer& layer, const Settings& settings) {
  return settings.Get(layer.op == Op::kQuantize ? key::kARecipe : key::kOutRecipe);
}

Quantized QuantizeResult(const Context& context, const Lines& values) {
  const Layer& layer = context.layer;
  const Recipe* recipe = ResultRecipe(layer, context.settings);
  if (recipe == nullptr && layer.output.scale_is_given) recipe = &FindAnyRecipe("fp8_static");
  if (recipe == nullptr) {
    Fail(
        "the result is quantized, but by which recipe? Name one from `fpemu list recipes` with {}.",
        advice::Option(layer.op == Op::kQuantize ? key::kARecipe : key::kOutRecipe));
  }
  const FloatFormat format = layer.op == Op::kQuantize ? Info(layer.x.dtype).format.value()
                                                       : context.FormatAt(Point::kResult);
  const Tensor x = stages::TensorOf(values, format);
  if (layer.output.scale_is_given)
    return Quantize(x, *recipe, {.global = Values(layer.output.scales.value()).front()});
  return stages::QuantizeUnder(x, *recipe, GlobalScalesOf(layer, context.piece));
}

Coded Encoded(const Context& context, const Lines& values) {
  const Layer& layer = context.layer;
  if (layer.output.quantized) {
    const Quantized quantized = QuantizeResult(context, values);
    const Recipe* recipe = ResultRecipe(layer, context.settings);
    return Gathered(layer, context.piece, recipe != nullptr ? recipe : &FindAnyRecipe("fp8_static"),
                    quantized.codes, quantized.scales,
                    Selection::Of({{}, {0, values.count}, {}}).rows, 0);
  }
  const FloatFormat format = layer.output.format;
  const Rounding rounding =
      context.settings.Get(key::kOutRounding).value_or(Rounding::kNearestEven);
  Coded coded = {.element = format,
                 .columns = values.width,
                 .codes = std::vector<uint32_t>(values.values.size()),
                 .global_scales = GlobalScalesOf(layer, context.piece)};
  stages::ForEachLine(values.count, values.width, [&](int64_t line) {
    const float global = coded.global_scales.empty() ? 1 : coded.global_scales[line];
    uint32_t* to = &coded.codes[line * values.width];
    for (const float value : values[line]) {
      // A GPU's conversion to FP8 saturates.
      *to++ = CodeBits(format) > 8 ? Cast(format, value, rounding)
                                   : Encode(format, value * global, rounding, Overflow::kSaturate);
    }
  });
  return coded;
}

std::optional<Tensor> LinearScales(const Tensor& stored, const Recipe& recipe, const Layout& layout,
                                   const Shape& shape) {
  const DTypeInfo& type = Info(stored.dtype);
  if (!recipe.has_float_scales()) {
    if (layout.use == LayoutUse::kFloatScales ||
        (!type.is_integer && stored.dtype != DTypeOf(recipe.format.scale))) {
      return std::nullopt;
    }
    const bool is_view = stored.item_bytes() == 1 && PlaceSixDimensionalView(stored);
    if (is_view && layout.name != "blocked_128x4") return std::nullopt;
    Shape bytes = is_view || stored.rank() == 0 ? Shape{stored.items()} : stored.shape;
    bytes.back() *= stored.item_bytes();
    return Unlaid(Reinterpret(is_view ? BlockedBytesOfView(stored) : stored,
                              DTypeOf(recipe.format.scale), bytes),
                  layout, shape);
  }

  const bool exponents =
      stored.dtype == DType::kE8M0 || stored.dtype == DType::kU8 || stored.dtype == DType::kI32;
  if (layout.use == LayoutUse::kScales || stored.rank() > 3 ||
      (!exponents && (type.is_integer || type.item_bytes == 1 || layout.name == "packed_ue8m0"))) {
    return std::nullopt;
  }
  Tensor items = stored;
  if (stored.dtype == DType::kI32 && stored.rank() > 0) {
    const int64_t columns = 4 * stored.shape.back();
    items = Reinterpret(stored, DType::kU8, {stored.byte_count() / columns, columns});
  }
  const std::optional<Tensor> linear = Unlaid(items, layout, shape);
  return linear ? std::optional(AsFloatScales(*linear, recipe)) : std::nullopt;
}

Written::Written(const Layer& layer, const Settings& settings)
    : layer_(&layer),
      recipe_(ResultRecipe(layer, settings)),
      layout_(&settings.LayoutOf(key::kOutScaleLayout)) {}

std::optional<Written> Written::Read(const Layer& layer, const Settings& settings) {
  Written written(layer, settings);
  const Output& output = layer.output;
  if (!output.quantized) return written;
  const Recipe& recipe = *written.recipe_;
  const BlockFormat& format = recipe.format;
  const Tensor& codes = output.codes.value();
  if ((format.scaled() && layer.columns % format.block != 0) || codes.item_bytes() != 1 ||
      codes.shape != Shape{layer.rows, layer.columns / format.elements_per_item()} ||
      (!Info(codes.dtype).is_integer && codes.dtype != DTypeOf(format.element))) {
    return std::nullopt;
  }
  const std::optional<Tensor> scales = LinearScales(output.scales.value(), recipe, *written.layout_,
                                                    ScalesShape(recipe, output.shape));
  if (!scales) return std::nullopt;
  written.scales_ = *scales;
  return written;
}

Coded Written::Of(const Piece& piece) const {
  return Gathered(*layer_, piece, recipe_, layer_->output.codes.value(), scales_, piece.rows,
                  piece.columns.first);
}

int64_t Written::NanPadding() const {
  if (recipe_ == nullptr || recipe_->has_float_scales() || !layout_->fill) return 0;
  Shape padded = ScalesShape(*recipe_, layer_->output.shape);
  const int64_t used = std::exchange(padded.back(), Padded(layout_->columns, padded.back()));
  const Tensor all =
      LinearScales(layer_->output.scales.value(), *recipe_, *layout_, padded).value();
  int64_t nans = 0;
  for (int64_t i = 0; used < padded.back() && i < all.items(); ++i) {
    const bool is_nan = Unpack(recipe_->format.scale, all.data[i]).kind == Kind::kNan;
    nans += is_nan && i % padded.back() >= used ? 1 : 0;
  }
  return nans;
}

}  // namespace fpemu::ops
