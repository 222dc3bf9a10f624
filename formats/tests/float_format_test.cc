#include "fpemu/formats/float_format.h"

#include <cmath>
#include <vector>

#include "testing.h"

#if __has_include(<cuda_fp4.h>)
#include <cuda_fp4.h>
#include <cuda_fp8.h>
#endif

namespace fpemu {
namespace {

// The formats as their specifications describe them, with nothing taken from the descriptors.
struct Specification {
  FloatFormat format;
  double smallest;  // positive value
  double largest;   // finite value
  int per_binade;   // values
  int nans;         // among all codes
  bool has_infinity;
};

const Specification kSpecifications[] = {
    {kE2M1, 0.5, 6, 2, 0, false},
    {kE2M3, 0.125, 7.5, 8, 0, false},
    {kE3M2, 0.0625, 28, 4, 0, false},
    {kE4M3, 0x1p-9, 448, 8, 2, false},
    {kE5M2, 0x1p-16, 57344, 4, 6, true},
    {kE4M3Fnuz, 0x1p-10, 240, 8, 1, false},
    {kE5M2Fnuz, 0x1p-17, 57344, 4, 1, false},
    {kUE4M3, 0x1p-9, 448, 8, 1, false},
    {kE8M0, 0x1p-127, 0x1p127, 1, 1, false},
    {kF16, 0x1p-24, 65504, 1024, 2046, true},
    {kBf16, 0x1p-133, 0x1.FEp127, 128, 254, true},
    {kTf32, 0x1p-136, 0x1.FFCp127, 1024, 2046, true},
};
static_assert(std::size(kSpecifications) + 1 == kFloatFormats.size(), "f32 has its own test");

// The values that are not negative, in order, and then the one that would come next.
std::vector<double> Ladder(const Specification& specification) {
  std::vector<double> values = {specification.format == kE8M0 ? specification.smallest : 0};
  for (double step = specification.smallest; values.back() <= specification.largest;) {
    if (values.back() == 2 * specification.per_binade * step) step *= 2;
    values.push_back(values.back() + step);
  }
  return values;
}

TEST_CASE("every code of every format has its specified value") {
  for (const Specification& specification : kSpecifications) {
    const FloatFormat& f = specification.format;
    INFO(f.name);
    const std::vector<double> ladder = Ladder(specification);
    CHECK(MaxFinite(f) == specification.largest);
    int wrong = 0;
    int nans = 0;
    for (uint32_t index = 0; index < 1U << (CodeBits(f) - f.padding_bits); ++index) {
      const uint32_t code = index << f.padding_bits;
      const uint32_t rung = (code & ~SignBit(f)) >> f.padding_bits;
      const double value = Decode(f, code);
      if (std::isnan(value)) {
        ++nans;
        continue;
      }
      const bool infinite = specification.has_infinity && rung + 1 == ladder.size();
      wrong += std::abs(value) != (infinite ? INFINITY : ladder.at(rung));
      wrong += std::signbit(value) != ((code & SignBit(f)) != 0);
      wrong += Encode(f, value) != code;
    }
    CHECK(wrong == 0);
    CHECK(nans == specification.nans);
    CHECK(std::isnan(Decode(f, Encode(f, NAN))) == (specification.nans > 0));
  }
}

// Whether `value`, between rungs `low` and `high`, goes up. `odd` is the last digit of `low`.
bool GoesUp(Rounding rounding, double value, double low, double high, bool odd) {
  if (rounding == Rounding::kTowardZero) return false;
  if (rounding == Rounding::kAwayFromZero) return true;
  if (value != (low + high) / 2) return value > (low + high) / 2;
  return rounding == Rounding::kNearestAway || (rounding == Rounding::kNearestEven && odd);
}

TEST_CASE("every rounding boundary of every format, in every mode") {
  for (const Specification& specification : kSpecifications) {
    const FloatFormat& f = specification.format;
    INFO(f.name);
    const std::vector<double> ladder = Ladder(specification);
    const double special = specification.has_infinity ? INFINITY
                           : specification.nans > 0   ? NAN
                                                      : specification.largest;
    const auto same = [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); };
    int wrong = 0;
    for (size_t rung = 0; rung + 1 < ladder.size(); ++rung) {
      const double low = ladder[rung];
      const double high = ladder[rung + 1];
      const double middle = (low + high) / 2;
      // With no mantissa the significand is always 1, so a tie goes up.
      const bool odd = f.mantissa_bits == 0 || rung % 2 == 1;
      for (const double value : {std::nextafter(low, high), std::nextafter(middle, low), middle,
                                 std::nextafter(middle, high), std::nextafter(high, low)}) {
        for (const Rounding rounding :
             {Rounding::kNearestEven, Rounding::kNearestAway, Rounding::kNearestTowardZero,
              Rounding::kTowardZero, Rounding::kAwayFromZero}) {
          const double rounded = GoesUp(rounding, value, low, high, odd) ? high : low;
          const double expected = rounded > specification.largest ? special : rounded;
          wrong += !same(Decode(f, Encode(f, value, rounding)), expected);
          wrong +=
              !same(Decode(f, Encode(f, -value, rounding)), f.is_signed ? -expected : expected);
          wrong += Decode(f, Encode(f, value, rounding, Overflow::kSaturate)) !=
                   std::min(rounded, specification.largest);
        }
      }
    }
    CHECK(wrong == 0);
    CHECK(same(Decode(f, Encode(f, 1e300)), special));
    CHECK(Decode(f, Encode(f, 1e-300)) == ladder[0]);
  }
}

TEST_CASE("f32 agrees with the processor") {
  int wrong = 0;
  for (uint64_t code = 0; code < 0x7F800000; code += code < 5000 ? 1 : 4099) {
    const double low = std::bit_cast<float>(static_cast<uint32_t>(code));
    const double middle = (low + std::bit_cast<float>(static_cast<uint32_t>(code + 1))) / 2;
    wrong += Decode(kF32, code) != low;
    for (const double value :
         {low, std::nextafter(middle, 0), middle, -std::nextafter(middle, 1e99)}) {
      wrong += Encode(kF32, value) != std::bit_cast<uint32_t>(static_cast<float>(value));
    }
  }
  CHECK(wrong == 0);
}

TEST_CASE("e2m1, e4m3 and e8m0 agree with the CUDA Toolkit's host conversions") {
#if __has_include(<cuda_fp4.h>)
  int wrong = 0;
  // Each bf16 and the floats beside it: every value and every midpoint of the three formats.
  for (uint32_t upper = 0; upper < 0x10000; ++upper) {
    for (const uint32_t lower : {0U, 1U, 0xFFFFU}) {
      const auto x = std::bit_cast<float>(upper << 16 | lower);
      if (std::isnan(x)) continue;
      constexpr auto kEven = Rounding::kNearestEven;
      constexpr auto kSaturate = Overflow::kSaturate;
      wrong += Encode(kE2M1, x) != __nv_cvt_float_to_fp4(x, __NV_E2M1, cudaRoundNearest);
      wrong += Encode(kE2M1, x, Rounding::kTowardZero) !=
               __nv_cvt_float_to_fp4(x, __NV_E2M1, cudaRoundZero);
      wrong +=
          Encode(kE4M3, x, kEven, kSaturate) != __nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E4M3);
      wrong += Encode(kE4M3, x) != __nv_cvt_float_to_fp8(x, __NV_NOSAT, __NV_E4M3);
      wrong += Encode(kE8M0, x, Rounding::kTowardZero, kSaturate) !=
               __nv_cvt_float_to_e8m0(x, __NV_SATFINITE, cudaRoundZero);
      wrong += Encode(kE8M0, x, Rounding::kAwayFromZero, kSaturate) !=
               __nv_cvt_float_to_e8m0(x, __NV_SATFINITE, cudaRoundPosInf);
    }
  }
  const auto differ = [](double a, double b) {
    return a != b && !(std::isnan(a) && std::isnan(b));
  };
  for (uint32_t code = 0; code < 256; ++code) {
    wrong +=
        differ(Decode(kE2M1, code), Decode(kF16, __nv_cvt_fp4_to_halfraw(code & 15, __NV_E2M1).x));
    wrong += differ(Decode(kE4M3, code), Decode(kF16, __nv_cvt_fp8_to_halfraw(code, __NV_E4M3).x));
    wrong += differ(Decode(kE8M0, code), Decode(kBf16, __nv_cvt_e8m0_to_bf16raw(code).x));
  }
  CHECK(wrong == 0);
#else
  testing::Skip("the CUDA Toolkit's cuda_fp4.h is not installed");
#endif
}

}  // namespace
}  // namespace fpemu
