// What the CPU engine asks of a SIMD kernel.
#pragma once

#include <hwy/aligned_allocator.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "fpemu/emu/engine.h"

namespace fpemu::cpu {

// Blocks are padded to whole tiles of every target, whose sizes divide these.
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

// The work of one accumulator of the path, for a block of outputs. Every algorithm is symmetric in
// its operands, so `a` is simply the one whose rows are the block's rows.
struct Block {
  Side a;
  Side b;
  std::vector<Range> slices;  // of K
  bool from_zero = true;      // all of `sums` is +0
  float* sums = nullptr;      // padded; aligned for any vector
  int64_t stride = 0;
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

  // Turns each of block.sums from the accumulator's first value into its last. Where a kernel
  // cannot prove that it has the reference's bits, it writes NaN, and the reference takes over.
  virtual void Accumulate(const Block& block, Scratch& scratch) const = 0;

  // In a block. More rows share the packing of B, but need more of the cache.
  virtual int64_t most_rows() const { return 256; }
};

// Each is null where it does not cover the datapath, or the processor has no vectors.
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

// EpilogueInputs for a line of outputs. Each array is padded and aligned like a block's rows.
struct EpilogueLine {
  const float* sum;
  const float* sum2;
  const float* alpha1;
  const float* alpha2;
  const float* alpha;
  const float* bias;
};

// Finish (epilogue.h) on `count` outputs, whose alphas are rounded already. `codes` is padded too.
void FinishLine(const Epilogue& epilogue, const EpilogueLine& line, int64_t count, uint32_t* codes);

}  // namespace fpemu::cpu
