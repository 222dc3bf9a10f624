// A SIMD version of FloatPacker (float_pack.h) for formats of at most 8 bits that are contiguous
// along K. With few rows in the other operand, decoding is most of a product's time.
#include "cpu/packing/float_pack.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/packing/byte_pack.cc"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>

#include <algorithm>
#include <limits>

#include "cpu/certify.h"
#include "cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fpemu::cpu::HWY_NAMESPACE {
namespace {

#if FPEMU_HAS_SIMD

// Unpacked, for a vector of codes. A number that is not finite gets an exponent out of any range.
struct Numbers {
  Ints sizes;  // of the significands
  Ints exponents;
};

constexpr int kOutOfRange = 1000;

HWY_INLINE Numbers UnpackLanes(const FloatFormat& format, Ints codes) {
  const Ints all_ones = Set(kI32, (1 << MagnitudeBits(format)) - 1);
  const Ints magnitude = And(codes, all_ones);
  const Ints stored = ShiftRightSame(magnitude, format.mantissa_bits);
  const Ints field = format.has_zero ? Max(stored, Set(kI32, 1)) : stored;
  const auto special =
      format.specials == Specials::kIeee      ? stored == Set(kI32, (1 << format.exponent_bits) - 1)
      : format.specials == Specials::kNanOnly ? magnitude == all_ones
      : format.specials == Specials::kNanAtNegativeZero ? codes == Set(kI32, SignBit(format))
                                                        : FirstN(kI32, 0);
  return {magnitude - ShiftLeftSame(field - Set(kI32, 1), format.mantissa_bits),
          IfThenElse(special, Set(kI32, kOutOfRange), field - Set(kI32, format.bias))};
}

HWY_INLINE Ints BinadeOf(Ints positive) {
  return hn::ShiftRight<23>(BitCast(kI32, ConvertTo(kFloat, positive))) - Set(kI32, 127);
}

// Decoder::Decode, but that a factor near the ends of f32, or one that widening would round,
// becomes NaN too.
HWY_INLINE void Decode(const Reading& reading, bool exact, Ints codes, const Numbers& scales,
                       float* values, int32_t* tags) {
  constexpr int kMostBits = 8;  // of a significand
  const BlockFormat& format = reading.format;
  const Numbers element = UnpackLanes(format.element, codes);
  const Ints sizes = BitCast(kI32, BitCast(kI16, element.sizes) * BitCast(kI16, scales.sizes));
  Ints exponents = element.exponents + scales.exponents;
  const Ints last_bit =
      exponents - Set(kI32, format.element.mantissa_bits + format.scale.mantissa_bits);
  const Ints lowest_bit = last_bit + BinadeOf(And(sizes, Neg(sizes)));
  const auto is_zero = And(sizes == Zero(kI32), exponents < Set(kI32, kOutOfRange / 2));
  auto unfit = Or(last_bit<Set(kI32, -126), last_bit> Set(kI32, 127 - kMostBits));
  if (reading.mode == Reading::Mode::kWidened) {
    const FloatFormat& widened = reading.widened;
    exponents = Max(last_bit + BinadeOf(sizes), Set(kI32, MinExponent(widened)));
    unfit = Or(unfit, Or(exponents > Set(kI32, widened.bias),
                         lowest_bit < exponents - Set(kI32, widened.mantissa_bits)));
  }
  const Floats size =
      ConvertTo(kFloat, sizes) * BitCast(kFloat, hn::ShiftLeft<23>(last_bit + Set(kI32, 127)));
  const Floats finite = IfThenElse(RebindMask(kFloat, unfit),
                                   Set(kFloat, std::numeric_limits<float>::quiet_NaN()), size);
  const Floats sign = BitCast(kFloat, ShiftLeftSame(codes, 31 - MagnitudeBits(format.element)));
  Store(CopySignToAbs(IfThenZeroElse(RebindMask(kFloat, is_zero), finite), sign), kFloat, values);
  const Ints tag = exact ? lowest_bit : exponents + Set(kI32, kExponentBias);
  Store(IfThenElse(is_zero, Set(kI32, exact ? kNoQuantum : kZeroTag),
                   IfThenElse(unfit, Set(kI32, kNanTag), tag)),
        kI32, tags);
}

void PackBytes(const BytePieces& job, int64_t first_row, float* values, int32_t* tags) {
  const Reading reading = job.reading;  // a copy, which the stores cannot change
  const bool exact = job.exact;
  const BlockFormat& format = reading.format;
  const Side& side = job.side;
  const auto start = [&](const Matrix& matrix, int64_t r) {
    const int64_t row = std::min(side.rows.first + first_row + r, side.rows.end() - 1);
    return matrix.tensor.data + matrix.placement.Offset(side.batch, row, 0);
  };
  const uint8_t* codes[2 * kLanes];  // the second half is the next panel's
  const uint8_t* scales[kLanes];
  for (int r = 0; r < 2 * kLanes; ++r) codes[r] = start(side.operand->codes, r);
  for (int r = 0; format.scaled() && r < kLanes; ++r) scales[r] = start(side.operand->scales, r);
  const int per_byte = format.elements_per_item();
  const Ints code_mask = Set(kI32, (1 << CodeBits(format.element)) - 1);
  Numbers scale = {Set(kI32, 1), Zero(kI32)};
  for (size_t piece = 0; piece < job.code_offsets.size(); ++piece) {
    for (int r = 0; piece % 4 == 0 && r < kLanes; ++r)
      hwy::Prefetch(codes[kLanes + r] + job.code_offsets[piece]);
    Ints words[4];
    LoadWords(codes, job.code_offsets[piece], words);
    for (int i = 0; i < 16 * per_byte; ++i, values += kLanes, tags += kLanes) {
      if (format.scaled() && i % 16 == 0) {
        HWY_ALIGN int32_t bytes[kLanes];
        for (int r = 0; r < kLanes; ++r)
          bytes[r] = scales[r][job.scale_offsets[piece * per_byte + i / 16]];
        scale = UnpackLanes(format.scale, Load(kI32, bytes));
      }
      const int bit = per_byte == 2 ? 4 * i : 8 * i;
      Decode(reading, exact, And(ShiftRightSame(words[bit / 32], bit % 32), code_mask), scale,
             values, tags);
    }
  }
}
#else
void PackBytes(const BytePieces& /*job*/, int64_t /*first_row*/, float* /*values*/,
               int32_t* /*tags*/) {}  // no kernel runs here
#endif

}  // namespace
}  // namespace fpemu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fpemu::cpu {

