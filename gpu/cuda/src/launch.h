// What the .cu files offer to the host code. All of it goes into the stream without waiting.
#pragma once

#include <cstdint>

#include "fpemu/emu/path.h"
#include "runtime.h"
#include "views.h"

namespace fpemu::cuda {

// Copies a region into row-major order, with zeros to the end of each row. `pitch` is in bytes, and
// a multiple of 16.
void Repack(const Region& from, uint8_t* to, int64_t pitch, cudaStream_t stream);

// ---- Production kernels

enum class Operands : uint8_t { kNvfp4, kMxfp4, kBf16ByMxfp4, kF16 };

// How a kernel chooses an MXFP4 scale: it adds `carry` to the bits of the block's largest bf16
// magnitude, and the scale byte is the sum's exponent field minus 2.
struct ScaleRule {
  uint32_t carry = 0;
  uint32_t top = 255;  // where a finite magnitude carries into the exponent of infinity
};

struct RowStep {
  int64_t codes = 0;
  int64_t scales = 0;
};

// The instructions are 16 x 8, and the kernels swap the operands: B, the large operand in
// inference, takes the side of 16 rows, and A the side of 8. A small M is then padded only to 8,
// and B goes from its loads straight into registers.
struct Product {
  Operands operands = Operands::kNvfp4;
  int k = 0;
  ScaleRule rule;
  // A lane reads one row of B for each half of each of its fragments. To reach row i from row 0,
  // add steps[bit] for each set bit of i: row 5 is at steps[0] + steps[2]. In a dual GEMM, steps[0]
  // leads from the gate's matrix to `up`, which has the same layout. Gemv sets steps of its own.
  RowStep steps[3];
  Rows b;
  Rows a;
  Output out;
};

// The consecutive elements that a lane holds, which is the path's k_width.
constexpr int LaneWidth(Operands operands) { return operands == Operands::kF16 ? 8 : 32; }

// NVFP4 with M or N of 1, summed exactly. `ways` warps, at most kGemvWarps, share a row.
inline constexpr int kGemvWarps = 4;
inline constexpr int kGemvRows = 16;  // of a warp
inline constexpr int kGemvMaxK = 1 << 20;
void Gemv(Product product, int ways, cudaStream_t stream);

// The outputs of one warp of the mma.sync kernel.
struct WarpTile {
  int m = 0;
  int n = 0;

  // The warps' partial sums must fit in shared memory, and their operands in registers.
  constexpr int MaxWarps() const { return m * n <= 256 ? 16 : m * n <= 1024 ? 8 : 4; }
  constexpr bool operator==(const WarpTile&) const = default;
};
inline constexpr WarpTile kSmallTile = {16, 16};
inline constexpr WarpTile kWideTile = {16, 32};  // only for NVFP4
inline constexpr WarpTile kLargeTile = {32, 64};
// Quantizing A takes more time and registers than widening it, so that kernel has its own tiles.
inline constexpr WarpTile kQuantizingTiles[] = {{8, 32}, {16, 32}, {16, 64}};

// `ways` warps take turns along K, four pieces at a time. A piece is LaneWidth elements.
void MmaGemm(const Product& product, WarpTile tile, int ways, cudaStream_t stream);

// A batch of matrices of 16-bit numbers whose rows are contiguous, aligned to 16 bytes.
struct Dense {
  const void* data = nullptr;
  int64_t row_stride = 0;
  int64_t batch_stride = 0;
};

// Hopper only. With f16, a block makes tile_m x kWgmmaTileN outputs.
inline constexpr int kWgmmaTileN = 128;
inline constexpr int kWgmmaF16Tiles[] = {64, 128, 192, 256};

// The outputs of a block with FP4. It has a warpgroup for each 64 columns, and the `ways` blocks of
// a cluster take turns along K. A paired tile has two warpgroups that take those turns, and no
// cluster.
struct Fp4Tile {
  int m;
  int n;
  int most_ways;

  constexpr bool paired() const { return n == 64; }
  constexpr int fewest_ways() const { return paired() ? 2 : 1; }
};
inline constexpr Fp4Tile kWgmmaFp4Tiles[] = {
    {64, 64, 2}, {128, 64, 2}, {128, 128, 3}, {128, 192, 2}, {256, 128, 2}};
// The launch is cooperative.
void WgmmaFp4(const Product& product, int tile_m, int tile_n, int ways, Scratch& scratch);
// How many clusters of that many blocks the current device runs at once.
int WgmmaClusters(int blocks);
// With `b_transposed`, B is K x N.
void WgmmaF16(const Dense& a, const Dense& b, bool b_transposed, int k, const Output& out,
              int tile_m, cudaStream_t stream);
// In bf16: each 64 products are summed from zero, and added to the total with rounding toward zero.
void WgmmaStepwise(const Dense& a, const Dense& b, int k, const Output& out, cudaStream_t stream);

// ---- The self-test

// Single instructions for a square of outputs. A row of either operand has 32 bytes.
struct ProbeTile {
  static constexpr int kSide = 64;

  uint32_t a[kSide][8];
  uint32_t b[kSide][8];
  uint32_t c[kSide][kSide];  // one code each; replaced by the result
  uint32_t sfa[kSide];       // each row's 1, 2 or 4 block scales, from the lowest byte on
  uint32_t sfb[kSide];
};

enum class ProbeForm : uint8_t {
  kF16Depth8,  // not wgmma
  kF16,
  kF16ToF16,
  kBf16,
  kTf32,
  kE4M3,
  kE4M3ToF16,
  kE5M2,
  kE5M2ToF16,
  kMixed,  // e4m3 by e5m2
  kMixedToF16,
  kNvfp4,  // from here on with block scales
  kMxfp4,
  kMxfp8E4M3,
  kMxfp8E5M2,
  kMxfp8ByMxfp4,
};

void ProbeMma(ProbeForm form, ProbeTile* tiles, int count);
void ProbeWgmma(ProbeForm form, ProbeTile* tiles, int count);
void ProbeScaledMma(ProbeForm form, ProbeTile* tiles, int count);
void ProbeTcgen05(ProbeForm form, ProbeTile* tiles, int count);

}  // namespace fpemu::cuda
