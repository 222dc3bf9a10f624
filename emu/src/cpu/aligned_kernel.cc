// The units that align single products: algorithms T, H, R and R8, on any format.
#include "cpu/targets.h"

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

using StepFunction = void (AlignedTile::*)(int, int, Floats*);

// Not inlined, so that no arithmetic moves across the change of rounding mode around it.
template <StepFunction TakeStep>
HWY_NOINLINE void RunTile(const Datapath& unit, const FloatPanel& a, int first_lane,
                          const FloatPanel* b, int count, float* sums, int64_t stride) {
  AlignedTile tile(unit, a, first_lane, b);
  Floats c[kVectors];
  for (int v = 0; v < kVectors; ++v) c[v] = Load(kFloat, sums + v / 2 * stride + v % 2 * kLanes);
  for (int k = 0; k < count; k += unit.step) (tile.*TakeStep)(k, unit.step, c);
  for (int v = 0; v < kVectors; ++v)
    Store(tile.Proven(v, c[v]), kFloat, sums + v / 2 * stride + v % 2 * kLanes);
}

void Pack(const FloatPacker& packer, int64_t first_row, int count, FloatPanel& panel) {
  HWY_ALIGN int32_t tags[kChunk * kLanes];
  packer.Pack(first_row, kLanes, &panel.values[0][0], tags);
  for (int k = 0; k < count; k += 2) {
    const Ints even = And(Load(kI32, tags + k * kLanes), Set(kI32, 0xFFFF));
    Store(Or(even, hn::ShiftLeft<16>(Load(kI32, tags + (k + 1) * kLanes))), kI32,
          panel.tags[k / 2]);
  }
}

class AlignedKernel : public Kernel {
 public:
  AlignedKernel(const Datapath& unit, const Path& path)
      : unit_(unit), path_(path), decoders_(unit) {
    if (unit.algorithm == Algorithm::kH) {
      run_tile_ = RunTile<&AlignedTile::HalvedStep>;
    } else if (unit.algorithm != Algorithm::kT) {
      run_tile_ = RunTile<&AlignedTile::RoundedStep>;
    } else if (unit.accumulator == kF16) {
      run_tile_ = RunTile<&AlignedTile::WideStep>;
    } else {
      run_tile_ = RunTile<&AlignedTile::CutStep>;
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
        for (int64_t r = 0; r < rows; r += kLanes) Pack(a, r, count, a_panels[r / kLanes]);
        for (int64_t c = 0; c < block.b.rows.count; c += kTilePanels * kLanes) {
          for (int p = 0; p < kTilePanels; ++p) Pack(b, c + p * kLanes, count, b_panels[p]);
          const FloatEnvironment environment(rounding_);
          for (int64_t r = 0; r < rows; r += kTileRows) {
            run_tile_(unit_, a_panels[r / kLanes], static_cast<int>(r % kLanes), b_panels, count,
                      block.sums + r * block.stride + c, block.stride);
          }
        }
      }
    }
  }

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
  decltype(&RunTile<&AlignedTile::CutStep>) run_tile_;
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
  if (datapath.algorithm == kExact || datapath.algorithm == kFp32 || datapath.algorithm == kG)
    return nullptr;
  return std::unique_ptr<Kernel>(HWY_DYNAMIC_DISPATCH(NewAlignedKernel)(datapath, path));
}

}  // namespace fpemu::cpu
#endif
