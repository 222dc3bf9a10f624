// From a stored weight to its codes and its values.
#include <algorithm>

#include "fpemu/formats/checkpoint.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/ggml_blocks.h"
#include "recorded.h"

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

// As a row-major matrix with this many rows.
StoredTensor Flattened(const StoredTensor& stored, int64_t rows) {
  const Tensor linear = Linear(stored);
  const Shape shape = {rows, linear.items() / rows};
  return {stored.name, Reinterpret(linear, linear.dtype, shape), nullptr, shape};
}

StoredTensor RowsOf(StoredTensor matrix, int64_t first, int64_t count) {
  matrix.tensor.data += first * matrix.shape[1] * matrix.tensor.item_bytes();
  matrix.tensor.shape[0] = matrix.shape[0] = count;
  return matrix;
}

}  // namespace

Quantized LoadQuantized(const Weight& weight) {
  if (!weight.format) Fail("{} is {}, which has no block scales", weight.name, weight.type);
  const BlockFormat& format = *weight.format;
  Quantized quantized = weight.scales
                            ? Quantized{format,
                                        Reinterpret(Linear(weight.data), CodesDType(format),
                                                    CodesShape(format, weight.shape)),
                                        Reinterpret(Linear(*weight.scales), DTypeOf(format.scale),
                                                    ScalesShape(format, weight.shape))}
                            : FromGgmlBlocks(weight.data.tensor, format);
  quantized.global = weight.global;
  quantized.decoder = weight.decoder;
  return quantized;
}

bool HasValues(const Weight& weight) {
  return weight.format || weight.type == "F32" || weight.type == "BF16" || weight.type == "F16" ||
         weight.type == kQ8;
}

Tensor LoadValues(const Weight& weight) {
  const FloatEnvironment environment;
  if (!HasValues(weight)) Fail("{} is {}, which fpemu does not decode", weight.name, weight.type);
  if (weight.format) return Dequantize(LoadQuantized(weight));
  return weight.type == kQ8 ? ValuesOfQ8(weight) : weight.data.tensor;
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
  const std::vector<float> globals =
      weight.global ? weight.global->per_matrix : std::vector<float>();
  const int64_t rows_per_scale = all_rows / std::max<int64_t>(std::ssize(globals), 1);
  const StoredTensor data = Flattened(weight.data, all_rows);
  const auto scales =
      weight.scales ? std::optional(Flattened(*weight.scales, all_rows)) : std::nullopt;
  Weight part = weight;
  for (int64_t first = 0; first < all_rows; first += part.shape[0]) {
    const int64_t count = std::min(rows, rows_per_scale - first % rows_per_scale);
    part.shape = {count, columns};
    part.data = RowsOf(data, first, count);
    if (scales) part.scales = RowsOf(*scales, first, count);
    if (!globals.empty()) {
      part.global = {globals[first / rows_per_scale], weight.global->form, weight.global->range};
    }
    visit(part);
  }
}

}  // namespace fpemu
