// The units that align single products: algorithms T, H, R and R8, on any format.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/aligned_kernel.cc"
#include <hwy/foreach_target.h>

#include <algorithm>

#include "cpu/aligned_step-inl.h"
#include "fpemu/formats/float_environment.h"

HWY_BEFORE_NAMESPACE();
namespace fpemu::cpu::HWY_NAMESPACE {
namespace {

#if FPEMU_HAS_SIMD

using AnyTile = AlignedTile<false>;
using OrdinaryTile = AlignedTile<true>;

// Not inlined, so that no arithmetic moves across the change of rounding mode around it.
template <typename Tile, void (Tile::*TakeStep)(int, int, Floats*)>
HWY_NOINLINE void RunTile(const Datapath& unit, const FloatPanel& a, int first_lane,
                          const FloatPanel* b, int count, float* sums, int64_t stride) {
  Tile tile(unit, a, first_lane, b);
  const auto at = [&](int v) { return sums + v / 2 * stride + v % 2 * kLanes; };
  Floats c[kVectors];
  for (int v = 0; v < kVectors; ++v) c[v] = Load(kFloat, at(v));
  for (int k = 0; k < count; k += unit.step) (tile.*TakeStep)(k, unit.step, c);
  for (int v = 0; v < kVectors; ++v)
    Store(tile.Proven(v, Load(kFloat, at(v)), c[v]), kFloat, at(v));
}

// Whether, in every step, twice the sum of the significands and C's own 2 are at most 2^(31 - F).
bool LeavesRoom(const Datapath& unit, const FloatPanel& panel, int count) {
  const int room = (1 << (30 - unit.grid_bits)) - 1 - unit.step;  // for the fractions
  if (room >= unit.step || room < 0) return room > 0;
  Ints largest = Zero(kI32);
  for (int k = 0; k < count; k += unit.step) {
    Ints fractions = Zero(kI32);
    for (int i = k; i < k + unit.step; ++i)
      fractions =
          fractions + And(BitCast(kI32, Load(kFloat, panel.values[i])), Set(kI32, 0x7FFFFF));
    largest = Max(largest, fractions);
  }
  return AllFalse(kI32, largest > Set(kI32, room << 23));
}

void Pack(const FloatPacker& packer, int64_t first_row, int count, FloatPanel& panel) {
  HWY_ALIGN int32_t tags[kChunk * kLanes];
  packer.Pack(first_row, kLanes, &panel.values[0][0], tags);
  Ints strays = Zero(kI32);
  for (int k = 0; k < count; k += 4) {
    const auto tag = [&](int i) HWY_ATTR { return Load(kI32, tags + (k + i) * kLanes); };
    Store(JoinHalves(tag(0), tag(1)), kI32, panel.tags[k / 2]);
    Store(JoinHalves(tag(2), tag(3)), kI32, panel.tags[k / 2 + 1]);
    Ints bytes = Zero(kI32);
#pragma GCC unroll 4
    for (int i = 3; i >= 0; --i) {
      const auto zero = tag(i) == Set(kI32, kZeroTag);
      const Ints exponent = tag(i) - Set(kI32, kExponentBias);
      const Ints kept = Min(Max(exponent, Set(kI32, kLowestOrdinary)), Set(kI32, kHighestOrdinary));
      strays = Or(strays, IfThenZeroElse(zero, Xor(exponent, kept)));
      bytes = Or(hn::ShiftLeft<8>(bytes),
                 IfThenElse(zero, Set(kI32, 0x80), And(kept, Set(kI32, 0xFF))));
    }
    Store(bytes, kI32, panel.exponents[k / 4]);
  }
  panel.ordinary = AllTrue(kI32, strays == Zero(kI32));
}

class AlignedKernel : public Kernel {
 public:
  AlignedKernel(const Datapath& unit, const Path& path)
      : unit_(unit), path_(path), decoders_(unit) {
    if (unit.algorithm == Algorithm::kH) {
      run_tile_ = RunTile<AnyTile, &AnyTile::HalvedStep>;
    } else if (unit.algorithm != Algorithm::kT) {
      run_tile_ = RunTile<AnyTile, &AnyTile::RoundedStep>;
    } else if (unit.accumulator == kF16) {
      run_tile_ = RunTile<AnyTile, &AnyTile::WideStep>;
    } else {
      run_tile_ = RunTile<AnyTile, &AnyTile::CutStep>;
      run_ordinary_ = RunTile<OrdinaryTile, &OrdinaryTile::CutStep>;
      rounding_ = FE_TOWARDZERO;
    }
  }

