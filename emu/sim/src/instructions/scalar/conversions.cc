// The instruction cvt.
#include <algorithm>
#include <cmath>

#include "fpemu/emu/activation.h"
#include "instructions/scalar/lanewise.h"
#include "instructions/scalar/rounding.h"

namespace fpemu::sim {
namespace {

using Word = uint64_t;
using Convert = std::function<Word(Word)>;

Word Saturated(const Type& to, __int128_t value) {
  const __int128_t end = __int128_t{1} << (to.bits - (to.is_signed() ? 1 : 0));
  return static_cast<Word>(std::clamp<__int128_t>(value, to.is_signed() ? -end : 0, end - 1));
}

__int128_t WholeValue(const Type& type, Word word) {
  return type.is_signed() ? __int128_t{Signed(word, type.bits)} : __int128_t{Low(word, type.bits)};
}

Convert FromInteger(const Type& from, const Rounder& round) {
  return [=, &from](Word word) -> Word {
    const __int128_t value = WholeValue(from, word);
    auto size = static_cast<Word>(value < 0 ? -value : value);
    const int dropped = std::max(BitWidth(size) - 53, 0);
    if (dropped > 0 && round.type->format == nullptr) {
      const Word halved = size >> 1 | (size & 1);  // ShiftRounded takes 63 bits
      size = dropped > 2 ? ShiftRounded(halved, dropped - 1, round.OnMagnitude(value < 0))
                         : ShiftRounded(size, dropped, round.OnMagnitude(value < 0));
    } else if (dropped > 0) {
      size = size >> dropped | (Low(size, dropped) != 0 ? 1 : 0);  // to odd
    }
    return round(std::ldexp(static_cast<double>(size), dropped) * (value < 0 ? -1 : 1));
  };
}

// ptxas builds this one from integer instructions, which treat a NaN like any other bits.
Convert ToTf32Away(bool stays_finite) {
  return [stays_finite](Word word) {
    constexpr Word kLastPlace = 0x2000;
    const auto is_finite = [](Word bits) { return Low(bits >> 23, 8) != 0xFF; };
    const Word rounded = (word + (is_finite(word) ? kLastPlace / 2 : 0)) & -kLastPlace;
    return stays_finite && !is_finite(rounded) ? rounded - kLastPlace : rounded;
  };
}

Convert FromFloat(Decoder& d, const Type& from, Rounder round) {
  const Type& to = *round.type;
  const int whole = d.TakeOneOf({"rni", "rzi", "rmi", "rpi"});
  if (round.direction == Direction::kNearestAway) return ToTf32Away(round.stays_finite);
  // .ftz acts only on the side that is f32, and ptxas drops it on the way to f16.
  const bool flushes = round.flushes && from.format == &kF32 && to.format != &kF16;
  round.flushes &= to.format == &kF32;
  const bool keeps_payload =
      to.is_float() && !round.saturates && (from.format == nullptr || to.format == nullptr);
  return [=, &from, &to](Word word) -> Word {
    double x = FlushedValue(from, word, flushes);
    if (std::isnan(x) && keeps_payload)
      return NanOfPayload(from, flushes ? NanCode(kF32) : word, to);
    if (whole >= 0)
      x = whole == 0   ? std::nearbyint(x)
          : whole == 1 ? std::trunc(x)
          : whole == 2 ? std::floor(x)
                       : std::ceil(x);
    if (to.is_float()) return round(x);
    if (std::isnan(x))
      return to.bits == 64 || from.format == nullptr ? to.Extended(Word{1} << (to.bits - 1)) : 0;
    return Saturated(to, static_cast<__int128_t>(std::clamp(x, -0x1p65, 0x1p65)));
  };
}

template <typename Compute>
Operation Converted(const Decoder& d, const Type& from, const Type& to, Compute convert) {
  const auto pair = [=, bits = to.bits](Word high, Word low) {
    return convert(high) << bits | convert(low);
  };
  if (to.count == 1) return Lanewise<1>(d, &from, convert);
  if (from.count == 1) return Lanewise<2>(d, &from, pair, Spreads::kFromAll);
  return Lanewise<1>(d, &from, [=, bits = from.bits](Word x) { return pair(x >> bits, x); });
}

// Nearly every kernel has these, and they run several times faster with a constant format.
template <const FloatFormat& Format>
Operation Narrowed(const Decoder& d, const Type& from, const Type& to) {
  return Converted(d, from, to,
                   [](uint32_t x) -> Word { return Cast(Format, std::bit_cast<float>(x)); });
}

}  // namespace

Operation DecodeConversion(Decoder& d) {
  const Type& to = d.TakeType();
  const Type& from = d.TakeType();
  const Rounder round = Rounder::Take(d, to);
  if (!to.is_float() && !from.is_float()) {
    if (round.saturates)
      return Elementwise(
          d, from, [&](Word x, Word, Word) { return Saturated(to, WholeValue(from, x)); }, 1);
    return Lanewise<1>(d, &from, [to, from](Word x) { return to.Extended(from.Extended(x)); });
  }
  const bool plain = !round.flushes && !round.saturates && !round.stays_finite && !round.relu &&
                     round.direction == Direction::kNearest && d.left().empty();
  if (plain && from.name == "f32" && to.format == &kBf16) return Narrowed<kBf16>(d, from, to);
  if (plain && from.name == "f32" && to.format == &kF16) return Narrowed<kF16>(d, from, to);
  if (plain && from.name == "f16" && to.name == "f32")
    return Lanewise<1>(d, &from,
                       [](Word x) { return BitsOf(static_cast<float>(Decode(kF16, Low(x, 16)))); });
  // These only move bits, so they leave a NaN as it is.
  if (plain && (to.name == "f32" ? from.name == "f32" || from.name == "bf16"
                                 : to.name == "f64" && from.name == "f64"))
    return Lanewise<1>(d, &from, [shift = to.bits - from.bits](Word x) { return x << shift; });
  return Converted(d, from, to,
                   from.is_float() ? FromFloat(d, from, round) : FromInteger(from, round));
}

}  // namespace fpemu::sim
