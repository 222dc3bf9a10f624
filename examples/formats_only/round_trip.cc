// Quantizes a row to MXFP4, stores it, reads it back and prints its values.
#include <fmt/core.h>
#include <fmt/ranges.h>

#include <exception>
#include <span>
#include <vector>

#include "fpemu/formats/files.h"
#include "fpemu/formats/recipe.h"

int main() try {
  std::vector<float> row = {12.0F, -5.2F, 2.5F, 0.4F};
  row.resize(32);
  fpemu::Quantized quantized = fpemu::Quantize(fpemu::CopyTensor(fpemu::DType::kF32, {1, 32}, row),
                                               fpemu::FindRecipe("mx_aiter_even"));
  fpemu::WriteTensors("row.npz", {{{"x", quantized.codes}, {"x_scale", quantized.scales}}, {}});

  quantized.codes = fpemu::ReadTensors("row.npz").tensors.at("x");
  const fpemu::Tensor values = fpemu::Dequantize(quantized);
  fmt::print("{:g}\n", fmt::join(std::span(reinterpret_cast<const float*>(values.data), 4), " "));
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