  void Accumulate(const Block& block, Scratch& scratch) const override {
    const int64_t rows = block.a.rows.count;
    if (!block.from_zero) {
      std::replace_if(
          block.sums, block.sums + rows * block.stride,
          [](float c) { return c != 0 && std::abs(c) < PowerOfTwo(kLowestLead); },
          std::numeric_limits<float>::quiet_NaN());
    }
    auto* a_panels = scratch.Get<FloatPanel>(1, RoundUp(rows, kLanes) / kLanes);
    auto* b_panels = scratch.Get<FloatPanel>(2, kTilePanels);
    FloatPacker a(block.a, decoders_.For(*block.a.operand));
    FloatPacker b(block.b, decoders_.For(*block.b.operand));
    std::vector<int64_t> elements;
    for (const Range& slice : block.slices) {
      const int64_t positions = RoundUp(path_.Positions(slice.count), unit_.step);
      for (int64_t first = 0; first < positions; first += kChunk) {
        const auto count = static_cast<int>(std::min<int64_t>(kChunk, positions - first));
        elements.clear();
        for (int i = 0; i < count; ++i) {
          const int64_t k = Source(first + i, slice.count);
          elements.push_back(k < slice.count ? slice.first + k : -1);
        }
        a.Select(elements);
        b.Select(elements);
        for (int64_t r = 0; r < rows; r += kLanes) {
          FloatPanel& panel = a_panels[r / kLanes];
          Pack(a, r, count, panel);
          panel.leaves_room = LeavesRoom(unit_, panel, count);
        }
        for (int64_t c = 0; c < block.b.rows.count; c += kTilePanels * kLanes) {
          for (int p = 0; p < kTilePanels; ++p) Pack(b, c + p * kLanes, count, b_panels[p]);
          const FloatEnvironment environment(rounding_);
          for (int64_t r = 0; r < rows; r += kTileRows) {
            const FloatPanel& panel = a_panels[r / kLanes];
            const bool ordinary = run_ordinary_ != nullptr && panel.ordinary &&
                                  b_panels[0].ordinary && b_panels[1].ordinary;
            (ordinary ? run_ordinary_ : run_tile_)(unit_, panel, static_cast<int>(r % kLanes),
                                                   b_panels, count,
                                                   block.sums + r * block.stride + c, block.stride);
          }
        }
      }
    }
  }

  int64_t most_rows() const override { return 512; }

 private:
  // Which element of a slice goes at `position` of the panels.
  int64_t Source(int64_t position, int64_t length) const {
    const int half = unit_.step / 2;
    const int64_t start = position - position % unit_.step;
    const int64_t i = position % half;
    const int64_t second = position / half % 2;
    if (unit_.algorithm == Algorithm::kH) return start + i / 2 * 4 + i % 2 + 2 * second;
    if (unit_.algorithm == Algorithm::kR8) return start + 2 * i + second;
    return path_.Source(position, length);
  }

  Datapath unit_;
  Path path_;
  Decoders decoders_;
  decltype(&RunTile<AnyTile, &AnyTile::CutStep>) run_tile_;
  decltype(run_tile_) run_ordinary_ = nullptr;
  int rounding_ = FE_TONEAREST;
};

Kernel* NewAlignedKernel(const Datapath& unit, const Path& path) {
  return new AlignedKernel(unit, path);
}
#else
Kernel* NewAlignedKernel(const Datapath& /*unit*/, const Path& /*path*/) { return nullptr; }
#endif

}  // namespace
}  // namespace fpemu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fpemu::cpu {

HWY_EXPORT(NewAlignedKernel);

std::unique_ptr<Kernel> MakeAlignedKernel(const Datapath& datapath, const Path& path) {
  using enum Algorithm;
  if (datapath.algorithm == kExact || datapath.algorithm == kFp32 || datapath.algorithm == kG ||
      datapath.step % 4 != 0)
    return nullptr;
  return std::unique_ptr<Kernel>(HWY_DYNAMIC_DISPATCH(NewAlignedKernel)(datapath, path));
}

}  // namespace fpemu::cpu
#endif