HWY_EXPORT(PackBytes);

void BytePieces::Select(std::span<const int64_t> elements) {
  const Operand& operand = *side.operand;
  const int per_byte = reading.format.elements_per_item();
  const int64_t per_piece = 16 * per_byte;
  code_offsets.clear();
  scale_offsets.clear();
  if (reading.format.item_bytes() != 1 || std::ssize(elements) % per_piece != 0) return;
  for (int64_t i = 0; i < std::ssize(elements); ++i) {
    const bool starts = i % per_piece == 0;
    if (starts ? elements[i] < 0 || elements[i] % 16 != 0 : elements[i] != elements[i - 1] + 1)
      return code_offsets.clear();
    if (reading.format.scaled() && i % 16 == 0)
      scale_offsets.push_back(
          operand.scales.placement.column.Offset(elements[i] / reading.format.block));
    if (!starts) continue;
    const Axis& axis = operand.codes.placement.column;
    const int64_t first = elements[i] / per_byte;
    if (axis.modes[0].stride != 1 ||
        (axis.rank > 1 && first % axis.modes[0].shape + 16 > axis.modes[0].shape))
      return code_offsets.clear();
    code_offsets.push_back(axis.Offset(first));
  }
}

void BytePieces::Pack(int64_t first_row, float* values, int32_t* tags) const {
  HWY_DYNAMIC_DISPATCH(PackBytes)(*this, first_row, values, tags);
}

}  // namespace fpemu::cpu
#endif
