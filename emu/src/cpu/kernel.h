// What the CPU engine asks of a SIMD kernel. The kernels share these words:
//   block    the rectangle of outputs that one call of a kernel computes
//   tile     the part of a block that an inner loop works on: a few vectors of outputs
//   chunk    the stretch of K that is packed at one time
//   panel    a chunk of as many operand rows as a vector has 32-bit lanes, one row in each lane
//   factor   an element times its scale
//   step     the products that the hardware adds to the accumulator C at once (step.h)
//   lead     the largest exponent among a step's terms. A product counts with its nominal
//            exponent, the sum of its factors' exponents: 1.5 * 1.5 has 0, although it exceeds 2
//   grid     the multiples of 2^(lead - F), where F is Datapath::grid_bits
//   cut      to round toward zero
//   quantum  a power of two that divides every value of a row or a tile
#pragma once

#include <hwy/aligned_allocator.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "fpemu/emu/engine.h"

namespace fpemu::cpu {

// So that kernels need no edge cases, a block's rows and columns are padded to these multiples. The
// tile sizes of every SIMD target divide them.
inline constexpr int64_t kRowMultiple = 16;
inline constexpr int64_t kColumnMultiple = 32;

constexpr int64_t RoundUp(int64_t size, int64_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

// Some rows of one operand.
struct Side {
  const Operand* operand = nullptr;
  int64_t batch = 0;
  Range rows;
};

// The work of one accumulator of the path (path.h), for a block of outputs. Output (r, c) is
// sums[r * stride + c], from row r of `a` and row c of `b`. Every algorithm is symmetric in its
// operands, so the engine may pass the problem's B as `a`.
struct Block {
  Side a;
  Side b;
  std::vector<Range> slices;  // of K
  bool from_zero = true;      // all of `sums` is +0
  float* sums = nullptr;      // padded; aligned for any vector
  int64_t stride = 0;
  // Only for the kernel of MakeWideKernel, which marks here what it cannot prove. Its NaNs are
  // real.
  uint8_t* doubts = nullptr;
};

// The block's slices in pieces of at most `length`.
inline std::vector<Range> Chunks(const Block& block, int64_t length) {
  std::vector<Range> chunks;
  for (const Range& slice : block.slices) {
    for (int64_t k = slice.first; k < slice.end(); k += length)
      chunks.push_back({k, std::min(length, slice.end() - k)});
  }
  return chunks;
}

// One thread's working memory, kept from block to block.
class Scratch {
 public:
  // Room for `count` values with no particular contents, in the buffer of that number.
  template <typename T>
  T* Get(size_t buffer, size_t count) {
    if (buffers_.size() <= buffer) buffers_.resize(buffer + 1);
    auto& [bytes, size] = buffers_[buffer];
    if (size < count * sizeof(T)) {
      size = count * sizeof(T);
      bytes = hwy::AllocateAligned<uint8_t>(size);
      if (!bytes) throw std::bad_alloc();
    }
    return reinterpret_cast<T*>(bytes.get());
  }

 private:
  std::vector<std::pair<hwy::AlignedFreeUniquePtr<uint8_t[]>, size_t>> buffers_;
};

class Kernel {
 public:
  virtual ~Kernel() = default;

  // Adds the products of the block's slices to block.sums, which holds the starting accumulators.
  // Where a kernel cannot prove that it has the reference's bits, it writes NaN, and the caller
  // computes that output in a slower way (doubts.h).
  virtual void Accumulate(const Block& block, Scratch& scratch) const = 0;

  // The most rows that a block should have. A taller block reuses each packed panel of B more
  // often, but needs more of the cache.
  virtual int64_t most_rows() const { return 256; }
};

// Each returns null if its kernel does not cover the datapath, or the processor has no SIMD.
std::unique_ptr<Kernel> MakeFp4Kernel(const Datapath& datapath, const Path& path);
std::unique_ptr<Kernel> MakeCutKernel(const Datapath& datapath, const Path& path);
std::unique_ptr<Kernel> MakeAlignedKernel(const Datapath& datapath, const Path& path);
std::unique_ptr<Kernel> MakeProductKernel(const Datapath& datapath, const Path& path);

// The first of those kernels that covers the datapath, or null.
inline std::unique_ptr<Kernel> MakeKernel(const Datapath& datapath, const Path& path) {
  for (const auto make : {MakeFp4Kernel, MakeCutKernel, MakeAlignedKernel, MakeProductKernel}) {
    if (std::unique_ptr<Kernel> kernel = make(datapath, path)) return kernel;
  }
  return nullptr;
}

// A slower kernel for blocks of which that one gives up much. Null if there is none.
std::unique_ptr<Kernel> MakeWideKernel(const Datapath& datapath, const Path& path);

// EpilogueInputs for a line of outputs. Each array is padded and aligned like a block's rows.
struct EpilogueLine {
  const float* sum;
  const float* sum2;
  const float* alpha1;
  const float* alpha2;
  const float* alpha;
  const float* bias;
};

// Applies Finish (epilogue.h) to `count` outputs. The alphas must already be rounded to
// epilogue.alpha, and `codes` must be padded like the arrays of `line`.
void FinishLine(const Epilogue& epilogue, const EpilogueLine& line, int64_t count, uint32_t* codes);

// Applies Promotion::Add to `count` totals that share A's scale. No array needs padding.
void PromoteLine(const Promotion& promotion, const float* partials, float scale_a,
                 const float* scales_b, int64_t count, float* totals);

}  // namespace fpemu::cpu
