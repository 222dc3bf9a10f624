// What the engine's .cu files offer to its host code. All of it goes into the stream without
// waiting.
#pragma once

#include "fpemu/emu/promotion.h"
#include "fpemu/emu/resident.h"
#include "runtime.h"
#include "views.h"

namespace fpemu::cuda {

// One product, without its epilogue. Every kernel below writes its f32 sums in row-major order.
struct SumsJob {
  Datapath datapath;
  Path path;
  Promotion promotion;
  int batches = 1;
  int m = 0;
  int n = 0;
  int k = 0;
  Strided<const float> acc;
  // By batch, row and block. Null unless there is a promotion, and the operand has scales.
  Strided<const float> float_scales[2];
  int scale_blocks[2] = {1, 1};

  float* sums = nullptr;
  // A kernel that cannot prove a sum writes kUnproven in its place, and sets *unproven. The next
  // kernel then computes only those.
  int* unproven = nullptr;
  bool only_unproven = false;  // for ScalarSums

  constexpr float FloatScale(int operand, int batch, int row, int element) const {
    const Strided<const float>& from = float_scales[operand];
    return from.data == nullptr
               ? 1
               : from.data[from.Offset(batch, row, element / scale_blocks[operand])];
  }
};

inline constexpr uint32_t kUnproven = 0xFFFFFFFF;  // a NaN that no sum has: see Canonical

constexpr float Canonical(float sum) {
  return (std::bit_cast<uint32_t>(sum) & 0x7FFFFFFF) <= 0x7F800000
             ? sum
             : std::bit_cast<float>(0x7FFFFFFF);
}

// Dot (dot.h), one output a thread.
void ScalarSums(const SumsJob& job, const RawOperand& a, const RawOperand& b, Scratch& scratch);

// Finish (epilogue.h) on row-major sums. `sums2` is the dual GEMM's second product.
void FinishSums(const float* sums, const float* sums2, const Strided<const float> (&scales)[2],
                const Output& out, cudaStream_t stream);

// ---- Tensor cores

// The tile kernels walk straight along K, so the operands are first copied into the order of the
// path. A segment holds what one accumulator sums, filled up with zeros, which change no sum. With
// k_slice = 48, k_ways = 2 and K = 144, the segments are 0-47, 96-143 and 48-95.
struct Order {
  Path path;
  int k = 0;
  int length = 0;  // of a slice
  int segments = 1;
  int step = 0;            // each so many elements of a slice...
  int step_positions = 0;  // ...take so many positions
  int slice_positions = 0;
  int segment_positions = 0;

  constexpr int positions() const { return segments * segment_positions; }
};

inline constexpr int kStageBytes = 128;  // of each row, in one turn of the main loop

enum class Storage : uint8_t { kBf16, kF16, kBytes };

// What the proofs need to know of a row. They pass over NaNs and infinities, which tensor cores
// carry into the sums as every unit does.
struct RowSize {
  float norm = 0;     // bounds the Euclidean norm, and 2^(nominal exponent) of each element
  float quantum = 0;  // a power of two that divides every element
  // Spreads are norms in quanta. By Cauchy and Schwarz, the product of two rows' spreads bounds
  // every partial sum, counted in the product of the quanta.
  float spread = 0;
  float step_spread = 0;  // for FP4: the largest of any 64 positions
  bool has_nan = false;
  bool has_infinity = false;
  bool is_rounded = false;  // the storage has not kept every element

  // Whether f32 holds every product and every sum with such a row as a normal number.
  constexpr bool is_moderate() const {
    return !is_rounded && quantum >= 0x1p-41F && norm < 0x1p55F;
  }
};

// Of all the rows of an operand. They are infinite if some row is not moderate.
struct LargestSpreads {
  float row = 0;
  float step = 0;
};

// An operand in the order of a path, with its scales multiplied in.
struct WideOperand {
  Storage storage = Storage::kBf16;
  uint32_t pitch = 0;  // in bytes
  const uint8_t* values = nullptr;
  // Each of these may be null.
  RowSize* sizes = nullptr;
  LargestSpreads* largest = nullptr;
  // For each 16 positions: the scale's exponent << 23, and a bit for each non-zero element.
  uint32_t* groups = nullptr;
  // For a promotion: by batch, segment and row, with the rows filled up to whole tiles.
  float* float_scales = nullptr;
};

inline constexpr int kTileSide = 64;
constexpr int64_t InWholeTiles(int rows) { return int64_t{CeilDiv(rows, kTileSide)} * kTileSide; }

// Fills what `to` has, for operand 0 (A) or 1 (B). `values` is null where the operand is read in
// place.
void Widen(const SumsJob& job, int operand, const RawOperand& from, const Order& order,
           const WideOperand& to, uint8_t* values, cudaStream_t stream);

struct TileJob : SumsJob {
  Order order;
  WideOperand a;
  WideOperand b;
  int stages = 0;  // of a segment
  // For ProvenSums. Where two rows' spreads multiply to less than this, alignment cuts nothing.
  float most_spread = 0;
  bool cuts = false;  // each step's sum is then cut to f32; else the whole sum is rounded once
};

// The card's own instruction: mma.sync on 16 bits, or wgmma on FP8.
void NativeSums(const TileJob& job, cudaStream_t stream);
void NativeFp8Sums(const TileJob& job, cudaStream_t stream);
// True sums in doubles. Tensor cores for 16 bits can sum the groups of FP4, which is quicker.
void ProvenSums(const TileJob& job, bool in_groups, cudaStream_t stream);
// Algorithm G in full, with steps of 64, for the sums that ProvenSums has left.
void AlignedSums(const TileJob& job, cudaStream_t stream);

// ---- Comparing

// Outputs are numbered as in a Window, and a block of threads takes a chunk of them.
inline constexpr int kChunk = 4096;

struct Compared {
  Output out;                       // what the kernel wrote
  const float* emulated = nullptr;  // row-major, before the cast
};

struct ChunkGrades {
  GradeSums sums;
  double worst = -1;  // the Badness of the worst inexact output
};

// `ulps` starts as zeros, and is left without the distance 0. `inexact` is an OutputSet of whole
// chunks.
void GradeChunks(const Compared& compared, ChunkGrades* chunks, UlpCounts* ulps, uint32_t* inexact,
                 cudaStream_t stream);
// Writes kWorstKept outputs for each chunk.
void FindWorst(const Compared& compared, const std::array<int, kWorstKept>& chunks, int count,
               Survey::Output* worst, cudaStream_t stream);

struct ChunkMisses {
  unsigned count = 0;
  unsigned first = ~0U;
};

void FindMisses(const Compared& compared, ChunkMisses* chunks, cudaStream_t stream);

// The strands, and their `to`, are on the device.
void GatherStrands(const Strand* strands, int count, cudaStream_t stream);

}  // namespace fpemu::cuda
