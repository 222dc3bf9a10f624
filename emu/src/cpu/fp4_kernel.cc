// FP4 by FP4 under algorithm G and as the exact sum: integer dot products for each step, joined in
// doubles.
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/fp4_kernel.cc"
#include <hwy/foreach_target.h>

#include "cpu/fp4_pack-inl.h"
#include "cpu/fp4_vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fpemu::cpu::HWY_NAMESPACE {
namespace {

#if FPEMU_HAS_SIMD

constexpr int kTileRows = kLanes == 16 ? 8 : 4;
constexpr int kTilePanels = 2;
constexpr int kTileColumns = kTilePanels * kLanes;

// Some rows of a panel of A against two panels of B.
struct Tile {
  const Fp4Panel& a;
  int first_lane;
  const Fp4Panel* b;
  int steps;
  double* totals;
  int64_t stride;
};

const double* Quanta(const Fp4Panel& panel, int step, int group) {
  return panel.steps[step].quanta[(panel.wide_steps >> step & 1) != 0 ? group : 0];
}

// C = (C + the step's exact sum) & mask, for each step.
template <int Rows>
HWY_NOINLINE void AddSteps(const Tile& tile, int result_bits) {
  const unsigned wide_steps = tile.a.wide_steps | tile.b[0].wide_steps | tile.b[1].wide_steps;
  const int64_t stride = tile.stride;
  double* HWY_RESTRICT totals = tile.totals;
  for (int s = 0; s < tile.steps; ++s) {
    const int groups = (wide_steps >> s & 1) != 0 ? 1 : kGroups;  // that share a quantum
    for (int g = 0; g < kGroups; g += groups) {
      const int32_t* a = tile.a.steps[s].pairs[g * kPairs] + tile.first_lane;
      const int32_t* b0 = tile.b[0].steps[s].pairs[g * kPairs];
      const int32_t* b1 = tile.b[1].steps[s].pairs[g * kPairs];
      Ints sums[Rows][kTilePanels];
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) sums[r][0] = sums[r][1] = Zero(kI32);
#pragma GCC unroll 2
      for (int i = 0; i < groups * kPairs * kLanes; i += kLanes) {
        const Ints left = Load(kI32, b0 + i);
        const Ints right = Load(kI32, b1 + i);
#pragma GCC unroll 8
        for (int r = 0; r < Rows; ++r) {
          const Ints pair = Set(kI32, a[i + r]);
          sums[r][0] = DotPairs(sums[r][0], pair, left);
          sums[r][1] = DotPairs(sums[r][1], pair, right);
        }
      }
      const Doubles mask = FractionMask(g + groups == kGroups ? result_bits : 52);
      const double* a_quanta = Quanta(tile.a, s, g) + tile.first_lane;
      const double* b_quanta[] = {Quanta(tile.b[0], s, g), Quanta(tile.b[1], s, g)};
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
        const Doubles a_quantum = Set(kDouble, a_quanta[r]);
#pragma GCC unroll 4
        for (int v = 0; v < 2 * kTilePanels; ++v) {
          double* total = totals + r * stride + v * kLanes / 2;
          const Doubles term =
              Widen(sums[r][v / 2], v % 2) * Load(kDouble, b_quanta[v / 2] + v % 2 * kLanes / 2);
          Store(And(MulAdd(term, a_quantum, Load(kDouble, total)), mask), kDouble, total);
        }
      }
    }
  }
}

// ConvertSum for an f32 accumulator.
HWY_INLINE Doubles CutToF32(Doubles sum) {
  const Doubles subnormal =
      Trunc(sum * Set(kDouble, 0x1p149)) * Set(kDouble, 0x1p-149) + Zero(kDouble);
  const Doubles infinite = CopySign(Set(kDouble, std::numeric_limits<double>::infinity()), sum);
  return IfThenElse(
      Abs(sum) < Set(kDouble, 0x1p-126), subnormal,
      IfThenElse(Abs(sum) < Set(kDouble, 0x1p128), And(sum, FractionMask(23)), infinite));
}

