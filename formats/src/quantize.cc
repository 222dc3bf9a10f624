#include <algorithm>
#include <array>
#include <cmath>

#include "fpemu/formats/block_quantizer.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/recipe.h"

namespace fpemu {

float GlobalScale::Multiplier() const {
  const FloatEnvironment environment;
  const volatile float value = stored;
  const volatile float result = form == GlobalForm::kDivisor ? 1 / value
                                : form == GlobalForm::kAmax  ? value / range
                                                             : value;
  return result;
}

Shape Quantized::shape() const {
  Shape shape = codes.shape;
  if (!shape.empty()) shape.back() *= format.elements_per_item();
  return shape;
}

Quantized Quantize(const Tensor& source, const Recipe& recipe, const QuantizeOptions& options) {
  const Tensor x = Contiguous(source);
  const BlockFormat& format = recipe.format;
  if (x.dtype != DType::kF32 && x.dtype != DType::kBf16 && x.dtype != DType::kF16) {
    Fail("only F32, BF16 and F16 can be quantized, not {}", Describe(x));
  }
  if (x.rank() == 0 || x.shape.back() % format.block != 0) {
    Fail("{} needs a last dimension that is a multiple of {}", recipe.name, format.block);
  }
  const FloatEnvironment environment;
  std::vector<float> values(x.items());
  WidenToFloat(x.dtype, x.data, x.items(), values.data());
  const BlockQuantizer quantizer(recipe, *Info(x.dtype).format,
                                 options.amax.value_or(LargestMagnitude(values)), options.global);
  Shape shape = x.shape;
  shape.back() = x.shape.back() / format.elements_per_item();
  const NewTensor codes(format.element == kE2M1 ? DType::kU8 : DTypeOf(format.element), shape);
  shape.back() = x.shape.back() / format.block;
  const NewTensor scales(DTypeOf(format.scale), shape);
  const int per_item = format.elements_per_item();
  for (int64_t block = 0; block < std::ssize(values) / format.block; ++block) {
    const std::span<const float> part(&values[block * format.block], format.block);
    std::array<uint8_t, kLargestBlock> plain{};
    scales.data[block] = quantizer.Quantize(part, LargestMagnitude(part), plain.data());
    for (int i = 0; i < format.block; ++i) {
      codes.data[(block * format.block + i) / per_item] |= plain[i] << (i % per_item * 4);
    }
  }
  return {format, codes.tensor, scales.tensor, quantizer.global()};
}

}  // namespace fpemu
