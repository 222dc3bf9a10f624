// The kernel for FP4 times FP4, under algorithm G or as the exact sum. Aligning every term as G
// does is slow and often drops no bits, so this file decides for each tile of outputs whether a
// plain sum gives the same result. kernel.h defines tile, chunk, panel, lead, grid and quantum;
// fp4_pack-inl.h defines duo, and fp4_amx-inl.h square.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/fp4/fp4_kernel.cc"
#include <hwy/foreach_target.h>

#include <bit>
#include <numeric>

#include "cpu/fp4/fp4_amx-inl.h"
#include "cpu/fp4/fp4_tile-inl.h"
#include "cpu/fp4/fp4_vector-inl.h"
#include "fpemu/formats/float_environment.h"

HWY_BEFORE_NAMESPACE();
namespace fpemu::cpu::HWY_NAMESPACE {
namespace {

#if FPEMU_HAS_SIMD

// What is known about one chunk of the products of a panel of A with two panels of B.
struct ChunkBounds {
  ChunkBounds(const Fp4Panel& a, const Fp4Panel* b)
      : quantum(a.lowest_quantum + std::min(b[0].lowest_quantum, b[1].lowest_quantum)),
        highest(a.highest_exponent + std::max(b[0].highest_exponent, b[1].highest_exponent)),
        growth(a.largest_norm * std::max(b[0].largest_norm, b[1].largest_norm)) {}

  int quantum;    // every product is a multiple of 2^quantum
  int highest;    // the largest nominal exponent
  double growth;  // by the Cauchy-Schwarz inequality, no sum of an output's products is larger
};

// Whether f32 holds every multiple of 2^quantum up to `bound`. The quantum must not be subnormal.
bool FitsF32(double bound, int quantum) {
  return quantum >= -126 && bound < PowerOfTwo(std::min(quantum + 24, 127));
}

// Packs a block's operands, and goes through its outputs for each chunk.
template <int Duos>
class Fp4Tiles {
 public:
  Fp4Tiles(const Block& block, int step, Scratch& scratch)
      : block_(block),
        chunk_(kChunk / std::lcm(step, kUsualStep) * std::lcm(step, kUsualStep)),
        a_(block.a, Fp4Packer::Role::kA),
        b_(block.b, Fp4Packer::Role::kB),
        a_panels_(scratch.Get<Fp4Panel>(1, RoundUp(block.a.rows.count, kLanes) / kLanes)),
        b_panels_(scratch.Get<Fp4Panel>(2, kTilePanels)),
        squares_(block, step == kUsualStep && block.doubts == nullptr, scratch) {}

  // Calls visit_square(square, a_panels, b_panels, r, c) for each square that AMX can sum. Unless
  // that returns true, calls visit(tile, a_panel, b_panels, r, c) for each tile. The first output
  // is in row r and column c of the block.
  //
  // Not inlined, so that no arithmetic moves across a change of rounding mode around it.
  template <typename VisitSquare, typename Visit>
  HWY_NOINLINE void ForEach(const VisitSquare& visit_square, const Visit& visit) {
    const int64_t rows = block_.a.rows.count;
    StagedChunk staged;
    for (const Range& chunk : Chunks(block_, chunk_)) {
      a_.Select(chunk);
      b_.Select(chunk);
      const int steps = a_.steps();
      steps_ += steps;
      for (int64_t p = 0; p * kLanes < rows; ++p) {
        a_.Pack(p * kLanes, staged, a_panels_[p]);
        squares_.WidenA(staged, a_panels_[p], steps, p);
      }
      for (int64_t c = 0; c < block_.b.rows.count; c += kTileColumns) {
        for (int p = 0; p < kTilePanels; ++p) {
          b_.Pack(c + p * kLanes, staged, b_panels_[p]);
          squares_.WidenB(staged, b_panels_[p], steps, p);
        }
        for (int64_t top = 0; top < rows; top += kSquareRows) {
          const auto use = [&](const auto& square) {
            return visit_square(square, a_panels_ + top / kLanes, b_panels_, top, c);
          };
          if (squares_.Offer(a_panels_, top / kLanes, b_panels_, steps, use)) continue;
          for (int64_t r = top; r < std::min(rows, top + kSquareRows); r += kTileRows) {
            const Fp4Panel& a = a_panels_[r / kLanes];
            visit(Fp4Tile<Duos>(a, static_cast<int>(r % kLanes), b_panels_, steps, block_.stride),
                  a, b_panels_, r, c);
          }
        }
      }
    }
  }

  RowSizes a_sizes() const { return a_.sizes(); }
  RowSizes b_sizes() const { return b_.sizes(); }
  int64_t steps() const { return steps_; }

