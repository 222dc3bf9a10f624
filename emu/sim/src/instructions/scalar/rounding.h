// How a float instruction's exact result becomes its bits.
#pragma once

#include "decoder.h"

namespace fpemu::sim {

enum class Direction : uint8_t { kNearest, kTowardZero, kDown, kUp, kNearestAway };

// The modifiers that act on a result.
struct Rounder {
  static Rounder Take(Decoder& d, const Type& type);

  // `value` must be exact, or rounded to odd with two bits to spare.
  uint64_t operator()(double value) const;
  Rounding OnMagnitude(bool negative) const;
  // For <cfenv>, which the f64 instructions go by.
  int HostMode() const;

  const Type* type = nullptr;
  Direction direction = Direction::kNearest;
  bool flushes = false;    // .ftz, which flushes operands too
  bool saturates = false;  // .sat: to [0, 1]
  bool stays_finite = false;
  bool relu = false;
};

// Narrow arithmetic has one NaN. What takes or gives an f64 keeps a NaN's sign and the high bits of
// its payload, and makes it quiet.
uint64_t NanOfPayload(const Type& from, uint64_t word, const Type& to);

double FlushedValue(const Type& type, uint64_t word, bool flushes);

// x + y, rounded to odd, so that a second rounding to a narrower format is right in any direction.
double SumToOdd(double x, double y, Direction direction);

}  // namespace fpemu::sim
