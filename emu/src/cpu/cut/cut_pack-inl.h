// Packs a chunk of K for CutTile: A into strips of up to 8 rows, and B into panels with one row in
// each lane. Read the method at the top of cut_tile-inl.h first. kernel.h defines lead and grid,
// and float_pack.h defines tags.
#if defined(FPEMU_CPU_CUT_PACK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FPEMU_CPU_CUT_PACK_INL_H
#undef FPEMU_CPU_CUT_PACK_INL_H
#else
#define FPEMU_CPU_CUT_PACK_INL_H
#endif

#include <algorithm>
#include <cstring>

#include "cpu/aligning.h"
#include "cpu/cut/half_pack-inl.h"

#if FPEMU_HAS_SIMD
HWY_BEFORE_NAMESPACE();
namespace fpemu::cpu::HWY_NAMESPACE {

inline constexpr int kCutChunk = 128;
inline constexpr int kStripRows = std::min(kLanes, 8);
inline constexpr int kStrips = kLanes / kStripRows;  // in a panel's worth of rows

// A factor is ordinary if it is zero or its exponent lies between these limits. A product of two
// ordinary factors cannot leave [kLowestLead, kHighestLead], so CutTile can skip the range checks
// and find leads in bytes.
inline constexpr int kLowestOrdinary = kLowestLead / 2;
inline constexpr int kHighestOrdinary = kHighestLead / 2;

// The 32-bit words that hold one step's sign bits. Each byte holds four signs, so that a table of
// 16 entries can count them.
inline int SignWords(const Datapath& datapath) { return (datapath.step + 15) / 16; }

// A few rows of A. For ordinary factors, `exponents` is biased so that one saturating subtraction,
// A's byte minus B's byte, gives the product's nominal exponent as an f32 exponent field. For
// exponents 3 and -1, that is (3 + 177) - (50 + 1) = 127 + 2. A zero factor gives 0.
struct CutStrip {
  alignas(64) double values[kCutChunk][kStripRows];
  uint8_t exponents[kCutChunk][kStripRows];
  int32_t signs[kCutChunk / 4][kStripRows];
  bool ordinary;
  bool leaves_room;  // each step's products and C add up in 32 bits, with any panel
  int16_t tags[kCutChunk][kStripRows];
};

// One row of B in each lane. A lane holds four copies of its exponent byte and two of its tag, so
// that one instruction pairs it with four or two rows of A.
struct CutPanel {
  HWY_ALIGN double values[kCutChunk][kLanes];  // in the order of LowWords's arguments
  HWY_ALIGN int32_t exponents[kCutChunk][kLanes];
  HWY_ALIGN int32_t signs[kCutChunk / 4][kLanes];
  HWY_ALIGN int32_t tags[kCutChunk][kLanes];
  bool ordinary;
};

class CutPacker {
 public:
  CutPacker(const Datapath& datapath, const Side& side, const Decoder& decoder)
      : datapath_(datapath), halves_(side, decoder.reading()), packer_(side, decoder) {}

  void Select(std::span<const int64_t> elements) {
    halves_.Select(elements);
    packer_.Select(elements);
    count_ = static_cast<int>(elements.size());
  }

  void Pack(int64_t first_row, CutStrip* strips) {
    const bool ordinary = Decode(first_row);
    // No product may lie exactly on the grid, so A's values get one low bit set. A factor has at
    // most 11 significant bits, so the product still fits in a double. Its magnitude grows by less
    // than its own last bit, and by less than the spacing of any grid.
    const Doubles nudge = BitCast(kDouble, Set(kI64, int64_t{1} << 16));
    for (int k = 0; k < count_; ++k) {
      HWY_ALIGN double values[kLanes];
      HWY_ALIGN uint8_t exponents[kLanes];
      HWY_ALIGN int16_t tags[kLanes];
      for (int half = 0; half < 2; ++half)
        Store(Or(NonZero(Value(k), half), nudge), kDouble, values + half * kLanes / 2);
      const hn::Rebind<uint8_t, decltype(kI32)> bytes;
      const hn::Rebind<int16_t, decltype(kI32)> shorts;
      StoreU(DemoteTo(bytes, Tag(k) - Set(kI32, kExponentBias - 127 - kHighestOrdinary)), bytes,
             exponents);
      StoreU(DemoteTo(shorts, Tag(k)), shorts, tags);
      for (int s = 0; s < kStrips; ++s) {
        std::memcpy(strips[s].values[k], values + s * kStripRows, sizeof(strips[s].values[k]));
        std::memcpy(strips[s].exponents[k], exponents + s * kStripRows, kStripRows);
        std::memcpy(strips[s].tags[k], tags + s * kStripRows, sizeof(strips[s].tags[k]));
      }
    }
    HWY_ALIGN int32_t signs[kCutChunk / 4][kLanes];
    const int words = PackSigns(signs);
    const bool leaves_room = LeavesRoom();
    for (int s = 0; s < kStrips; ++s) {
      for (int w = 0; w < words; ++w)
        std::copy_n(signs[w] + s * kStripRows, kStripRows, strips[s].signs[w]);
      strips[s].ordinary = ordinary;
      strips[s].leaves_room = leaves_room;
    }
  }

