// The kernel for algorithm T with an f32 accumulator, on any format: what most NVIDIA instructions
// do. T cuts each product toward zero, hence the name. A tile is a strip (up to 8 rows of A)
// against a panel (one row of B in each lane); cut_tile-inl.h explains the method.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/cut/cut_kernel.cc"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>

#include "cpu/cut/cut_tile-inl.h"
#include "fpemu/formats/float_environment.h"

HWY_BEFORE_NAMESPACE();
namespace fpemu::cpu::HWY_NAMESPACE {
namespace {

#if FPEMU_HAS_SIMD

// Not inlined, so that no arithmetic moves across the change of rounding mode around it.
template <bool Ordinary>
HWY_NOINLINE void RunTile(const Datapath& datapath, const CutStrip& a, const CutPanel& b, int count,
                          float* sums, int64_t stride) {
  CutTile<Ordinary>(datapath, a, b).Run(count, sums, stride);
}

class CutKernel : public Kernel {
 public:
  CutKernel(const Datapath& datapath, const Path& path)
      : datapath_(datapath), path_(path), decoders_(datapath) {}

  void Accumulate(const Block& block, Scratch& scratch) const override {
    const int64_t rows = block.a.rows.count;
    GiveUpTinySums(block);
    auto* strips = scratch.Get<CutStrip>(1, RoundUp(rows, kLanes) / kStripRows);
    CutPanel& panel = *scratch.Get<CutPanel>(2, 1);
    CutPacker a(datapath_, block.a, decoders_.For(*block.a.operand));
    CutPacker b(datapath_, block.b, decoders_.For(*block.b.operand));
    ForEachChunk(block, datapath_, path_, kCutChunk, [&](std::span<const int64_t> elements) {
      a.Select(elements);
      b.Select(elements);
      for (int64_t r = 0; r < rows; r += kLanes) a.Pack(r, strips + r / kStripRows);
      for (int64_t c = 0; c < block.b.rows.count; c += kLanes) {
        b.Pack(c, panel);
        const FloatEnvironment environment(FE_TOWARDZERO);
        for (int64_t r = 0; r < rows; r += kStripRows) {
          const CutStrip& strip = strips[r / kStripRows];
          float* sums = block.sums + r * block.stride + c;
          if (r + kStripRows < rows) {
            for (int i = 0; i < kStripRows; ++i)
              hwy::Prefetch(sums + (kStripRows + i) * block.stride);
            for (int k = 0; k < kCutChunk; k += 64 / kStripRows)
              hwy::Prefetch((&strip)[1].exponents[k]);
          }
          (strip.ordinary && panel.ordinary ? RunTile<true>
                                            : RunTile<false>)(datapath_, strip, panel,
                                                              static_cast<int>(elements.size()),
                                                              sums, block.stride);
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

Kernel* NewCutKernel(const Datapath& datapath, const Path& path) {
  return new CutKernel(datapath, path);
}
#else
Kernel* NewCutKernel(const Datapath& /*datapath*/, const Path& /*path*/) { return nullptr; }
#endif

}  // namespace
}  // namespace fpemu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fpemu::cpu {

HWY_EXPORT(NewCutKernel);

std::unique_ptr<Kernel> MakeCutKernel(const Datapath& datapath, const Path& path) {
  const bool covered = datapath.algorithm == Algorithm::kT && datapath.accumulator == kF32 &&
                       datapath.step >= 4 && 32 % datapath.step == 0 && datapath.grid_bits <= 25;
  if (!covered) return nullptr;
  return std::unique_ptr<Kernel>(HWY_DYNAMIC_DISPATCH(NewCutKernel)(datapath, path));
}

}  // namespace fpemu::cpu
#endif