 private:
  const Block& block_;
  // The chunk's length: a multiple of the unit's step, and of the 64 elements of a packed step.
  int chunk_;
  Fp4Packer a_;
  Fp4Packer b_;
  Fp4Panel* a_panels_;
  Fp4Panel* b_panels_;
  Fp4Squares squares_;
  int64_t steps_ = 0;
};

// What is known about all the accumulators of a tile.
class TileState {
 public:
  explicit TileState(bool from_zero)
      : bound_(from_zero ? 0 : std::numeric_limits<double>::infinity()),
        quantum_(from_zero ? kNoQuantum : -kNoQuantum) {}

  // Whether aligning drops no bits in this chunk, so that each step is just C = RZ32(C + the step's
  // exact sum), where RZ32 cuts to f32.
  //
  // Every term is a multiple of 2^quantum. C starts as a multiple of 2^quantum_, and after any step
  // it is a multiple of the smaller of these two powers. There are two cases:
  //   - The scales set the lead. The grid divides the terms and C if `highest` is at most F above
  //     both exponents.
  //   - C sets the lead. The grid never cuts C, and divides the terms while
  //     |C| < 2^(quantum + F + 1).
  // Under these conditions no sum needs more than 50 bits, so doubles add exactly.
  bool AlignmentCutsNothing(int grid_bits, const ChunkBounds& chunk, const float* sums,
                            int64_t stride) {
    const auto holds = [&] {
      return chunk.quantum >= -149 &&
             chunk.highest - grid_bits <= std::min(chunk.quantum, quantum_) &&
             bound_ + chunk.growth < PowerOfTwo(std::min(chunk.quantum + grid_bits + 1, 127));
    };
    if (holds()) return true;
    Tighten(sums, stride);
    return holds();
  }

  // Whether RZ32 drops no bits either, so that the chunk's steps may be added in any way.
  bool StaysExact(const ChunkBounds& chunk) const {
    return FitsF32(bound_ + chunk.growth, std::min(chunk.quantum, quantum_));
  }

  // Makes the bounds hold after the chunk.
  void Advance(const ChunkBounds& chunk) {
    bound_ += chunk.growth;
    quantum_ = std::min(chunk.quantum, quantum_);
  }

 private:
  // The bounds loosen with every chunk, so this renews them from the accumulators themselves.
  // Magnitudes are compared as integers, which keeps their order and puts NaN above infinity.
  void Tighten(const float* sums, int64_t stride) {
    const Ints infinity = Set(kI32, 0x7F800000);
    Ints largest = Zero(kI32);
    Ints smallest = infinity;
    for (int v = 0; v < kVectors; ++v) {
      const Ints size = BitCast(kI32, Abs(Load(kFloat, sums + v / 2 * stride + v % 2 * kLanes)));
      largest = Max(largest, size);
      smallest = Min(smallest, IfThenElse(size == Zero(kI32), infinity, size));
    }
    bound_ = std::bit_cast<float>(GetLane(MaxOfLanes(kI32, Min(largest, infinity))));
    quantum_ = std::max(quantum_, (GetLane(MinOfLanes(kI32, smallest)) >> 23) - 150);
  }

  double bound_;  // no accumulator is larger in magnitude
  int quantum_;   // every accumulator is a multiple of 2^quantum_
};

template <int Duos>
class Fp4Kernel : public Kernel {
 public:
  explicit Fp4Kernel(const Datapath& datapath) : datapath_(datapath) {}

  void Accumulate(const Block& block, Scratch& scratch) const override {
    if (block.doubts != nullptr && datapath_.algorithm == Algorithm::kExact)
      return AddWithSizes(block, scratch);
    if (block.a.rows.count == 1 && block.from_zero && datapath_.step == kUsualStep) {
      if (Fp4Vector(block, datapath_).Run(block.sums)) return;
      std::fill_n(block.sums, block.stride, 0.0F);
    }
    if (datapath_.algorithm == Algorithm::kExact) return AddExactly(block, scratch);
    AddInSteps(block, scratch);
  }

 private:
  static void AddExactly(const Block& block, Scratch& scratch) {
    const int64_t size = RoundUp(block.a.rows.count, kTileRows) * block.stride;
    auto* totals = scratch.Get<double>(0, size);
    std::copy_n(block.sums, size, totals);
    Fp4Tiles<Duos> tiles(block, kUsualStep, scratch);
    tiles.ForEach(
        [&](const auto& square, const Fp4Panel* a, const Fp4Panel* b, int64_t r, int64_t c) {
          const ChunkBounds upper(a[0], b);
          const ChunkBounds lower(a[1], b);
          if (std::max(upper.growth, lower.growth) >= 0x1p127) return false;
          square.AddTo(totals + r * block.stride + c, FitsF32(upper.growth, upper.quantum) &&
                                                          FitsF32(lower.growth, lower.quantum));
          return true;
        },
        [&](const Fp4Tile<Duos>& tile, const Fp4Panel& /*a*/, const Fp4Panel* /*b*/, int64_t r,
            int64_t c) { tile.AddSteps(totals + r * block.stride + c); });
    Certify(block, totals, tiles.a_sizes(), tiles.b_sizes(), tiles.steps() * kGroups);
  }