// Algorithm G in full, for one row and one panel. Doubles hold every intermediate exactly.
HWY_NOINLINE void AlignSteps(const Tile& tile, int row, int panel, const Datapath& unit) {
  const int lane = tile.first_lane + row;
  const Fp4Panel& b_panel = tile.b[panel];
  double* totals = tile.totals + row * tile.stride + panel * kLanes;
  for (int s = 0; s < tile.steps; ++s) {
    const Fp4Step& a = tile.a.steps[s];
    const Fp4Step& b = b_panel.steps[s];
    Ints sums[kGroups];
    Ints lead = Set(kI32, unit.min_exponent);
#pragma GCC unroll 4
    for (int g = 0; g < kGroups; ++g) {
      sums[g] = Zero(kI32);
      Ints sizes = Zero(kI32);
#pragma GCC unroll 8
      for (int i = g * kPairs; i < (g + 1) * kPairs; ++i) {
        const Ints x = Set(kI32, a.pairs[i][lane]);
        const Ints y = Load(kI32, b.pairs[i]);
        sums[g] = DotPairs(sums[g], x, y);
        sizes = DotPairs(sizes, BitCast(kI32, Abs(BitCast(kI16, x))),
                         BitCast(kI32, Abs(BitCast(kI16, y))));
      }
      const Ints nominal = Set(kI32, a.exponents[g][lane]) + Load(kI32, b.exponents[g]);
      lead = IfThenElse(sizes == Zero(kI32), lead, Max(lead, nominal));
    }
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      const int first = half * kLanes / 2;
      const Doubles c = Load(kDouble, totals + first);
      const Doubles c_lead =
          IfThenZeroElse(c == Zero(kDouble), Max(Binade(c), Set(kDouble, 0x1p-126)));
      const Doubles top = Max(PowersOfTwo(lead, half), c_lead);
      const Doubles to_grid = Inverse(top, unit.grid_bits);
      Doubles sum = Trunc(c * to_grid);
#pragma GCC unroll 4
      for (int g = 0; g < kGroups; ++g) {
        const Doubles quantum =
            Set(kDouble, Quanta(tile.a, s, g)[lane]) * Load(kDouble, Quanta(b_panel, s, g) + first);
        sum = sum + Trunc(Widen(sums[g], half) * quantum * to_grid);
      }
      const Doubles result = CutToF32(sum * Inverse(to_grid, 0));
      Store(IfThenElse(Abs(c) < Set(kDouble, 0x1p128), result, c), kDouble, totals + first);
    }
  }
}

// What is known about all the accumulators of a tile.
struct TileState {
  double bound = 0;          // none is larger
  int quantum = kNoQuantum;  // each is a multiple of 2^quantum

  // Looks at them again.
  void Tighten(const Tile& tile, int rows) {
    const Doubles huge = Set(kDouble, 0x1p200);
    Doubles largest = Zero(kDouble);
    Doubles smallest = huge;
    for (int r = 0; r < rows; ++r) {
      for (int c = 0; c < kTileColumns; c += kLanes / 2) {
        const Doubles size = Abs(Load(kDouble, tile.totals + r * tile.stride + c));
        largest = Max(largest, IfThenElse(size < huge, size, huge));
        smallest = Min(smallest, IfThenElse(size > Zero(kDouble), size, huge));
      }
    }
    bound = GetLane(MaxOfLanes(kDouble, largest));
    quantum = std::max(quantum, std::ilogb(GetLane(MinOfLanes(kDouble, smallest))) - 23);
  }
};

class Fp4Kernel : public Kernel {
 public:
  explicit Fp4Kernel(const Datapath& unit) : unit_(unit) {}

  void Accumulate(const Block& block, Scratch& scratch) const override {
    const int64_t rows = block.a.rows.count;
    const int64_t columns = RoundUp(block.b.rows.count, kTileColumns);
    if (rows == 1 && block.from_zero) {
      if (Fp4Vector(block, unit_).Run(block.sums)) return;
      std::fill_n(block.sums, columns, 0.0F);
    }
    const int64_t size = RoundUp(rows, kTileRows) * block.stride;
    auto* totals = scratch.Get<double>(0, size);
    std::copy_n(block.sums, size, totals);
    auto* a_panels = scratch.Get<Fp4Panel>(1, RoundUp(rows, kLanes) / kLanes);
    auto* b_panels = scratch.Get<Fp4Panel>(2, kTilePanels);
    const TileState unknown = {std::numeric_limits<double>::infinity(), -kNoQuantum};
    std::vector<TileState> states(RoundUp(rows, kTileRows) / kTileRows * columns / kTileColumns,
                                  block.from_zero ? TileState{} : unknown);
    Fp4Packer a(block.a);
    Fp4Packer b(block.b);
    int64_t roundings = 0;
    for (const Range& chunk : Chunks(block, kChunk)) {
      a.Select(chunk);
      b.Select(chunk);
      roundings += a.steps() * kGroups;
      for (int64_t r = 0; r < rows; r += kLanes) a.Pack(r, a_panels[r / kLanes]);
      TileState* state = states.data();
      for (int64_t c = 0; c < columns; c += kTileColumns) {
        for (int p = 0; p < kTilePanels; ++p) b.Pack(c + p * kLanes, b_panels[p]);
        for (int64_t r = 0; r < rows; r += kTileRows) {
          const Tile tile = {a_panels[r / kLanes],
                             static_cast<int>(r % kLanes),
                             b_panels,
                             a.steps(),
                             totals + r * block.stride + c,
                             block.stride};
          Run(tile, static_cast<int>(std::min<int64_t>(kTileRows, rows - r)), *state++);
        }
      }
    }
    if (unit_.algorithm == Algorithm::kExact)
      return Certify(block, totals, a.sizes(), b.sizes(), roundings);
    // A NaN scale makes the norm NaN, and must do the same to every output that it takes part in.
    const double* b_norms = b.sizes().norm_squared;
    for (int64_t r = 0; r < rows; ++r) {
      const Doubles a_norm = Set(kDouble, a.sizes().norm_squared[r]);
      for (int64_t c = 0; c < columns; c += kLanes) {
        const auto half = [&](int64_t i) HWY_ATTR {
          const Doubles norms = a_norm + LoadU(kDouble, b_norms + i);
          return IfThenElse(norms == norms, Load(kDouble, totals + r * block.stride + i), norms);
        };
        Store(Narrow(half(c), half(c + kLanes / 2)), kFloat, block.sums + r * block.stride + c);
      }
    }
  }

