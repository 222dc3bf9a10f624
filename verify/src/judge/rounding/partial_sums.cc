#include "judge/rounding/partial_sums.h"

#include "fpemu/emu/step.h"
#include "fpemu/formats/block_quantizer.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "judge/rounding/partial_sums.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <cstddef>

#ifndef FPEMU_LANE_TOTALS
#define FPEMU_LANE_TOTALS
namespace fpemu::judge {

constexpr int kWalkLanes = 16;
constexpr int kWalkStride = 4 * kWalkLanes;  // products between two looks at the running totals

struct LaneTotals {
  float sum[kWalkLanes];
  float squares[kWalkLanes];
  float running[kWalkLanes];  // the sum of the running totals
  float running_squares[kWalkLanes];
};

}  // namespace fpemu::judge
#endif

HWY_BEFORE_NAMESPACE();
namespace fpemu::judge::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Writes the factors over 2^top, where `top` is their largest exponent, and returns `top`. Raising
// what is far smaller than the rest can only make a bound a little wider. `count` is padded.
int ScaleFactors(const Unpacked* factors, int64_t count, int fraction_bits, float* scaled,
                 bool& finite) {
  constexpr int kRange = 30;
  const hn::CappedTag<int32_t, kWalkLanes> d;
  const hn::RebindToFloat<decltype(d)> floats;
  auto significands = Zero(d);
  auto rest = Zero(d);  // from the lowest bits up: the exponent, the kind and the sign
  static_assert(sizeof(Unpacked) == 8 && offsetof(Unpacked, exponent) == 4 &&
                offsetof(Unpacked, kind) == 6);
  const auto load_exponents = [&](int64_t i) HWY_ATTR {
    LoadInterleaved2(d, reinterpret_cast<const int32_t*>(factors + i), significands, rest);
    return hn::ShiftRight<16>(hn::ShiftLeft<16>(rest));
  };
  auto tops = Set(d, kNoExponent);
  auto kinds = Zero(d);
  for (int64_t i = 0; i < count; i += Lanes(d)) {
    const auto exponents = load_exponents(i);
    tops = IfThenElse(significands == Zero(d), tops, Max(tops, exponents));
    kinds = Or(kinds, And(rest, Set(d, 0xFF0000)));
  }
  static_assert(static_cast<int>(Kind::kFinite) == 0);
  finite = AllTrue(d, kinds == Zero(d));
  tops = MaxOfLanes(d, tops);
  for (int64_t i = 0; i < count; i += Lanes(d)) {
    const auto exponents = Min(Max(load_exponents(i) - tops, Set(d, -kRange)), Zero(d));
    const auto powers = hn::ShiftLeft<23>(exponents + Set(d, 127 - fraction_bits));
    Store(ConvertTo(floats, significands) * BitCast(floats, powers), floats, scaled + i);
  }
  return GetLane(tops);
}

void WalkLanes(const float* a, const float* b, int64_t count, LaneTotals& totals) {
  const hn::CappedTag<float, kWalkLanes> d;
  for (size_t lane = 0; lane < kWalkLanes; lane += Lanes(d)) {
    auto sum = Zero(d);
    auto squares = Zero(d);
    auto running = Zero(d);
    auto running_squares = Zero(d);
    for (int64_t k = 0; k < count; k += kWalkStride) {
      const auto product = [&](int i) HWY_ATTR {
        return LoadU(d, a + k + i * kWalkLanes + lane) * LoadU(d, b + k + i * kWalkLanes + lane);
      };
      const auto v0 = product(0);
      const auto v1 = product(1);
      const auto v2 = product(2);
      const auto v3 = product(3);
      squares = squares + MulAdd(v0, v0, MulAdd(v1, v1, MulAdd(v2, v2, v3 * v3)));
      sum = sum + ((v0 + v1) + (v2 + v3));
      running = running + sum;
      running_squares = MulAdd(sum, sum, running_squares);
    }
    StoreU(sum, d, totals.sum + lane);
    StoreU(squares, d, totals.squares + lane);
    StoreU(running, d, totals.running + lane);
    StoreU(running_squares, d, totals.running_squares + lane);
  }
}

}  // namespace
}  // namespace fpemu::judge::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fpemu::judge {

HWY_EXPORT(ScaleFactors);
HWY_EXPORT(WalkLanes);

ScaledRow::ScaledRow(const RowReader& reader, int64_t batch, int64_t row) {
  lines.resize(CeilDiv(reader.k(), kWalkStride) * (kWalkStride / kWalkLanes));
  thread_local std::vector<Unpacked> factors;
  factors.resize(size());
  std::fill(factors.begin() + reader.k(), factors.end(), Unpacked{});
  reader.Read(batch, row, {0, reader.k()}, factors.data());
  auto* scaled = reinterpret_cast<float*>(lines.data());
  const int top = HWY_DYNAMIC_DISPATCH(ScaleFactors)(
      factors.data(), size(), reader.reading().fraction_bits(), scaled, finite);
  if (top == kNoExponent) return;
  unit = PowerOfTwo(top);
  const std::vector<float> scales = reader.FloatScalesOf(batch, row);
  if (const float largest = scales.empty() ? 1 : LargestMagnitude(scales); !scales.empty()) {
    finite &= std::isfinite(largest);
    unit *= largest > 0 ? largest : 1;
    for (size_t i = 0; largest > 0 && i < scales.size(); ++i) scaled[i] *= scales[i] / largest;
    if (largest == 0) std::fill_n(scaled, scales.size(), 0.0F);
  }
  const PartialSums squares = MeasurePartialSums(*this, *this);
  roots = {std::sqrt(squares.sum), std::sqrt(squares.spread), std::sqrt(squares.walk)};
}

PartialSums MeasurePartialSums(const ScaledRow& a, const ScaledRow& b) {
  const int64_t count = a.size();
  LaneTotals totals;
  HWY_DYNAMIC_DISPATCH(WalkLanes)(a.values(), b.values(), count, totals);
  const float per_look = static_cast<float>(kWalkStride) / static_cast<float>(count);
  float sum = 0;
  float squares = 0;
  float walk = 0;
  for (int lane = 0; lane < kWalkLanes; ++lane) {
    const float total = totals.sum[lane];
    // The mean of (total - running)^2 exceeds that of running^2 by this much.
    const float backwards = total * (total - 2 * per_look * totals.running[lane]);
    walk += std::sqrt(per_look * totals.running_squares[lane] + std::max(backwards, 0.0F));
    sum += total;
    squares += totals.squares[lane];
  }
  const double unit = a.unit * b.unit;
  return {sum * unit, std::sqrt(squares) * unit, walk * unit};
}

// By the Cauchy-Schwarz inequality, with room for the rounding of the measured figures. For `walk`
// it is used three times: on each running total, on their mean square, and across the lanes.
PartialSums LargestPartialSums(const ScaledRow& a, const ScaledRow& b) {
  constexpr double kRoom = 1.01;
  return {kRoom * a.roots.sum * b.roots.sum, kRoom * SpreadRoots(a, b),
          kRoom * a.roots.walk * b.roots.walk};
}

}  // namespace fpemu::judge
#endif
