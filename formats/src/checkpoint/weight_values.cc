// From a stored weight to its codes and its values.
#include <algorithm>
#include <array>

#include "checkpoint/recorded.h"
#include "checkpoint/weight_views.h"
#include "fpemu/formats/checkpoint.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/ggml_blocks.h"

namespace fpemu {
namespace {

// The type that GGUF models in FP4 use for their other layers: an f16 scale, then 32 signed bytes.
constexpr std::string_view kQ8 = "Q8_0";

Tensor ValuesOfQ8(const Weight& weight) {
  const NewTensor values(DType::kF32, weight.shape);
  const uint8_t* block = weight.data.tensor.data;
  for (int64_t first = 0, count = values.tensor.items(); first < count; first += 32, block += 34) {
    // The product of an f16 and a byte is exact.
    const auto scale = static_cast<float>(Decode(kF16, LoadItem(block, 2)));
    for (int i = 0; i < 32; ++i) {
      values.as<float>()[first + i] = scale * static_cast<float>(static_cast<int8_t>(block[2 + i]));
    }
  }
  return values.tensor;
}

// FP8 times the scale of its tile, in f32.
Tensor ValuesOfTiles(const Weight& weight, const Scheme& scheme, const Tensor& stored_scales) {
  const NewTensor values(DType::kF32, weight.shape);
  if (values.tensor.items() == 0) return values.tensor;
  std::array<float, 256> elements{};
  for (int code = 0; code < 256; ++code) elements[code] = Decode(scheme.element, code);
  const Tensor codes = Contiguous(weight.data.tensor);
  const std::vector<double> scales = Values(stored_scales);
  const Shape& tiles = stored_scales.shape;
  const int64_t rows = weight.shape.end()[-2];
  const int64_t columns = weight.shape.back();
  const int64_t width = scheme.columns != 0 ? scheme.columns : columns;
  for (int64_t row = 0, count = codes.items() / columns; row < count; ++row) {
    const int64_t matrix = tiles[0] > 1 ? row / rows : 0;
    const int64_t band = scheme.rows != 0 ? (weight.first_row + row % rows) / scheme.rows : 0;
    for (int64_t tile = 0; tile < tiles[2]; ++tile) {
      const auto scale = static_cast<float>(scales[(matrix * tiles[1] + band) * tiles[2] + tile]);
      const int64_t end = row * columns + std::min((tile + 1) * width, columns);
      for (int64_t i = row * columns + tile * width; i < end; ++i) {
        values.as<float>()[i] = elements[codes.data[i]] * scale;
      }
    }
  }
  return values.tensor;
}

// The codes in the order of block_format.h.
Tensor UsualCodes(const Weight& weight, const BlockFormat& format) {
  const Shape shape = CodesShape(format, weight.shape);
  if (weight.packing == Packing::kUsual)
    return Reinterpret(checkpoint::Linear(weight.data), CodesDType(format), shape);
  const Tensor stored = Contiguous(checkpoint::Linear(weight.data));
  const NewTensor codes(CodesDType(format), shape);
  const int64_t count = codes.tensor.items();
  if (weight.packing == Packing::kHighNibbleFirst) {
    for (int64_t i = 0; i < count; ++i) codes.data[i] = stored.data[i] << 4 | stored.data[i] >> 4;
    return codes.tensor;
  }
  for (int64_t i = 0; i < count; ++i) {
    const uint8_t* three = stored.data + i / 4 * 3;
    codes.data[i] = (three[0] | three[1] << 8 | three[2] << 16) >> i % 4 * 6 & 63;
  }
  return codes.tensor;
}

// As a row-major matrix with this many rows.
void Flatten(StoredTensor& stored, int64_t rows) {
  stored.shape = {rows, stored.tensor.items() / rows};
  stored.tensor = Reinterpret(stored.tensor, stored.tensor.dtype, stored.shape);
}

// Keeps `count` indices of the first dimension.
void Slice(StoredTensor& stored, int64_t first, int64_t count) {
  stored.tensor.data += first * stored.tensor.strides[0] * stored.tensor.item_bytes();
  stored.tensor.shape[0] = stored.shape[0] = count;
}

void KeepMatrix(StoredTensor& stored, int64_t index) {
  Slice(stored, index, 1);
  for (Shape* sizes : {&stored.shape, &stored.tensor.shape, &stored.tensor.strides})
    sizes->erase(sizes->begin());
}

// (W + up down) with each column times its smoothing, summed in f64.
std::vector<double> Folded(const Weight& part, const Transforms& transforms) {
  std::vector<double> values = Values(LoadValues(part));
  const int64_t columns = part.shape[1];
  if (transforms.up && transforms.down) {
    const std::vector<double> up = Values(*transforms.up);
    const std::vector<double> down = Values(*transforms.down);
    const int64_t rank = transforms.down->shape[0];
    for (int64_t row = 0; row < part.shape[0]; ++row) {
      for (int64_t r = 0; r < rank; ++r) {
        const double factor = up[(part.first_row + row) * rank + r];
        for (int64_t k = 0; k < columns; ++k)
          values[row * columns + k] += factor * down[r * columns + k];
      }
    }
  }
  if (transforms.smoothing) {
    const std::vector<double> smoothing = Values(*transforms.smoothing);
    for (int64_t i = 0; i < std::ssize(values); ++i) values[i] *= smoothing[i % columns];
  }
  return values;
}

}  // namespace

Weight checkpoint::WithoutLayouts(Weight weight) {
  const auto undo = [](StoredTensor& stored) {
    stored.tensor = checkpoint::Linear(stored);
    stored.layout = nullptr;
  };
  undo(weight.data);
  if (weight.scales) undo(*weight.scales);
  return weight;
}

Weight checkpoint::MatrixOf(Weight stack, int64_t index) {
  stack.shape.erase(stack.shape.begin());
  KeepMatrix(stack.data, index);
  if (stack.scales && stack.format) {
    KeepMatrix(*stack.scales, index);
  } else if (stack.scales && stack.scales->shape[0] > 1) {
    Slice(*stack.scales, index, 1);
  }
  for (std::optional<GlobalScale>* scale : {&stack.global, &stack.input_global}) {
    if (!*scale || (*scale)->per_matrix.empty()) continue;
    *scale = GlobalScale{(*scale)->per_matrix[index], (*scale)->form, (*scale)->range};
  }
  return stack;
}

Weight checkpoint::RowsOf(Weight matrix, int64_t first, int64_t count) {
  matrix.shape[0] = count;
  matrix.first_row += first;
  Slice(matrix.data, first, count);
  if (matrix.scales && matrix.format) Slice(*matrix.scales, first, count);
  return matrix;
}

Quantized LoadQuantized(const Weight& weight) {
  if (!weight.format) Fail("{} is {}, which has no block scales", weight.name, weight.type);
  const BlockFormat& format = *weight.format;
  Quantized quantized =
      weight.scales
          ? Quantized{format, UsualCodes(weight, format),
                      Reinterpret(checkpoint::Linear(*weight.scales), DTypeOf(format.scale),
                                  ScalesShape(format, weight.shape))}
          : FromGgmlBlocks(weight.data.tensor, format);
  quantized.global = weight.global;
  quantized.decoder = weight.decoder;
  return quantized;
}

bool HasValues(const Weight& weight) {
  return weight.scheme || weight.type == "F32" || weight.type == "BF16" || weight.type == "F16" ||
         weight.type == kQ8;
}

Tensor LoadValues(const Weight& weight) {
  const FloatEnvironment environment;
  if (!HasValues(weight)) Fail("{} is {}, which fpemu does not decode", weight.name, weight.type);
  if (weight.format) return Dequantize(LoadQuantized(weight));
  if (weight.scheme && weight.scales)
    return ValuesOfTiles(weight, *weight.scheme, weight.scales->tensor);
  return weight.type == kQ8 ? ValuesOfQ8(weight) : weight.data.tensor;
}

Tensor EffectiveValues(const Weight& weight, DType dtype) {
  const FloatEnvironment environment;
  if (weight.format && !weight.transforms) return Dequantize(LoadQuantized(weight), dtype);
  std::vector<double> values;
  if (weight.transforms) {
    values = Folded(weight, *weight.transforms);
  } else {
    const Tensor loaded = LoadValues(weight);
    if (loaded.dtype == dtype) return Contiguous(loaded);
    values = Values(loaded);
  }
  const NewTensor rounded(dtype, weight.shape);
  const DTypeInfo& type = Info(dtype);
  const FloatFormat format = type.format.value_or(kF32);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    StoreItem(rounded.data + i * type.item_bytes, type.item_bytes, Encode(format, values[i]));
  }
  return rounded.tensor;
}

