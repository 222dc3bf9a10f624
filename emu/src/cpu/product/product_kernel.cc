// An ordinary matrix product: in f32 for the unit `fp32`, and in doubles for `exact`.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/product/product_kernel.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <numeric>
#include <type_traits>

#include "cpu/certify.h"
#include "cpu/packing/float_pack.h"
#include "cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fpemu::cpu::HWY_NAMESPACE {
namespace {

#if FPEMU_HAS_SIMD

constexpr int kChunk = 256;
constexpr int kPanelSize = kChunk * kLanes;
constexpr int kTileRows = kLanes == 16 ? 8 : 4;

// A tile of outputs is two vectors wide. A panel is kLanes rows of an operand, so that makes two
// panels of floats, or one of doubles.
template <typename T>
constexpr int kTilePanels = std::is_same_v<T, float> ? 2 : 1;

// The unit `fp32` is one chain of fused multiply-adds, so floats continue from `totals`. Doubles
// start each chunk from zero: a product then goes through fewer roundings, which tightens Certify's
// error bound.
template <typename T>
HWY_NOINLINE void AddProducts(const T* a, const T* b, int count, T* totals, int64_t stride) {
  constexpr bool kChains = std::is_same_v<T, float>;
  constexpr int kWidth = kChains ? kLanes : kLanes / 2;
  const hn::ScalableTag<T> d;
  hn::Vec<hn::ScalableTag<T>> sums[kTileRows][2];
#pragma GCC unroll 16
  for (int i = 0; i < 2 * kTileRows; ++i) {
    sums[i / 2][i % 2] = kChains ? Load(d, totals + i / 2 * stride + i % 2 * kWidth) : Zero(d);
  }
  for (int k = 0; k < count * kLanes; k += kLanes) {
#pragma GCC unroll 16
    for (int i = 0; i < 2 * kTileRows; ++i) {
      const auto x = Set(d, a[k + i / 2]);
      const auto y = Load(d, b + k + i % 2 * (kChains ? kPanelSize : kWidth));
      if constexpr (kChains) {
        sums[i / 2][i % 2] = Fused(x, y, sums[i / 2][i % 2]);
      } else {
        sums[i / 2][i % 2] = MulAdd(x, y, sums[i / 2][i % 2]);
      }
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < 2 * kTileRows; ++i) {
    T* total = totals + i / 2 * stride + i % 2 * kWidth;
    Store(kChains ? sums[i / 2][i % 2] : sums[i / 2][i % 2] + Load(d, total), d, total);
  }
}

// Packs one side, and for doubles keeps what Certify needs.
class Panels {
 public:
  Panels(const Side& side, const Decoder& decoder)
      : packer_(side, decoder),
        norm_squared_(RoundUp(side.rows.count, kColumnMultiple)),
        quantum_(norm_squared_.size(), kNoQuantum) {}

  void Select(std::span<const int64_t> elements) {
    packer_.Select(elements);
    count_ = static_cast<int>(elements.size());
  }

  void Pack(int64_t first_row, float* panel) { packer_.Pack(first_row, kLanes, panel, tags_); }

  void Pack(int64_t first_row, double* panel) {
    Pack(first_row, values_);
    Ints quantum = LoadU(kI32, &quantum_[first_row]);
    for (int i = 0; i < count_ * kLanes; i += kLanes) quantum = Min(quantum, Load(kI32, tags_ + i));
    StoreU(quantum, kI32, &quantum_[first_row]);
    for (int half = 0; half < 2; ++half) {
      double* total = &norm_squared_[first_row + half * kLanes / 2];
      Doubles squares = LoadU(kDouble, total);
      for (int i = 0; i < count_ * kLanes; i += kLanes) {
        const Doubles wide = Widen(Load(kFloat, values_ + i), half);
        Store(wide, kDouble, panel + i + half * kLanes / 2);
        squares = MulAdd(wide, wide, squares);
      }
      StoreU(squares, kDouble, total);
    }
  }

  RowSizes sizes() const { return {norm_squared_.data(), quantum_.data()}; }

 private:
  HWY_ALIGN float values_[kPanelSize];
  HWY_ALIGN int32_t tags_[kPanelSize];
  FloatPacker packer_;
  std::vector<double> norm_squared_;
  std::vector<int32_t> quantum_;
  int count_ = 0;
};

template <typename T>
class ProductKernel : public Kernel {
 public:
  explicit ProductKernel(const Datapath& datapath) : decoders_(datapath) {}

  void Accumulate(const Block& block, Scratch& scratch) const override {
    const int64_t rows = block.a.rows.count;
    const int64_t size = RoundUp(rows, kTileRows) * block.stride;
    T* totals = scratch.Get<T>(0, size);
    std::copy_n(block.sums, size, totals);
    T* a_panels = scratch.Get<T>(1, RoundUp(rows, kLanes) * kChunk);
    T* b_panels = scratch.Get<T>(2, kTilePanels<T> * kPanelSize);
    Panels a(block.a, decoders_.For(*block.a.operand));
    Panels b(block.b, decoders_.For(*block.b.operand));
    std::vector<int64_t> elements;
    int64_t roundings = kChunk;
    for (const Range& chunk : Chunks(block, kChunk)) {
      ++roundings;
      elements.resize(chunk.count);
      std::iota(elements.begin(), elements.end(), chunk.first);
      a.Select(elements);
      b.Select(elements);
      for (int64_t r = 0; r < rows; r += kLanes) a.Pack(r, a_panels + r * kChunk);
      for (int64_t c = 0; c < block.b.rows.count; c += kTilePanels<T> * kLanes) {
        for (int p = 0; p < kTilePanels<T>; ++p) b.Pack(c + p * kLanes, b_panels + p * kPanelSize);
        for (int64_t r = 0; r < rows; r += kTileRows) {
          AddProducts(a_panels + r / kLanes * kPanelSize + r % kLanes, b_panels,
                      static_cast<int>(elements.size()), totals + r * block.stride + c,
                      block.stride);
        }
      }
    }
    if constexpr (std::is_same_v<T, float>) {
      std::copy_n(totals, size, block.sums);
    } else {
      Certify(block, totals, a.sizes(), b.sizes(), roundings);
    }
  }

 private:
  Decoders decoders_;
};

Kernel* NewProductKernel(const Datapath& datapath) {
  if (datapath.algorithm == Algorithm::kFp32) return new ProductKernel<float>(datapath);
  return new ProductKernel<double>(datapath);
}
#else
Kernel* NewProductKernel(const Datapath& /*datapath*/) { return nullptr; }
#endif

}  // namespace
}  // namespace fpemu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fpemu::cpu {

HWY_EXPORT(NewProductKernel);

std::unique_ptr<Kernel> MakeProductKernel(const Datapath& datapath, const Path& /*path*/) {
  const bool plain =
      datapath.algorithm == Algorithm::kExact || datapath.algorithm == Algorithm::kFp32;
  if (!plain || datapath.accumulator != kF32) return nullptr;
  return std::unique_ptr<Kernel>(HWY_DYNAMIC_DISPATCH(NewProductKernel)(datapath));
}

}  // namespace fpemu::cpu
#endif
