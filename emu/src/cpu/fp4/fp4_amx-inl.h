// Sums the narrow steps of FP4 (fp4_pack-inl.h) with AMX, a square at a time. A square is the 32 x
// 32 outputs of two panels of A and two of B, for one chunk.
//
// A factor has at most six significant bits, so bf16 holds it. In a narrow step the magnitudes of
// the products add up to at most 2^24 quanta, and a quantum is a normal f32. Whatever the order in
// which AMX adds them, nothing is rounded or flushed, provided that the sum stays finite.
#if defined(FPEMU_CPU_FP4_AMX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FPEMU_CPU_FP4_AMX_INL_H
#undef FPEMU_CPU_FP4_AMX_INL_H
#else
#define FPEMU_CPU_FP4_AMX_INL_H
#endif

#include <algorithm>

#include "cpu/fp4/amx.h"
#include "cpu/fp4/fp4_pack-inl.h"

#if FPEMU_HAS_SIMD
HWY_BEFORE_NAMESPACE();
namespace fpemu::cpu::HWY_NAMESPACE {

inline constexpr int kSquareRows = 2 * kLanes;

// Every processor with AMX has VNNI, so no other target needs the code.
#if FPEMU_AMX_BUILT && FPEMU_VNNI

// A panel's factors in bf16: a tile for each 32 elements of K. A tile of A has a row of the panel
// in each of its rows, and a tile of B has one in each of its columns.
struct Bf16Panel {
  amx::Tile tiles[2 * kChunkSteps];
};

class Fp4Square {
 public:
  Fp4Square(const Bf16Panel* a, const Bf16Panel* b, int steps, int64_t stride)
      : a_(a), b_(b), steps_(steps), stride_(stride) {}

  // Adds the products to `sums`, which are floats or doubles, with the thread's rounding. Each step
  // is one addition. With `at_once` the whole chunk is, and the caller must know its sum to be
  // exact in f32.
  template <typename T>
  HWY_NOINLINE void AddTo(T* HWY_RESTRICT sums, bool at_once) const {
    for (int r = 0; r < kSquareRows; ++r) {
      for (int c = 0; c < kSquareRows; c += 64 / sizeof(T)) hwy::Prefetch(sums + r * stride_ + c);
    }
    Quarters held[kHeld];
    const int run = at_once ? steps_ : 1;
    for (int s = 0; s < steps_;) {
      int count = 0;
      for (; count < kHeld && s < steps_; s += run) Multiply(s, s + run, held[count++]);
      for (int q = 0; q < 4; ++q) {
        for (int r = 0; r < kLanes; r += kTogether)
          AddRows(held, count, q, r, sums + (q / 2 * kLanes + r) * stride_ + q % 2 * kLanes);
      }
    }
  }

 private:
  // Quarter q, which tile register q sums, is panel q / 2 of A against panel q % 2 of B.
  using Quarters = amx::Tile[4];
  static constexpr int kHeld =
      4;  // sums that are added in one pass, and fit in the first cache beside B
  static constexpr int kTogether = 8;  // rows whose additions overlap

  // The sums of the steps [first, end). A tile register is not renamed, so each is cleared as late
  // and stored as early as it can be.
  HWY_INLINE void Multiply(int first, int end, Quarters& sums) const {
    const auto add = [&]<bool Starts, bool Ends>(int t) HWY_ATTR {
      const auto quarter = [&]<int Q>() HWY_ATTR {
        if (Starts) amx::Clear<Q>();
        amx::AddProducts<Q, 4 + Q / 2, 6 + Q % 2>();
        if (Ends) amx::Store<Q>(sums[Q]);
      };
      amx::Stream<4>(a_[0].tiles[t]);
      amx::Load<6>(b_[0].tiles[t]);
      quarter.template operator()<0>();
      amx::Load<7>(b_[1].tiles[t]);
      quarter.template operator()<1>();
      amx::Stream<5>(a_[1].tiles[t]);
      quarter.template operator()<2>();
      quarter.template operator()<3>();
    };
    add.template operator()<true, false>(2 * first);
    for (int t = 2 * first + 1; t < 2 * end - 1; ++t) add.template operator()<false, false>(t);
    add.template operator()<false, true>(2 * end - 1);
  }

  static HWY_INLINE Floats Row(const amx::Tile& tile, int r) {
    return BitCast(kFloat, Load(kU32, tile.words[r]));
  }

  HWY_INLINE void AddRows(const Quarters* held, int count, int q, int first, float* sums) const {
    Floats c[kTogether];
#pragma GCC unroll 8
    for (int r = 0; r < kTogether; ++r) c[r] = Load(kFloat, sums + r * stride_);
    for (int i = 0; i < count; ++i) {
#pragma GCC unroll 8
      for (int r = 0; r < kTogether; ++r) c[r] = c[r] + Row(held[i][q], first + r);
    }
#pragma GCC unroll 8
    for (int r = 0; r < kTogether; ++r) Store(c[r], kFloat, sums + r * stride_);
  }

  HWY_INLINE void AddRows(const Quarters* held, int count, int q, int first, double* sums) const {
    for (int r = 0; r < kTogether; ++r) {
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        double* at = sums + r * stride_ + half * kLanes / 2;
        Doubles total = Load(kDouble, at);
        for (int i = 0; i < count; ++i) total = total + Widen(Row(held[i][q], first + r), half);
        Store(total, kDouble, at);
      }
    }
  }

