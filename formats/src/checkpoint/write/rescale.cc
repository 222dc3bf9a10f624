#include "checkpoint/write/rescale.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "fpemu/formats/float_environment.h"

namespace fpemu::checkpoint {
namespace {

// The fewest elements that share a scale in any format.
constexpr int kRun = 16;

bool IsZeroRun(const Tensor& codes, int64_t run) {
  uint64_t bits = 0;
  std::memcpy(&bits, codes.data + run * kRun / 2, sizeof bits);
  return (bits & 0x7777777777777777) == 0;
}

double Worth(float stored, const GlobalScale& scale) {
  if (scale.form == GlobalForm::kDivisor) return 1.0 / stored;
  return scale.form == GlobalForm::kAmax ? double{stored} / scale.range : stored;
}

std::array<double, 256> ScaleValues(const Quantized& quantized) {
  const GlobalScale global = quantized.global.value_or(GlobalScale());
  std::array<double, 256> values{};
  for (int byte = 0; byte < 256; ++byte) {
    values[byte] = Decode(quantized.format.scale, byte) * Worth(global.stored, global);
  }
  return values;
}

}  // namespace

double LargestScaleInUse(const Quantized& quantized) {
  const std::array<double, 256> values = ScaleValues(quantized);
  const int shift = quantized.format.block == kRun ? 0 : 1;
  double largest = 0;
  for (int64_t run = 0, runs = quantized.scales.items() << shift; run < runs; ++run) {
    const double value = values[quantized.scales.data[run >> shift]];
    if (value > largest && std::isfinite(value) && !IsZeroRun(quantized.codes, run))
      largest = value;
  }
  return largest;
}

float MultiplierFor(double largest_scale) {
  if (largest_scale == 0) return 1;
  return static_cast<float>(PowerOfTwo(std::clamp(std::ilogb(largest_scale) - 8, -126, 127)));
}

std::optional<Tensor> ExactScales(const Quantized& quantized, const BlockFormat& format,
                                  float multiplier) {
  const std::array<double, 256> values = ScaleValues(quantized);
  std::array<uint8_t, 256> nearest{};
  std::array<bool, 256> exact{};
  for (int byte = 0; byte < 256; ++byte) {
    const double wanted = values[byte] / multiplier;
    nearest[byte] = Encode(format.scale, wanted, Rounding::kNearestEven, Overflow::kSaturate);
    exact[byte] = std::isnan(wanted) || Decode(format.scale, nearest[byte]) == wanted;
  }
  const NewTensor scales(DTypeOf(format.scale), ScalesShape(format, quantized.shape()));
  const int shift = quantized.format.block == kRun ? 0 : 1;
  const int runs = format.block / kRun;
  for (int64_t block = 0, blocks = scales.tensor.items(); block < blocks; ++block) {
    bool settled = false;
    for (int64_t run = block * runs; run < (block + 1) * runs; ++run) {
      const uint8_t byte = quantized.scales.data[run >> shift];
      if (!settled) scales.data[block] = nearest[byte];
      if (!std::isnan(values[byte]) && IsZeroRun(quantized.codes, run)) continue;
      if (!exact[byte] || scales.data[block] != nearest[byte]) return std::nullopt;
      settled = true;
    }
  }
  return scales.tensor;
}

GlobalScale InForm(const GlobalScale& scale, GlobalForm form, double& change) {
  if (scale.form == form) return scale;
  const FloatEnvironment environment;
  GlobalScale result{scale.stored, form, kNvfp4Range, scale.per_matrix};
  const auto convert = [&](float& stored) {
    const double worth = Worth(stored, scale);
    stored = static_cast<float>(form == GlobalForm::kDivisor ? 1 / worth : worth);
    if (worth != 0) change = std::max(change, std::abs(Worth(stored, result) / worth - 1));
  };
  convert(result.stored);
  std::ranges::for_each(result.per_matrix, convert);
  return result;
}

}  // namespace fpemu::checkpoint