void ForEachWeight(const Checkpoint& checkpoint,
                   const std::function<void(const Weight&, const Tensor&)>& visit,
                   const Progress& progress) {
  double total = 0;
  for (const Weight& weight : checkpoint.weights)
    total += static_cast<double>(ItemCount(weight.shape));
  double done = 0;
  for (const Weight& weight : checkpoint.weights) {
    if (progress) progress("reading weights", done / std::max(total, 1.0));
    if (HasValues(weight)) visit(weight, LoadValues(weight));
    done += static_cast<double>(ItemCount(weight.shape));
  }
}

void ForEachPart(const Weight& weight, const std::function<void(const Weight&)>& visit,
                 int64_t rows) {
  constexpr int64_t kElements = 1 << 22;
  if (ItemCount(weight.shape) == 0) return;
  const int64_t columns = weight.shape.empty() ? 1 : weight.shape.back();
  const int64_t all_rows = ItemCount(weight.shape) / columns;
  if (rows == 0) rows = std::max<int64_t>(kElements / columns, 1);
  Weight whole = checkpoint::WithoutLayouts(weight);
  const bool own_globals = whole.global && !whole.global->per_matrix.empty();
  const bool in_tiles = whole.scheme && !whole.format;
  if (whole.shape.size() > 2 && (own_globals || in_tiles || !whole.data.tensor.is_contiguous())) {
    for (int64_t i = 0; i < whole.shape[0]; ++i)
      ForEachPart(checkpoint::MatrixOf(whole, i), visit, rows);
    return;
  }
  if (whole.shape.size() != 2) {
    whole.shape = {all_rows, columns};
    Flatten(whole.data, all_rows);
    if (whole.scales) Flatten(*whole.scales, all_rows);
  }
  for (int64_t first = 0; first < all_rows; first += rows) {
    Weight part = checkpoint::RowsOf(whole, first, std::min(rows, all_rows - first));
    part.data.tensor = Contiguous(part.data.tensor);
    visit(part);
  }
}

}  // namespace fpemu
