// The kernel for the algorithms that align each product to the step's largest exponent, where the
// faster cut_kernel.cc does not apply: T with an f16 accumulator, H, R, R8, W, X4 and X8. kernel.h
// defines tile, chunk and panel.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/aligned/aligned_kernel.cc"
#include <hwy/foreach_target.h>

#include "cpu/aligned/aligned_step-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fpemu::cpu::HWY_NAMESPACE {
namespace {

#if FPEMU_HAS_SIMD

template <void (AlignedTile::*TakeStep)(int, int, Floats*)>
void RunTile(const Datapath& datapath, const FloatPanel& a, int first_lane, const FloatPanel* b,
             int count, float* sums, int64_t stride) {
  AlignedTile tile(datapath, a, first_lane, b);
  const auto at = [&](int v) { return sums + v / 2 * stride + v % 2 * kLanes; };
  Floats c[kVectors];
  for (int v = 0; v < kVectors; ++v) c[v] = Load(kFloat, at(v));
  for (int k = 0; k < count; k += datapath.step) (tile.*TakeStep)(k, datapath.step, c);
  for (int v = 0; v < kVectors; ++v) Store(tile.Proven(v, c[v]), kFloat, at(v));
}

auto TileRunner(Algorithm algorithm) {
  using enum Algorithm;
  if (algorithm == kT) return &RunTile<&AlignedTile::WideStep>;
  if (algorithm == kH) return &RunTile<&AlignedTile::HalvedStep>;
  if (algorithm == kR || algorithm == kR8) return &RunTile<&AlignedTile::RoundedStep>;
  return &RunTile<&AlignedTile::FlooredStep>;
}

void Pack(const FloatPacker& packer, int64_t first_row, int count, FloatPanel& panel) {
  HWY_ALIGN int32_t tags[kChunk][kLanes];
  packer.Pack(first_row, kLanes, panel.values[0], tags[0]);
  for (int k = 0; k < count; k += 2)
    Store(JoinHalves(Load(kI32, tags[k]), Load(kI32, tags[k + 1])), kI32, panel.tags[k / 2]);
}

class AlignedKernel : public Kernel {
 public:
  AlignedKernel(const Datapath& datapath, const Path& path)
      : datapath_(datapath), path_(path), decoders_(datapath) {}

  void Accumulate(const Block& block, Scratch& scratch) const override {
    const int64_t rows = block.a.rows.count;
    const auto run_tile = TileRunner(datapath_.algorithm);
    GiveUpTinySums(block);
    auto* a_panels = scratch.Get<FloatPanel>(1, RoundUp(rows, kLanes) / kLanes);
    auto* b_panels = scratch.Get<FloatPanel>(2, kTilePanels);
    FloatPacker a(block.a, decoders_.For(*block.a.operand));
    FloatPacker b(block.b, decoders_.For(*block.b.operand));
    ForEachChunk(block, datapath_, path_, kChunk, [&](std::span<const int64_t> elements) {
      const auto count = static_cast<int>(elements.size());
      a.Select(elements);
      b.Select(elements);
      for (int64_t r = 0; r < rows; r += kLanes) Pack(a, r, count, a_panels[r / kLanes]);
      for (int64_t c = 0; c < block.b.rows.count; c += kTilePanels * kLanes) {
        for (int p = 0; p < kTilePanels; ++p) Pack(b, c + p * kLanes, count, b_panels[p]);
        for (int64_t r = 0; r < rows; r += kTileRows) {
          run_tile(datapath_, a_panels[r / kLanes], static_cast<int>(r % kLanes), b_panels, count,
                   block.sums + r * block.stride + c, block.stride);
        }
      }
    });
  }

  int64_t most_rows() const override { return 512; }

 private:
  Datapath datapath_;
  Path path_;
  Decoders decoders_;
};

Kernel* NewAlignedKernel(const Datapath& datapath, const Path& path) {
  return new AlignedKernel(datapath, path);
}
#else
Kernel* NewAlignedKernel(const Datapath& /*datapath*/, const Path& /*path*/) { return nullptr; }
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