  void Pack(int64_t first_row, CutPanel& panel) {
    panel.ordinary = Decode(first_row);
    HWY_ALIGN int32_t order[kLanes];
    for (int i = 0; i < kLanes; ++i)
      order[i] = i % (kLanes / 2) / 2 * 4 + i / (kLanes / 2) * 2 + i % 2;
    const auto indices = SetTableIndices(kFloat, order);
    for (int k = 0; k < count_; ++k) {
      const Floats ordered = TableLookupLanes(Value(k), indices);
      for (int half = 0; half < 2; ++half)
        Store(NonZero(ordered, half), kDouble, panel.values[k] + half * kLanes / 2);
      const Ints byte = Min(Set(kI32, kExponentBias + kHighestOrdinary) - Tag(k), Set(kI32, 255));
      Store(byte * Set(kI32, 0x01010101), kI32, panel.exponents[k]);
      Store(JoinHalves(Tag(k), Tag(k)), kI32, panel.tags[k]);
    }
    PackSigns(panel.signs);
  }

 private:
  HWY_INLINE Floats Value(int k) const { return Load(kFloat, values_[k]); }
  HWY_INLINE Ints Tag(int k) const { return Load(kI32, tags_[k]); }

  // A zero product would lie on the grid, so a zero becomes 2^-511 and keeps its sign. Products
  // with 2^-511 are smaller than any grid's spacing, but never underflow to zero.
  static HWY_INLINE Doubles NonZero(Floats values, int half) {
    const Doubles wide = Widen(values, half);
    return Or(wide, IfThenElseZero(wide == Zero(kDouble), Set(kDouble, 0x1p-511)));
  }

  // Fills values_ and tags_ for kLanes rows. Returns whether all the factors are ordinary.
  bool Decode(int64_t first_row) {
    if (!halves_.Pack(first_row, values_, tags_))
      packer_.Pack(first_row, kLanes, values_[0], tags_[0]);
    auto lowest = Set(kU32, ~0U);  // as unsigned numbers, the tags of zeros are large
    Ints highest = Zero(kI32);
    for (int k = 0; k < count_; ++k) {
      lowest = Min(lowest, BitCast(kU32, Tag(k)));
      highest = Max(highest, Tag(k));
    }
    return AllFalse(kU32, lowest < Set(kU32, kExponentBias + kLowestOrdinary)) &&
           AllFalse(kI32, highest > Set(kI32, kExponentBias + kHighestOrdinary));
  }

  // Returns the number of words.
  int PackSigns(int32_t (*words)[kLanes]) const {
    const int length = std::min(datapath_.step, 16);
    for (int k = 0; k < count_; k += length) {
      auto word = Zero(kU32);
      for (int i = k; i < k + length; i += 4) {
        word = hn::ShiftLeft<8>(word);
#pragma GCC unroll 4
        for (int j = 0; j < 4; ++j)
          word = Or(word, ShiftLeftSame(hn::ShiftRight<31>(BitCast(kU32, Value(i + j))), j));
      }
      Store(BitCast(kI32, word), kI32, words[k / length]);
    }
    return count_ / length;
  }

  // Whether every step's sum fits in an int32, whatever B holds. In units of 2^lead, C is below 2
  // and a product is below twice A's significand. These bounds must add up to at most 2^(31 - F).
  bool LeavesRoom() const {
    const int room = (1 << (30 - datapath_.grid_bits)) - 1 - datapath_.step;  // for the fractions
    if (room >= datapath_.step || room < 0) return room > 0;
    Ints largest = Zero(kI32);
    for (int k = 0; k < count_; k += datapath_.step) {
      Ints fractions = Zero(kI32);
      for (int i = k; i < k + datapath_.step; ++i)
        fractions = fractions + And(BitCast(kI32, Value(i)), Set(kI32, 0x7FFFFF));
      largest = Max(largest, fractions);
    }
    return AllFalse(kI32, largest > Set(kI32, room << 23));
  }

  HWY_ALIGN float values_[kCutChunk][kLanes];
  HWY_ALIGN int32_t tags_[kCutChunk][kLanes];
  const Datapath& datapath_;
  HalfPacker halves_;
  FloatPacker packer_;
  int count_ = 0;
};

}  // namespace fpemu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif  // FPEMU_HAS_SIMD

#endif  // the guard
