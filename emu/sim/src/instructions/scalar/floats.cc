// Float arithmetic, in every type and rounding.
#include <cmath>
#include <limits>

#include "fpemu/formats/float_environment.h"
#include "instructions/scalar/approximations.h"
#include "instructions/scalar/lanewise.h"
#include "instructions/scalar/rounding.h"

namespace fpemu::sim {
namespace {

using Word = uint64_t;

constexpr Word kInvalidF64 = 0xFFF8'0000'0000'0000;

using Exact = std::function<double(double, double, double)>;

// `narrow` gives what Rounder asks for. `wide` is the host's own operation, for f64.
Operation Rounded(const Decoder& d, const Rounder& round, size_t operands, const Exact& narrow,
                  const Exact& wide) {
  const Type& type = *round.type;
  Operation operation = Elementwise(
      d, type,
      [=, &type, divides = d.opcode() == "div", exact = type.format != nullptr ? narrow : wide](
          Word x, Word y, Word z) {
        const auto value = [&](Word word) { return FlushedValue(type, word, round.flushes); };
        const double result = exact(value(x), value(y), value(z));
        if (type.format != nullptr || !std::isnan(result)) return round(result);
        // Of several NaNs, the second operand's wins, and then the third's. A dividend's comes
        // first.
        for (const Word word : {divides ? x : y, y, z, x}) {
          if (std::isnan(value(word))) return NanOfPayload(type, word, type);
        }
        return kInvalidF64;
      },
      operands);
  if (type.format != nullptr || round.direction == Direction::kNearest) return operation;
  return [operation, mode = round.HostMode()](Warp& warp, Lanes lanes) {
    const FloatEnvironment environment(mode);
    operation(warp, lanes);
  };
}

bool IsPlainF32(const Rounder& round) {
  return round.type->format == &kF32 && round.direction == Direction::kNearest && !round.flushes &&
         !round.saturates && !round.relu;
}

template <size_t N, typename Compute>
Operation OnHostFloats(const Decoder& d, const Type& type, Compute compute) {
  const auto one = [compute](auto... words) { return BitsOf(compute(AsFloat(words)...)); };
  return type.count == 1 ? Lanewise<N>(d, &type, one)
                         : Lanewise<N>(d, &type, OnBothHalves(32, one));
}

// libdevice's functions are made of these.
bool IsFlushingF32(Rounder round) {
  return std::exchange(round.flushes, false) && IsPlainF32(round) && round.type->count == 1;
}

// `compute` gives its result times its first argument. Twice the result still has full precision
// where the smallest normal number may have been rounded up from one that is flushed.
template <size_t N, typename Compute>
Operation OnFlushedFloats(const Decoder& d, const Type& type, Compute compute) {
  return Lanewise<N>(d, &type, [compute](auto... words) {
    constexpr uint32_t kSmallestNormal = 1 << 23;
    const auto size = [](float x) { return std::bit_cast<uint32_t>(x) & ~SignBit(kF32); };
    const auto flushed = [](uint32_t bits, bool tiny) {
      return AsFloat(bits & (SignBit(kF32) | (static_cast<uint32_t>(tiny) - 1)));
    };
    const auto times = [&](float scale) {
      return compute(scale, flushed(words, size(AsFloat(words)) < kSmallestNormal)...);
    };
    const float result = times(1);
    const uint32_t doubled = size(times(2));
    const uint32_t least = doubled < 2 * kSmallestNormal ? kSmallestNormal + 1 : kSmallestNormal;
    return BitsOf(flushed(std::bit_cast<uint32_t>(result), size(result) < least));
  });
}

Operation FloatSum(Decoder& d) {
  const Rounder round = Rounder::Take(d, d.TakeType());
  const float sign = d.opcode() == "add" ? 1 : -1;
  if (IsPlainF32(round))
    return OnHostFloats<2>(d, *round.type, [sign](float x, float y) { return x + sign * y; });
  if (IsFlushingF32(round))
    return OnFlushedFloats<2>(
        d, *round.type, [sign](float scale, float x, float y) { return scale * (x + sign * y); });
  return Rounded(
      d, round, 2,
      [=](double x, double y, double) { return SumToOdd(x, sign * y, round.direction); },
      [=](double x, double y, double) { return x + sign * y; });
}

Operation FloatProduct(Decoder& d) {
  const Rounder round = Rounder::Take(d, d.TakeType());
  if (IsPlainF32(round))
    return OnHostFloats<2>(d, *round.type, [](float x, float y) { return x * y; });
  if (IsFlushingF32(round))
    return OnFlushedFloats<2>(d, *round.type,
                              [](float scale, float x, float y) { return scale * x * y; });
  const Exact product = [](double x, double y, double) { return x * y; };
  return Rounded(d, round, 2, product, product);
}

// Only from fusing (ptx/fusing.cc). The third factor is a power of two, so the product is exact.
Operation ScaledProduct(Decoder& d) {
  const Exact product = [](double x, double y, double z) { return x * y * z; };
  return Rounded(d, Rounder::Take(d, d.TakeType()), 3, product, product);
}

// The two negations come only from fusing (ptx/fusing.cc).
Operation MultiplyAdd(Decoder& d) {
  const Rounder round = Rounder::Take(d, d.TakeType());
  const float of_product = d.Take("negated product") ? -1 : 1;
  const float of_addend = d.Take("negated addend") ? -1 : 1;
  if (IsPlainF32(round))
    return OnHostFloats<3>(d, *round.type, [=](float x, float y, float z) {
      return std::fma(of_product * x, y, of_addend * z);
    });
  if (IsFlushingF32(round))
    return OnFlushedFloats<3>(d, *round.type, [=](float scale, float x, float y, float z) {
      return std::fma(scale * of_product * x, y, scale * of_addend * z);
    });
  return Rounded(
      d, round, 3,
      [=](double x, double y, double z) {
        return SumToOdd(of_product * x * y, of_addend * z, round.direction);
      },
      [=](double x, double y, double z) { return std::fma(of_product * x, y, of_addend * z); });
}

// An inexact quotient or root of f32 numbers lies too far from any f32 for a double's rounding to
// matter.
Operation FloatQuotient(Decoder& d) {
  const Exact quotient = [](double x, double y, double) { return x / y; };
  return Rounded(d, Rounder::Take(d, d.TakeType()), 2, quotient, quotient);
}

Operation Elementary(Decoder& d) {
  const Rounder round = Rounder::Take(d, d.TakeType());
  const bool is_root = d.opcode() == "sqrt";
  if (!d.Has("approx") && (is_root || d.opcode() == "rcp")) {
    const Exact exact = [is_root](double x, double, double) {
      return is_root ? std::sqrt(x) : 1 / x;
    };
    return Rounded(d, round, 1, exact, exact);
  }
  return DecodeApproximation(d, *round.type, round.flushes);
}

Operation ChangeSign(Decoder& d) {
  const bool flushes = d.Take("ftz");
  const Type& type = d.TakeType();
  const Word sign = Word{1} << (type.bits - 1);
  if (d.opcode() == "copysign")
    return Elementwise(
        d, type, [=](Word x, Word y, Word) { return (x & sign) | (y & ~sign); }, 2);
  if (type.name == "f32" && !flushes)
    return OnHostFloats<1>(
        d, type, [negates = d.opcode() == "neg"](float x) { return negates ? -x : std::abs(x); });
  return Elementwise(
      d, type,
      [=, &type, negates = d.opcode() == "neg"](Word x, Word, Word) {
        const double value = FlushedValue(type, x, flushes);
        if (std::isnan(value))
          return type.format != nullptr ? NanCode(*type.format) : NanOfPayload(type, x, type);
        if (value == 0) x &= sign;
        return negates ? x ^ sign : x & ~sign;
      },
      1);
}

Operation FloatExtreme(Decoder& d) {
  const Rounder round = Rounder::Take(d, d.TakeType());
  const bool keeps_nan = d.Take("NaN");
  const bool joins_signs = d.Take("xorsign");
  const bool of_sizes = d.Take("abs");
  const auto of_two = [=, least = d.opcode() == "min"](double x, double y) {
    const double sign = std::signbit(x) != std::signbit(y) ? -1 : 1;
    if (of_sizes) x = std::abs(x);
    if (of_sizes) y = std::abs(y);
    const bool less = x < y || (x == y && std::signbit(x));
    const bool first = std::isnan(x) || std::isnan(y) ? std::isnan(x) == keeps_nan : less == least;
    return (first ? x : y) * (joins_signs ? sign : 1);
  };
  const size_t operands = d.operands() == 4 ? 3 : 2;
  const Exact extreme = [=](double x, double y, double z) {
    return operands == 3 ? of_two(of_two(x, y), z) : of_two(x, y);
  };
  if (IsPlainF32(round) && operands == 2)
    return OnHostFloats<2>(d, *round.type,
                           [=](float x, float y) { return static_cast<float>(of_two(x, y)); });
  return Rounded(d, round, operands, extreme, extreme);
}

Operation TestClass(Decoder& d) {
  const int wanted =
      d.RequireOneOf({"finite", "infinite", "number", "notanumber", "normal", "subnormal"});
  const Type& type = d.TakeType();
  return Elementwise(
      d, type,
      [=, &type](Word word, Word, Word) {
        const double x = type.Value(word);
        const bool subnormal =
            x != 0 && std::abs(x) < (type.format != nullptr ? std::numeric_limits<float>::min()
                                                            : std::numeric_limits<double>::min());
        return std::array{std::isfinite(x),
                          std::isinf(x),
                          !std::isnan(x),
                          std::isnan(x),
                          std::isfinite(x) && !subnormal,
                          subnormal}[wanted];
      },
      1);
}

constexpr Row kFloatRows[] = {{"add", FloatSum},
                              {"sub", FloatSum},
                              {"mul", FloatProduct},
                              {"mul scaled", ScaledProduct},
                              {"fma", MultiplyAdd},
                              {"mad", MultiplyAdd},
                              {"div", FloatQuotient},
                              {"div dividend", FactorOfQuotient},
                              {"div reciprocal", FactorOfQuotient},
                              {"rcp", Elementary},
                              {"sqrt", Elementary},
                              {"rsqrt", Elementary},
                              {"lg2", Elementary},
                              {"ex2", Elementary},
                              {"tanh", Elementary},
                              {"sin", Elementary},
                              {"cos", Elementary},
                              {"neg", ChangeSign},
                              {"abs", ChangeSign},
                              {"copysign", ChangeSign},
                              {"min", FloatExtreme},
                              {"max", FloatExtreme},
                              {"testp", TestClass}};

}  // namespace

std::span<const Row> FloatRows() { return kFloatRows; }

}  // namespace fpemu::sim
