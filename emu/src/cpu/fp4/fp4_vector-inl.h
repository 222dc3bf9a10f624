// FP4 matrix times vector: one row of A against many rows of B. Each element of B is used once, so
// packing would not pay, and kLanes rows (a panel) at a time stream through all of K. The loop
// assumes that aligning drops no bits, and checks that afterwards from the range of the scales and
// the largest sum.
#if defined(FPEMU_CPU_FP4_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FPEMU_CPU_FP4_VECTOR_INL_H
#undef FPEMU_CPU_FP4_VECTOR_INL_H
#else
#define FPEMU_CPU_FP4_VECTOR_INL_H
#endif

#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/fp4/fp4_stage-inl.h"
#include "gather.h"

#if FPEMU_HAS_SIMD
HWY_BEFORE_NAMESPACE();
namespace fpemu::cpu::HWY_NAMESPACE {

// The range of the exponents of the scales added so far. A NaN scale puts `highest` out of range.
struct ScaleRange {
  int lowest = 127;
  int highest = -127;

  void Add(const Unpacked& scale) {
    constexpr int kOutOfRange = 1000;
    highest = std::max<int>(highest, scale.kind == Kind::kNan ? kOutOfRange : scale.exponent);
    lowest = std::min<int>(lowest, scale.exponent);
  }
};

class Fp4Vector {
 public:
  Fp4Vector(const Block& block, const Datapath& datapath)
      : block_(block), datapath_(datapath), format_(block.b.operand->format), stager_(block.b) {
    for (const Range& chunk : Chunks(block, kChunk)) chunks_.emplace_back(*block.b.operand, chunk);
    const Operand& operand = *block.a.operand;
    for (const Range& slice : block.slices) {
      std::vector<uint8_t> codes(RoundUp(slice.count, kUsualStep) / 2);
      std::vector<uint8_t> scales(2 * codes.size() / operand.format.block);
      const Range blocks = {slice.first / operand.format.block, slice.count / operand.format.block};
      GatherRow(operand.codes, block.a.batch, block.a.rows.first,
                {slice.first / 2, slice.count / 2}, codes.data());
      GatherRow(operand.scales, block.a.batch, block.a.rows.first, blocks, scales.data());
      for (size_t g = 0; g < codes.size() / kPairs; ++g) {
        AddGroup(&codes[g * kPairs], operand.format.scale,
                 scales[g * kGroupSize / operand.format.block]);
      }
    }
  }

  // Writes the sums to `sums`. Returns false if the check fails for any panel; the caller must then
  // discard all the sums.
  bool Run(float* sums) {
    for (int64_t c = 0; c < block_.b.rows.count; c += kLanes) {
      const bool holds = format_ == kNvfp4   ? RunPanel<true, 16>(c, sums + c)
                         : format_ == kMxfp4 ? RunPanel<false, 32>(c, sums + c)
                                             : RunPanel<false, 16>(c, sums + c);
      if (!holds) return false;
    }
    return true;
  }

 private:
  struct Group {
    // Twice the values, in the order in which B's nibbles are unpacked: elements 0 2 4 6, then
    // 1 3 5 7, 8 10 12 14 and 9 11 13 15.
    int8_t doubled[4][4];
    int32_t offset;  // undoes the 12 that makes the other operand unsigned
    float scale;     // a quarter of the scale, as both operands are doubled
  };

  void AddGroup(const uint8_t* codes, const FloatFormat& scale_format, uint8_t scale_code) {
    static constexpr int8_t kDoubled[16] = {0, 1,  2,  3,  4,  6,  8,  12,
                                            0, -1, -2, -3, -4, -6, -8, -12};
    Group& group = groups_.emplace_back();
    bool live = false;
    for (int i = 0; i < kGroupSize; ++i) {
      const int8_t value = kDoubled[codes[i / 2] >> (i % 2 * 4) & 15];
      group.doubled[i / 8 * 2 + i % 2][i / 2 % 4] = value;
      group.offset -= 12 * value;
      live |= value != 0;
    }
    const Unpacked scale = Unpack(scale_format, scale_code);
    if (scale.kind == Kind::kFinite && (!live || scale.significand == 0)) return;
    range_.Add(scale);
    group.scale = static_cast<float>(ValueOf(scale, scale_format.mantissa_bits + 2));
  }

