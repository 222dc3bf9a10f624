#include "instructions/scalar/approximations.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "fpemu/formats/approximate.h"
#include "instructions/scalar/lanewise.h"
#include "instructions/scalar/rounding.h"

namespace fpemu::sim {
namespace {

using Word = uint64_t;
using LaneBits = std::array<uint32_t, kWarpSize>;
namespace unit = approximate::detail;

// The bits from `shift` up of each argument's sum. Apart from the tables, these loops vectorize.
LaneBits LookUp(const approximate::Row* table, const LaneBits& arguments, int shift) {
  constexpr uint32_t kStepMask = (1U << unit::kStepBits) - 1;
  LaneBits squares;
  for (int i = 0; i < kWarpSize; ++i) squares[i] = unit::Square(arguments[i] & kStepMask);
  LaneBits sums;
  for (int i = 0; i < kWarpSize; ++i) {
    const approximate::Row& row = table[arguments[i] >> unit::kStepBits];
    sums[i] =
        (row.c0 + int64_t{row.c1} * (arguments[i] & kStepMask) + int64_t{row.c2} * squares[i]) >>
        shift;
  }
  return sums;
}

// Divisions and exponentials fill activations and softmaxes. These two do a whole warp at once,
// wherever the argument and the result are normal and the sum has its usual width. Elsewhere they
// give 0, which leaves the lane to the function itself.
LaneBits UsualRcp(const LaneBits& x) {
  LaneBits arguments;
  for (int i = 0; i < kWarpSize; ++i) arguments[i] = (x[i] & unit::kFractionMask) << 1;
  LaneBits results = LookUp(approximate::kRcp, arguments, 16);
  for (int i = 0; i < kWarpSize; ++i) {
    const uint32_t field = x[i] >> 23 & 255;
    const uint32_t usual = -uint32_t{field - 1 < 252} & -uint32_t{arguments[i] != 0} &
                           -uint32_t{results[i] >> 23 == 1};
    results[i] = ((x[i] & unit::kSign) | (((252 - field) << 23) + results[i])) & usual;
  }
  return results;
}

LaneBits UsualEx2(const LaneBits& x) {
  constexpr uint32_t kLimit = std::bit_cast<uint32_t>(125.0F);
  LaneBits fixed;
  LaneBits arguments;
  for (int i = 0; i < kWarpSize; ++i) {
    const uint32_t significand = (x[i] & unit::kFractionMask) | 1U << 23;
    const uint32_t size = significand << 6 >> std::min<uint32_t>(133 - (x[i] >> 23 & 255), 31);
    const uint32_t negative = -(x[i] >> 31);
    fixed[i] = (size ^ negative) - (negative & -uint32_t{(size & unit::kFractionMask) == 0});
    arguments[i] = fixed[i] & unit::kFractionMask;
  }
  LaneBits results = LookUp(approximate::kEx2, arguments, 17);
  for (int i = 0; i < kWarpSize; ++i) {
    const uint32_t usual =
        -uint32_t{(x[i] & ~unit::kSign) < kLimit} & -uint32_t{results[i] >> 23 == 1};
    results[i] = ((fixed[i] & ~unit::kFractionMask) + (126U << 23) + results[i]) & usual;
  }
  return results;
}

template <LaneBits (*Usual)(const LaneBits&)>
Operation UsuallyAtOnce(const Decoder& d, const Type& type, std::function<float(float)> function) {
  if (d.operands() != 2) d.Refuse("it has the wrong number of operands");
  return Vectorized([function = std::move(function), out = d.Out(), in = d.In(1, &type)](
                        Warp& warp, Lanes lanes) {
    LaneBits x;
    std::copy_n(warp[in], kWarpSize, x.begin());
    const LaneBits usual = Usual(x);
    std::array<Word, kWarpSize> results;
    std::ranges::copy(usual, results.begin());
    uint32_t lowest = ~0U;
    for (const uint32_t own : usual) lowest = std::min(lowest, own);
    ForEachLane(lowest == 0 ? lanes : 0, [&](int lane) {
      if (usual[lane] == 0) results[lane] = BitsOf(function(AsFloat(x[lane])));
    });
    warp.Define(out, lanes, warp.TaintOf(in));
    warp.Store(out, lanes, results);
  });
}

constexpr float kSmallestNormal = std::numeric_limits<float>::min();

// What takes a divisor into the range of the approximate reciprocal.
float ScaleOfDivisor(float divisor, bool full, bool flushes) {
  if (full && std::abs(divisor) > 0x1p126F) return 0.25F;
  return !flushes && std::abs(divisor) < kSmallestNormal ? 0x1p24F : 1;
}

// The table unit flushes subnormals. Without .ftz, ptxas scales such arguments and results.
bool IsSubnormal(float x) { return std::abs(x) < kSmallestNormal; }

float ScaledRcp(float x) {
  const float scale = ScaleOfDivisor(x, true, false);
  return scale * approximate::Rcp(x * scale);
}
float ScaledSqrt(float x) {
  return approximate::Sqrt(IsSubnormal(x) ? x * 0x1p24F : x) * (IsSubnormal(x) ? 0x1p-12F : 1);
}
float ScaledRsqrt(float x) {
  return approximate::Rsqrt(IsSubnormal(x) ? x * 0x1p24F : x) * (IsSubnormal(x) ? 0x1p12F : 1);
}
float ScaledLg2(float x) {
  return approximate::Lg2(IsSubnormal(x) ? x * 0x1p24F : x) - (IsSubnormal(x) ? 24.0F : 0);
}
float ScaledEx2(float x) {
  const float root = approximate::Ex2(x < -126 ? x / 2 : x);
  return x < -126 ? root * root : root;
}

struct Approximation {
  std::string_view opcode;
  float (*flushing)(float);
  float (*keeping)(float);
};

constexpr Approximation kApproximations[] = {
    {"rcp", approximate::Rcp, ScaledRcp},        {"sqrt", approximate::Sqrt, ScaledSqrt},
    {"rsqrt", approximate::Rsqrt, ScaledRsqrt},  {"lg2", approximate::Lg2, ScaledLg2},
    {"ex2", approximate::Ex2, ScaledEx2},        {"tanh", approximate::Tanh, approximate::Tanh},
    {"sin", approximate::Sin, approximate::Sin}, {"cos", approximate::Cos, approximate::Cos}};

// The 16-bit forms cut the f32 result toward zero. What is beyond f16's range becomes infinite.
Operation InSixteenBits(const Decoder& d, const Type& type, float (*function)(float)) {
  const Rounder cut = {.type = &type, .direction = Direction::kTowardZero};
  return Elementwise(
      d, type,
      [=, &type](Word x, Word, Word) {
        const float result = function(static_cast<float>(type.Value(x)));
        return cut(type.format == &kF16 && result >= 0x1p16F
                       ? std::numeric_limits<float>::infinity()
                       : result);
      },
      1);
}

// The f64 forms read the high 32 bits and write only those, cut from the f32 result.
Word InHighHalf(Word word, float (*function)(float), bool is_root) {
  constexpr Word kHighHalf = ~Word{0} << 32;
  const auto flushed = [](double x) {
    return std::isnormal(x) || !std::isfinite(x) ? x : std::copysign(0, x);
  };
  const double x = flushed(std::bit_cast<double>(word & kHighHalf));
  const int exponent = std::isnormal(x) ? std::ilogb(x) & ~1 : 0;
  const double result =
      flushed(std::ldexp(double{function(static_cast<float>(std::ldexp(x, -exponent)))},
                         is_root ? -exponent / 2 : -exponent));
  return (std::isnan(result) ? ~Word{0} >> 1 : std::bit_cast<Word>(result)) & kHighHalf;
}

// Without .ftz, ptxas refines that reciprocal root with a step of the third order.
Word RefinedRsqrt(Word word, Word /*unused*/, Word /*unused*/) {
  double x = std::bit_cast<double>(word);
  const double scale = std::fpclassify(x) == FP_SUBNORMAL ? 0x1p27 : 1;
  x *= scale * scale;
  const auto y =
      std::bit_cast<double>(InHighHalf(std::bit_cast<Word>(x), approximate::Rsqrt, true));
  const double error = std::fma(x, -(y * y), 1);
  return std::bit_cast<Word>(
      std::isnormal(y) ? scale * std::fma(std::fma(error, 0.375, 0.5), error * y, y) : y);
}

}  // namespace

Operation DecodeApproximation(Decoder& d, const Type& type, bool flushes) {
  d.RequireOneOf({"approx"});
  const Approximation& own =
      *std::ranges::find(kApproximations, d.opcode(), &Approximation::opcode);
  if (type.bits == 16 && (own.opcode == "ex2" || own.opcode == "tanh"))
    return InSixteenBits(d, type, own.flushing);
  if (type.name == "f64" && (own.opcode == "rcp" || own.opcode == "rsqrt") && flushes)
    return Elementwise(
        d, type,
        [&own](Word x, Word, Word) { return InHighHalf(x, own.flushing, own.opcode == "rsqrt"); },
        1);
  if (type.name == "f64" && own.opcode == "rsqrt") return Elementwise(d, type, RefinedRsqrt, 1);
  if (type.name != "f32") d.Refuse(fmt::format("this form for {} is not covered", type.name));
  const auto function = flushes ? own.flushing : own.keeping;
  if (own.opcode == "rcp") return UsuallyAtOnce<UsualRcp>(d, type, function);
  if (own.opcode == "ex2") return UsuallyAtOnce<UsualEx2>(d, type, function);
  return Lanewise<1>(d, &type, [function](Word x) { return BitsOf(function(AsFloat(x))); });
}

Operation FactorOfQuotient(Decoder& d) {
  const bool full = d.RequireOneOf({"full", "approx"}) == 0;
  const bool flushes = d.Take("ftz");
  const Type& type = d.TakeType();
  const auto scaled = [=](float x, float divisor) {
    return x * ScaleOfDivisor(divisor, full, flushes);
  };
  if (d.opcode() == "div reciprocal")
    return UsuallyAtOnce<UsualRcp>(d, type,
                                   [=](float y) { return approximate::Rcp(scaled(y, y)); });
  return Lanewise<2>(d, &type,
                     [=](Word x, Word y) { return BitsOf(scaled(AsFloat(x), AsFloat(y))); });
}

}  // namespace fpemu::sim