 private:
  void Run(const Tile& tile, int rows, TileState& state) const {
    const bool exact = unit_.algorithm == Algorithm::kExact;
    if (!exact && !AlignmentCutsNothing(tile, rows, state)) {
      for (int i = 0; i < rows * kTilePanels; ++i)
        AlignSteps(tile, i / kTilePanels, i % kTilePanels, unit_);
      return;
    }
    const int result_bits = exact ? 52 : unit_.result_bits;
    if (rows > kTileRows / 4) return AddSteps<kTileRows>(tile, result_bits);
    for (int r = 0; r < rows; ++r) {
      AddSteps<1>({tile.a, tile.first_lane + r, tile.b, tile.steps, tile.totals + r * tile.stride,
                   tile.stride},
                  result_bits);
    }
  }

  // Whether each step of this chunk is C = RZ32(C + its exact sum). Moves `state` past the chunk.
  //
  // All terms are multiples of 2^quantum, and cutting toward zero keeps C a multiple of that or of
  // what it was before. A grid set by the scales divides both if `highest` is within F of them. A
  // grid set by C never cuts C, and divides the terms while |C| < 2^(quantum + F + 1). By the
  // Cauchy-Schwarz inequality, C grows by at most the product of the norms. Under these conditions
  // no sum needs more than 49 bits, so the doubles add exactly.
  bool AlignmentCutsNothing(const Tile& tile, int rows, TileState& state) const {
    const Fp4Panel* b = tile.b;
    const int quantum = tile.a.lowest_quantum + std::min(b[0].lowest_quantum, b[1].lowest_quantum);
    const int highest =
        tile.a.highest_exponent + std::max(b[0].highest_exponent, b[1].highest_exponent);
    const double growth = tile.a.largest_norm * std::max(b[0].largest_norm, b[1].largest_norm);
    const auto holds = [&] {
      return quantum >= -149 && highest - unit_.grid_bits <= std::min(quantum, state.quantum) &&
             state.bound + growth < PowerOfTwo(std::min(quantum + unit_.grid_bits + 1, 127));
    };
    if (!holds()) state.Tighten(tile, rows);
    const bool result = holds();
    state = {state.bound + growth, std::min(quantum, state.quantum)};
    return result;
  }

  Datapath unit_;
};

Kernel* NewFp4Kernel(const Datapath& unit) { return new Fp4Kernel(unit); }
#else
Kernel* NewFp4Kernel(const Datapath& /*unit*/) { return nullptr; }
#endif

}  // namespace
}  // namespace fpemu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fpemu::cpu {

HWY_EXPORT(NewFp4Kernel);

std::unique_ptr<Kernel> MakeFp4Kernel(const Datapath& datapath, const Path& path) {
  const bool exact = datapath.algorithm == Algorithm::kExact && datapath.accumulator == kF32;
  for (const BlockFormat& format : {datapath.a.format, datapath.b.format}) {
    if (format.element != kE2M1 || path.k_slice % format.block != 0) return nullptr;
  }
  if (!exact && datapath.algorithm != Algorithm::kG) return nullptr;
  return std::unique_ptr<Kernel>(HWY_DYNAMIC_DISPATCH(NewFp4Kernel)(datapath));
}

}  // namespace fpemu::cpu
#endif