  template <bool E4m3, int BlockSize>
  HWY_NOINLINE bool RunPanel(int64_t first_row, float* sums) {
    const bool exact = datapath_.algorithm == Algorithm::kExact;
    const Doubles mask = FractionMask(exact ? 52 : datapath_.result_bits);
    const Ints nibbles = Set(kI32, 0x0F0F0F0F);
    Doubles totals[2] = {Zero(kDouble), Zero(kDouble)};
    Doubles largest = Zero(kDouble);
    auto highest_code = Zero(kU8);
    auto lowest_code = Set(kU8, 255);  // of code - 1, so that code 0 wraps and is ignored
    Ints misread = Zero(kI32);         // set where e8m0's 2^-127 was wrongly read as 0
    const Group* group = groups_.data();
    StagedChunk chunk;
    for (size_t index = 0; index < chunks_.size(); ++index) {
      stager_.Stage(chunks_[index], first_row, chunk);
      // Memory takes longer to answer than 32 rows take for a chunk.
      const size_t ahead = index + 32 / kLanes;
      const ChunkRuns& coming = chunks_[ahead % chunks_.size()];
      const auto coming_row = static_cast<int64_t>(first_row + ahead / chunks_.size() * kLanes);
      for (int s = 0; s < chunks_[index].steps; ++s) {
        stager_.Prefetch(coming, coming_row, s);
        Ints words[2 * kGroups];
        chunk.LoadCodes(s, words);
        const Ints bytes = And(chunk.Scales<BlockSize>(s), Set(kI32, E4m3 ? 0x7F7F7F7F : -1));
        highest_code = Max(highest_code, BitCast(kU8, bytes));
        lowest_code = Min(lowest_code, BitCast(kU8, bytes) - Set(kU8, 1));
        Doubles step[2] = {Zero(kDouble), Zero(kDouble)};
#pragma GCC unroll 4
        for (int g = 0; g < kGroups; ++g, ++group) {
          Ints sum = Set(kI32, group->offset);
          Shorts halves = Zero(kI16);  // without VNNI, a group's sum is kept in 16 bits
#pragma GCC unroll 4
          for (int i = 0; i < 4; ++i) {
            int32_t four = 0;
            std::memcpy(&four, group->doubled[i], 4);
            const Ints codes = And(ShiftRightSame(words[2 * g + i / 2], i % 2 * 4), nibbles);
            if (FPEMU_VNNI) {
              sum = DotQuads(sum, DoubledPlus12(codes), Set(kI32, four));
            } else {
              halves = halves + DotBytePairs(DoubledPlus12(codes), Set(kI32, four));
            }
          }
          if (!FPEMU_VNNI) sum = sum + DotPairs(BitCast(kI32, halves), Set(kI32, 0x00010001));
          const Ints code =
              And(ShiftRightSame(bytes, g * kGroupSize / BlockSize * 8), Set(kI32, 0xFF));
          if (!E4m3) misread = Or(misread, IfThenElseZero(code == Zero(kI32), sum));
          const Floats scale =
              E4m3 ? BitCast(kFloat, hn::ShiftLeft<20>(code)) * Set(kFloat, 0x1p120F)
                   : BitCast(kFloat, hn::ShiftLeft<23>(code));
          const Floats term = ConvertTo(kFloat, sum) * scale * Set(kFloat, group->scale);
          for (int half = 0; half < 2; ++half)
            step[half] = g == 0 ? Widen(term, half) : step[half] + Widen(term, half);
        }
        for (int half = 0; half < 2; ++half) totals[half] = And(totals[half] + step[half], mask);
        largest = Max(largest, Max(Abs(totals[0]), Abs(totals[1])));
      }
    }
    Store(Narrow(totals[0], totals[1]), kFloat, sums);

    HWY_ALIGN uint8_t codes[2][4 * kLanes];
    Store(highest_code, kU8, codes[0]);
    Store(lowest_code, kU8, codes[1]);
    ScaleRange rows;
    rows.Add(Unpack(format_.scale, std::ranges::max(codes[0])));
    rows.Add(Unpack(format_.scale, std::min(std::ranges::min(codes[1]) + 1, 254)));
    // The terms were formed in f32, which is exact while the exponents stay within [-120, 100]. The
    // last two tests are those of AlignmentCutsNothing (fp4_kernel.cc), over all of K. For the
    // exact sum, the running total only has to fit in a double.
    const int quantum = rows.lowest + range_.lowest - datapath_.fraction_bits();
    const int highest = rows.highest + range_.highest;
    constexpr int kGridBits = 35;
    return AllTrue(kI32, misread == Zero(kI32)) &&
           std::max({rows.highest, range_.highest, highest}) <= 100 &&
           std::min({rows.lowest, range_.lowest, quantum}) >= -120 &&
           highest - quantum <= kGridBits &&
           GetLane(MaxOfLanes(kDouble, largest)) <
               PowerOfTwo(std::min(quantum + (exact ? 52 : kGridBits + 1), 127));
  }

  const Block& block_;
  const Datapath& datapath_;
  BlockFormat format_;
  std::vector<ChunkRuns> chunks_;
  Fp4Stager stager_;
  std::vector<Group> groups_;
  ScaleRange range_;
};

}  // namespace fpemu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif  // FPEMU_HAS_SIMD

#endif  // the guard
