// A SIMD version of FloatPacker (float_pack.h) for the usual case: f16 or bf16 that is contiguous
// along K or across the rows.
#if defined(FPEMU_CPU_HALF_PACK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FPEMU_CPU_HALF_PACK_INL_H
#undef FPEMU_CPU_HALF_PACK_INL_H
#else
#define FPEMU_CPU_HALF_PACK_INL_H
#endif

#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "cpu/packing/float_pack.h"
#include "cpu/simd-inl.h"

#if FPEMU_HAS_SIMD
HWY_BEFORE_NAMESPACE();
namespace fpemu::cpu::HWY_NAMESPACE {

// Writes values, and the exponent tags of algorithm T (float_pack.h). An infinity or a NaN shows
// only in its tag; its value is meaningless.
class HalfPacker {
 public:
  HalfPacker(const Side& side, const Reading& reading)
      : side_(side),
        codes_(side.operand->codes),
        is_f16_(reading == Reading{Unscaled(kF16)}),
        is_half_(is_f16_ || reading == Reading{Unscaled(kBf16)}) {}

  void Select(std::span<const int64_t> elements) {
    offsets_.clear();
    if (!is_half_ || std::ranges::min(elements) < 0) return;
    for (const int64_t k : elements) offsets_.push_back(2 * codes_.placement.column.Offset(k));
    in_pieces_ = offsets_.size() % kPiece == 0;
    for (size_t i = 0; i < offsets_.size(); ++i)
      in_pieces_ &= i % kPiece == 0 || offsets_[i] == offsets_[i - 1] + 2;
  }

  // Returns false if the format or the layout needs FloatPacker. Lanes past the last row repeat the
  // last row.
  bool Pack(int64_t first_row, float (*values)[kLanes], int32_t (*tags)[kLanes]) const {
    if (offsets_.empty()) return false;
    const uint8_t* rows[kLanes];
    bool adjacent = true;
    for (int r = 0; r < kLanes; ++r) {
      const int64_t row = std::min(side_.rows.first + first_row + r, side_.rows.end() - 1);
      rows[r] = codes_.tensor.data + 2 * codes_.placement.Offset(side_.batch, row, 0);
      adjacent &= rows[r] - rows[0] == 2 * r;
    }
    if (adjacent) {
      const hn::Rebind<uint16_t, decltype(kI32)> halves;
      const hn::Repartition<uint8_t, decltype(halves)> bytes;
      for (size_t k = 0; k < offsets_.size(); ++k) {
        const auto codes = BitCast(halves, LoadU(bytes, rows[0] + offsets_[k]));
        Decode(PromoteTo(kI32, codes), values[k], tags[k]);
      }
      return true;
    }
    if (!in_pieces_) return false;
    // Rows that are a power of two apart share a cache set, so each row is first copied whole.
    // `tags` serves as the buffer.
    auto* staged = reinterpret_cast<uint8_t*>(tags);
    const size_t piece_bytes = kPiece * sizeof(tags[0]);
    for (int r = 0; r < kLanes; ++r) {
      for (size_t i = 0; i < offsets_.size() / kPiece; ++i)
        std::memcpy(staged + i * piece_bytes + PieceSlot(r), rows[r] + offsets_[i * kPiece], 16);
    }
    for (size_t k = 0; k < offsets_.size(); k += kPiece) {
      Ints words[4];
      LoadWords(staged + k / kPiece * piece_bytes, words);
#pragma GCC unroll 8
      for (int i = 0; i < kPiece; ++i)
        Decode(i % 2 == 0 ? words[i / 2] : HighHalves(words[i / 2]), values[k + i], tags[k + i]);
    }
    return true;
  }

 private:
  static constexpr int kPiece = 8;  // elements in 16 bytes

  // Decodes the code in the low 16 bits of each lane.
  HWY_INLINE void Decode(Ints codes, float* values, int32_t* tags) const {
    const FloatFormat& format = is_f16_ ? kF16 : kBf16;
    const Ints magnitude = And(codes, Set(kI32, 0x7FFF));
    const Ints field = Max(ShiftRightSame(magnitude, format.mantissa_bits), Set(kI32, 1));
    Floats value = BitCast(kFloat, hn::ShiftLeft<16>(codes));
    if (is_f16_) {
      const Ints significand = magnitude - hn::ShiftLeft<10>(field - Set(kI32, 1));
      const Ints last_bit = hn::ShiftLeft<23>(field + Set(kI32, 127 - kF16.bias - 10));
      value = CopySignToAbs(ConvertTo(kFloat, significand) * BitCast(kFloat, last_bit), value);
    }
    const Ints finite = IfThenElse(magnitude == Zero(kI32), Set(kI32, kZeroTag),
                                   field + Set(kI32, kExponentBias - format.bias));
    const auto special = field == Set(kI32, (1 << format.exponent_bits) - 1);
    Store(value, kFloat, values);
    Store(IfThenElse(special, Set(kI32, kNanTag), finite), kI32, tags);
  }

  const Side& side_;
  const Matrix& codes_;
  bool is_f16_;
  bool is_half_;
  bool in_pieces_ = false;
  std::vector<int64_t> offsets_;  // in bytes; none if the elements need FloatPacker
};

}  // namespace fpemu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif  // FPEMU_HAS_SIMD

#endif  // the guard
