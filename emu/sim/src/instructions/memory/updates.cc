#include "instructions/memory/updates.h"

#include <cmath>

#include "fpemu/formats/error.h"
#include "instructions/scalar/rounding.h"

namespace fpemu::sim {

int TakeUpdate(Decoder& d) {
  d.Take("noftz");
  return d.RequireOneOf({"add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec"});
}

Slowly UpdateOf(int mode, const Type& type, bool is_shared) {
  using Word = uint64_t;
  if (!type.is_float()) {
    return [mode, &type](Word old, Word x, Word y) {
      x = Low(x, type.bits);
      const bool less = type.is_signed() ? Signed(x, type.bits) < Signed(old, type.bits) : x < old;
      return std::array{old + x,
                        less ? x : old,
                        less ? old : x,
                        old & x,
                        old | x,
                        old ^ x,
                        x,
                        old == x ? y : old,
                        old >= x ? 0 : old + 1,
                        old == 0 || old > x ? x : old - 1}[mode];
    };
  }
  if (mode > 2) Fail("it does not take floats");
  const Rounder round = {.type = &type, .flushes = type.format == &kF32 && !is_shared};
  const Slowly one = [=, &type](Word old, Word operand, Word) {
    const double x = FlushedValue(type, old, round.flushes);
    const double y = FlushedValue(type, operand, round.flushes);
    if (type.format == nullptr && (std::isnan(x) || std::isnan(y)))
      return std::isnan(y) ? operand : old;
    return round(mode == 0 ? x + y : mode == 1 ? std::fmin(x, y) : std::fmax(x, y));
  };
  return type.count == 1 ? one : Slowly(OnBothHalves(type.bits, one));
}

}  // namespace fpemu::sim