  const Bf16Panel* a_;
  const Bf16Panel* b_;
  int steps_;
  int64_t stride_;
};

// The bf16 panels of a block, and the thread's tile registers while it lives.
class Fp4Squares {
 public:
  Fp4Squares(const Block& block, bool wanted, Scratch& scratch) : stride_(block.stride) {
    if (!wanted || block.a.rows.count < kSquareRows || !amx::Available()) return;
    panels_ = block.a.rows.count / kSquareRows * 2;
    a_ = scratch.Get<Bf16Panel>(3, panels_);
    b_ = scratch.Get<Bf16Panel>(4, 2);
    amx::Configure();
  }
  Fp4Squares(const Fp4Squares&) = delete;
  Fp4Squares& operator=(const Fp4Squares&) = delete;
  ~Fp4Squares() {
    if (panels_ == 0) return;
    amx::Release();
    amx::CountSquares(summed_);
  }

  // `panel` was packed from `chunk`, and is number `index` of the block.
  void WidenA(const StagedChunk& chunk, const Fp4Panel& panel, int steps, int64_t index) {
    if (index >= panels_ || !AllNarrow(panel, steps)) return;
    for (int s = 0; s < steps; ++s) {
      HWY_ALIGN float units[kGroups][kLanes];
      for (int g = 0; g < kGroups; ++g) Store(Units(panel, s, g), kFloat, units[g]);
      for (int half = 0; half < 2; ++half) {
        amx::Tile& tile = a_[index].tiles[2 * s + half];
        for (int r = 0; r < kLanes; ++r) {
          const Ints bytes =
              PromoteTo(kI32, LoadU(hn::Full128<uint8_t>(), chunk.Piece(2 * s + half, r)));
          const Floats unit = IfThenElse(FirstN(kFloat, kPairs), Set(kFloat, units[2 * half][r]),
                                         Set(kFloat, units[2 * half + 1][r]));
          StorePair(bytes, unit, tile.words[r]);
        }
      }
    }
  }

  // The same for the first or the second panel of a square.
  void WidenB(const StagedChunk& chunk, const Fp4Panel& panel, int steps, int index) {
    if (panels_ == 0 || !AllNarrow(panel, steps)) return;
    for (int s = 0; s < steps; ++s) {
      Ints words[2 * kGroups];
      chunk.LoadCodes(s, words);
#pragma GCC unroll 4
      for (int g = 0; g < kGroups; ++g) {
        const Floats unit = Units(panel, s, g);
        amx::Tile& tile = b_[index].tiles[2 * s + g / 2];
#pragma GCC unroll 8
        for (int pair = 0; pair < kPairs; ++pair) {
          StorePair(ShiftRightSame(words[2 * g + pair / 4], pair % 4 * 8), unit,
                    tile.words[g % 2 * kPairs + pair]);
        }
      }
    }
  }

  // Returns use(square) for the square that starts at panel `index` of `a`, or false if AMX cannot
  // sum it.
  template <typename Use>
  bool Offer(const Fp4Panel* a, int64_t index, const Fp4Panel* b, int steps, const Use& use) {
    if (index >= panels_) return false;
    for (int i = 0; i < 2; ++i) {
      if (!AllNarrow(a[index + i], steps) || !AllNarrow(b[i], steps)) return false;
    }
    const bool used = use(Fp4Square(a_ + index, b_, steps, stride_));
    summed_ += used ? 1 : 0;
    return used;
  }

 private:
  static bool AllNarrow(const Fp4Panel& panel, int steps) {
    return panel.narrow_steps == (1U << steps) - 1;
  }

  // What a doubled element of group g is multiplied by. It is finite even for a group of zeros.
  static HWY_INLINE Floats Units(const Fp4Panel& panel, int s, int g) {
    const Ints duo = Load(kI32, panel.steps[s].multipliers[g % kDuos]);
    return ConvertTo(kFloat, g < kDuos ? LowHalves(duo) : HighHalves(duo)) *
           Load(kFloat, panel.quanta);
  }

  // The factors of the two codes in each lane's lowest byte. The permutation reads only four bits.
  static HWY_INLINE void StorePair(Ints codes, Floats unit, uint32_t* to) {
    HWY_ALIGN static constexpr float kDoubled[16] = {0, 1,  2,  3,  4,  6,  8,  12,
                                                     0, -1, -2, -3, -4, -6, -8, -12};
    const auto factor = [&](Ints code) HWY_ATTR {
      return BitCast(kU32,
                     Floats{_mm512_permutexvar_ps(code.raw, Load(kFloat, kDoubled).raw)} * unit);
    };
    Store(Or(hn::ShiftRight<16>(factor(codes)), factor(hn::ShiftRight<4>(codes))), kU32, to);
  }

  int64_t stride_;
  int64_t panels_ = 0;  // of A that belong to squares; 0 if AMX is not used
  Bf16Panel* a_ = nullptr;
  Bf16Panel* b_ = nullptr;
  int64_t summed_ = 0;
};

#else

class Fp4Squares {
 public:
  Fp4Squares(const Block& /*block*/, bool /*wanted*/, Scratch& /*scratch*/) {}
  void WidenA(const auto&... /*arguments*/) {}
  void WidenB(const auto&... /*arguments*/) {}
  bool Offer(const auto&... /*arguments*/) { return false; }
};

#endif

}  // namespace fpemu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif  // FPEMU_HAS_SIMD

#endif  // the guard