  // A NaN scale is read as a number here. The first pass has found the sums that it makes NaN.
  static void AddWithSizes(const Block& block, Scratch& scratch) {
    const int64_t size = RoundUp(block.a.rows.count, kTileRows) * block.stride;
    auto* totals = scratch.Get<double>(0, 2 * size);
    double* sizes = totals + size;
    std::copy_n(block.sums, size, totals);
    std::transform(totals, sizes, sizes, [](double sum) { return std::abs(sum); });
    Fp4Tiles<Duos> tiles(block, kUsualStep, scratch);
    tiles.ForEach([](const auto&... /*square*/) { return false; },
                  [&](const Fp4Tile<Duos>& tile, const Fp4Panel& /*a*/, const Fp4Panel* /*b*/,
                      int64_t r, int64_t c) {
                    tile.AddTerms(totals + r * block.stride + c, sizes + r * block.stride + c);
                  });
    CertifyBySizes(block, totals, sizes, tiles.steps() * kGroups);
  }

  void AddInSteps(const Block& block, Scratch& scratch) const {
    const int64_t rows = block.a.rows.count;
    const int64_t columns = RoundUp(block.b.rows.count, kTileColumns);
    const int64_t down = RoundUp(rows, kTileRows) / kTileRows;
    std::vector<TileState> states(down * columns / kTileColumns, TileState(block.from_zero));
    Fp4Tiles<Duos> tiles(block, datapath_.step, scratch);
    const bool usual = datapath_.step == kUsualStep;
    const FloatEnvironment environment(FE_TOWARDZERO);
    const auto state_at = [&](int64_t r, int64_t c) -> TileState& {
      return states[c / kTileColumns * down + r / kTileRows];
    };
    tiles.ForEach(
        [&](const auto& square, const Fp4Panel* a, const Fp4Panel* b, int64_t r, int64_t c) {
          float* sums = block.sums + r * block.stride + c;
          const ChunkBounds chunks[] = {{a[0], b}, {a[1], b}};
          bool exact = true;
          for (int i = 0; i < kSquareRows; i += kTileRows) {
            TileState& state = state_at(r + i, c);
            if (!state.AlignmentCutsNothing(datapath_.grid_bits, chunks[i / kLanes],
                                            sums + i * block.stride, block.stride)) {
              return false;
            }
            exact = exact && state.StaysExact(chunks[i / kLanes]);
          }
          square.AddTo(sums, exact);
          for (int i = 0; i < kSquareRows; i += kTileRows)
            state_at(r + i, c).Advance(chunks[i / kLanes]);
          return true;
        },
        [&](const Fp4Tile<Duos>& tile, const Fp4Panel& a, const Fp4Panel* b, int64_t r, int64_t c) {
          float* sums = block.sums + r * block.stride + c;
          const ChunkBounds chunk(a, b);
          TileState& state = state_at(r, c);
          const bool plain =
              state.AlignmentCutsNothing(datapath_.grid_bits, chunk, sums, block.stride);
          state.Advance(chunk);
          if (plain) {
            usual ? tile.CutSteps(sums) : tile.CutLongSteps(sums);
          } else if (usual) {
            tile.template AlignSteps<kGroups>(datapath_, sums);
          } else {
            tile.template AlignSteps<kLongStep / kGroupSize>(datapath_, sums);
          }
        });
    // The tiles read a NaN scale as a finite number. Only the row's norm shows the NaN, so it is
    // spread here to every output that uses the row.
    constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
    for (int64_t r = 0; r < rows; ++r) {
      if (std::isnan(tiles.a_sizes().norm_squared[r]))
        std::fill_n(block.sums + r * block.stride, columns, kNan);
    }
    for (int64_t c = 0; c < columns; ++c) {
      if (!std::isnan(tiles.b_sizes().norm_squared[c])) continue;
      for (int64_t r = 0; r < rows; ++r) block.sums[r * block.stride + c] = kNan;
    }
  }

  Datapath datapath_;
};

Kernel* NewFp4Kernel(const Datapath& datapath) {
  if (datapath.a.format == kMxfp4 && datapath.b.format == kMxfp4) return new Fp4Kernel<1>(datapath);
  return new Fp4Kernel<kDuos>(datapath);
}
#else
Kernel* NewFp4Kernel(const Datapath& /*datapath*/) { return nullptr; }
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
  if (!exact && (datapath.algorithm != Algorithm::kG || datapath.result_bits != 23)) return nullptr;
  if (datapath.step != kUsualStep && datapath.step != kLongStep) return nullptr;
  return std::unique_ptr<Kernel>(HWY_DYNAMIC_DISPATCH(NewFp4Kernel)(datapath));
}

}  // namespace fpemu::cpu
#endif
