#include "instructions/scalar/rounding.h"

#include <algorithm>
#include <cfenv>
#include <cmath>

namespace fpemu::sim {

Rounder Rounder::Take(Decoder& d, const Type& type) {
  const int direction = d.TakeOneOf({"rn", "rz", "rm", "rp", "rna"});
  return {&type,
          static_cast<Direction>(std::max(direction, 0)),
          d.Take("ftz"),
          d.Take("sat"),
          d.Take("satfinite"),
          d.Take("relu")};
}

Rounding Rounder::OnMagnitude(bool negative) const {
  if (direction == Direction::kNearest) return Rounding::kNearestEven;
  if (direction == Direction::kNearestAway) return Rounding::kNearestAway;
  return direction == (negative ? Direction::kDown : Direction::kUp) ? Rounding::kAwayFromZero
                                                                     : Rounding::kTowardZero;
}

int Rounder::HostMode() const {
  constexpr int kModes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD, FE_TONEAREST};
  return kModes[static_cast<size_t>(direction)];
}

uint64_t Rounder::operator()(double value) const {
  if (saturates) value = value > 0 ? std::min(value, 1.0) : 0;
  if (relu && value <= 0) value = 0;
  if (type->format == nullptr) return std::bit_cast<uint64_t>(value);
  const FloatFormat& format = *type->format;
  const Rounding rounding = OnMagnitude(std::signbit(value));
  const bool finite = stays_finite || (rounding == Rounding::kTowardZero && std::isfinite(value));
  const uint32_t code =
      Encode(format, value, rounding, finite ? Overflow::kSaturate : Overflow::kToSpecial);
  if (!flushes || !(std::abs(value) < PowerOfTwo(MinExponent(format)))) return code;
  // What is flushed is decided at full precision, which twice the value has if it is close.
  const bool stays_tiny = Encode(format, 2 * std::abs(value), rounding) >> format.mantissa_bits < 2;
  return stays_tiny ? code & SignBit(format) : code;
}

uint64_t NanOfPayload(const Type& from, uint64_t word, const Type& to) {
  const auto fraction_bits = [](const Type& type) {
    return type.format != nullptr ? type.format->mantissa_bits : 52;
  };
  const uint64_t sign = (word >> (from.bits - 1) & 1) << (to.bits - 1);
  const uint64_t payload = word << (64 - fraction_bits(from)) >> (64 - fraction_bits(to));
  const int quiet_bit = fraction_bits(to) - 1;
  return sign | Low(~uint64_t{0} << quiet_bit, to.bits - 1) | payload;
}

double FlushedValue(const Type& type, uint64_t word, bool flushes) {
  const double value = type.Value(word);
  if (std::isnan(value)) return std::copysign(value, (word >> (type.bits - 1) & 1) != 0 ? -1 : 1);
  if (!flushes || type.format == nullptr) return value;
  return std::abs(value) < PowerOfTwo(MinExponent(*type.format)) ? std::copysign(0.0, value)
                                                                 : value;
}

double SumToOdd(double x, double y, Direction direction) {
  const double sum = x + y;
  // Terms that cancel give -0 only where the rounding is down.
  if (sum == 0) return direction == Direction::kDown ? -(-x - y) : sum;
  const double part_of_y = sum - x;
  const double error = (x - (sum - part_of_y)) + (y - part_of_y);
  const auto bits = std::bit_cast<uint64_t>(sum);
  if (!std::isfinite(sum) || error == 0 || bits % 2 == 1) return sum;
  return std::bit_cast<double>((error > 0) == (sum > 0) ? bits + 1 : bits - 1);
}

}  // namespace fpemu::sim
