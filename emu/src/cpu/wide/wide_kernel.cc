// The kernel for what the faster ones give up: infinite inputs, and exponents near or beyond the
// ends of f32. kernel.h defines tile, chunk and panel.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/wide/wide_kernel.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/aligning.h"
#include "cpu/certify.h"
#include "cpu/wide/wide_step-inl.h"
#include "fpemu/emu/row_reader.h"

HWY_BEFORE_NAMESPACE();
namespace fpemu::cpu::HWY_NAMESPACE {
namespace {

#if FPEMU_HAS_SIMD

class WidePacker {
 public:
  WidePacker(const Side& side, const Datapath& datapath, int64_t k)
      : side_(side),
        reader_(*side.operand, side.operand->format == datapath.a.format ? datapath.a : datapath.b,
                k) {}

  // `elements` are indices along K, or -1 for a zero. Rows past the side's last repeat that one.
  template <int Rows>
  void Pack(int64_t first_row, std::span<const int64_t> elements, WidePanel<Rows>& panel) {
    const int64_t end = std::ranges::max(elements) + 1;
    int64_t first = std::max<int64_t>(end - 1, 0);
    for (const int64_t k : elements) first = k < 0 ? first : std::min(first, k);
    factors_.resize(end - first);
    const int fraction_bits = reader_.reading().fraction_bits();
    for (int r = 0; r < Rows; ++r) {
      if (first_row + r < side_.rows.count) {
        reader_.Read(side_.batch, side_.rows.first + first_row + r, {first, end - first},
                     factors_.data());
      }
      for (size_t i = 0; i < elements.size(); ++i) {
        const Unpacked factor = elements[i] < 0 ? Unpacked{} : factors_[elements[i] - first];
        panel.values[i][r] = ValueOf(factor, fraction_bits);
        panel.powers[i][r] = factor.significand == 0 ? 0 : PowerOfTwo(factor.exponent);
      }
    }
  }

 private:
  const Side& side_;
  RowReader reader_;
  std::vector<Unpacked> factors_;
};

// Where a tile's outputs lie, as in Block. Only `exact` has `sizes`.
struct Totals {
  double* sums;
  double* sizes;
  int64_t stride;
};

template <void (WideTile::*TakeStep)(int, int, Doubles*) const>
void TakeSteps(const WideTile& tile, int step, int count, const Totals& totals) {
  Doubles c[kTileRows];
  for (int r = 0; r < kTileRows; ++r) c[r] = Load(kDouble, totals.sums + r * totals.stride);
  for (int k = 0; k < count; k += step) (tile.*TakeStep)(k, step, c);
  for (int r = 0; r < kTileRows; ++r) Store(c[r], kDouble, totals.sums + r * totals.stride);
}

void AddProducts(const WideTile& tile, int /*step*/, int count, const Totals& totals) {
  Doubles sums[kTileRows];
  Doubles sizes[kTileRows];
  for (int r = 0; r < kTileRows; ++r) {
    sums[r] = Load(kDouble, totals.sums + r * totals.stride);
    sizes[r] = Load(kDouble, totals.sizes + r * totals.stride);
  }
  tile.AddProducts(count, sums, sizes);
  for (int r = 0; r < kTileRows; ++r) {
    Store(sums[r], kDouble, totals.sums + r * totals.stride);
    Store(sizes[r], kDouble, totals.sizes + r * totals.stride);
  }
}

auto TileRunner(Algorithm algorithm) {
  using enum Algorithm;
  if (algorithm == kExact) return &AddProducts;
  if (algorithm == kT) return &TakeSteps<&WideTile::AlignedStep>;
  if (algorithm == kH) return &TakeSteps<&WideTile::HalvedStep>;
  if (algorithm == kR || algorithm == kR8) return &TakeSteps<&WideTile::RoundedStep>;
  return &TakeSteps<&WideTile::FlooredStep>;
}

class WideKernel : public Kernel {
 public:
  WideKernel(const Datapath& datapath, const Path& path) : datapath_(datapath), path_(path) {}

  void Accumulate(const Block& block, Scratch& scratch) const override {
    const int64_t rows = block.a.rows.count;
    const int64_t size = RoundUp(rows, kTileRows) * block.stride;
    auto* sums = scratch.Get<double>(0, 2 * size);
    double* sizes = sums + size;
    std::copy_n(block.sums, size, sums);
    std::transform(sums, sizes, sizes, [](double sum) { return std::abs(sum); });
    auto* a_panels = scratch.Get<WidePanel<kTileRows>>(1, RoundUp(rows, kTileRows) / kTileRows);
    auto& b_panel = *scratch.Get<WidePanel<kWidth>>(2, 1);
    const int64_t k = block.slices.back().end();
    WidePacker a(block.a, datapath_, k);
    WidePacker b(block.b, datapath_, k);
    const auto run_tile = TileRunner(datapath_.algorithm);
    ForEachChunk(block, datapath_, path_, kChunk, [&](std::span<const int64_t> elements) {
      for (int64_t r = 0; r < rows; r += kTileRows) a.Pack(r, elements, a_panels[r / kTileRows]);
      for (int64_t c = 0; c < block.b.rows.count; c += kWidth) {
        b.Pack(c, elements, b_panel);
        for (int64_t r = 0; r < rows; r += kTileRows) {
          const int64_t first = r * block.stride + c;
          run_tile({datapath_, a_panels[r / kTileRows], b_panel}, datapath_.step,
                   static_cast<int>(elements.size()), {sums + first, sizes + first, block.stride});
        }
      }
    });
    if (datapath_.algorithm == Algorithm::kExact) return CertifyBySizes(block, sums, sizes, k);
    std::copy_n(sums, size, block.sums);
  }

 private:
  Datapath datapath_;
  Path path_;
};

Kernel* NewWideKernel(const Datapath& datapath, const Path& path) {
  return new WideKernel(datapath, path);
}
#else
Kernel* NewWideKernel(const Datapath& /*datapath*/, const Path& /*path*/) { return nullptr; }
#endif

}  // namespace
}  // namespace fpemu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fpemu::cpu {

HWY_EXPORT(NewWideKernel);

std::unique_ptr<Kernel> MakeWideKernel(const Datapath& datapath, const Path& path) {
  using enum Algorithm;
  if (datapath.algorithm == kFp32) return MakeProductKernel(datapath, path);
  if (std::unique_ptr<Kernel> kernel = MakeFp4Kernel(datapath, path)) return kernel;
  if (datapath.algorithm == kG || (datapath.algorithm == kExact && datapath.accumulator != kF32))
    return nullptr;
  return std::unique_ptr<Kernel>(HWY_DYNAMIC_DISPATCH(NewWideKernel)(datapath, path));
}

}  // namespace fpemu::cpu
#endif
