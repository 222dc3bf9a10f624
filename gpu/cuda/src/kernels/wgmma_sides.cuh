// A side is one way for B to reach wgmma. A phase is four instructions, which take one box of A,
// and a turn is kPhases of them. The main loop calls Prepare before it waits for the phase's data,
// Multiply for each instruction, and Refill while the turn's last instructions run. It is unrolled
// over a turn, so `phase` is known at compile time. rows.cuh defines pieces.
#pragma once

#include "hopper.cuh"
#include "kernels/tensor_map.h"
#include "rows.cuh"
#include "tiles.cuh"

namespace fpemu::cuda {

inline constexpr int kRowBytes = 2 * kDepth;
inline constexpr int kGroupRows = 64;

__device__ inline uint64_t Swizzled(uint32_t address) {
  return Describe(address, 8 * kRowBytes, true);
}

// B in 16 bits, copied into the stage behind A.
template <bool Transposed>
struct SharedSide {
  static constexpr bool kFp4 = false;
  static constexpr int kMathWarps = 8;
  static constexpr bool kPaired = false;
  static constexpr int kMostBlocks = 1;  // of a cluster
  static constexpr int kBytes = kWgmmaTileN * kRowBytes;
  static constexpr int kPhases = 1;
  static constexpr bool kStepwise = false;
  static constexpr bool kTransposed = Transposed;

  struct Queue {};

  __device__ SharedSide(int, int, Queue&) {}
  __device__ void Start(const Product&, const Tile&) {}
  __device__ void Refill() {}
  __device__ void Prepare(int) {}
  __device__ bool SawNan(int) const { return false; }

  template <int I, int N>
  __device__ void Multiply(float (&d)[N], int, uint32_t b, uint64_t a) const {
    Wgmma<2 * N>::template F16<Transposed>(d, Swizzled(b + I * (Transposed ? 16 * kRowBytes : 32)),
                                           a);
  }
};

struct StepwiseSide : SharedSide<false> {
  static constexpr bool kStepwise = true;
  using SharedSide::SharedSide;

  template <int I, int N>
  __device__ void Multiply(float (&d)[N], int, uint32_t b, uint64_t a) const {
    Wgmma<2 * N>::template Bf16<I != 0>(d, Swizzled(b + 32 * I), a);
  }
};

// The offsets of the turns `way`, `way` + `ways` and so on, from the first of them. A turn is 4
// pieces and a layout repeats only every 8, so two strides alternate.
class Walk {
 public:
  Walk() = default;
  __device__ Walk(const PieceAxis& axis, int way, int ways)
      : stride_(axis.Offset(4 * (way + ways)) - axis.Offset(4 * way)),
        both_(ways * axis.strides[3]) {}

  __device__ uint32_t Next() {
    const uint32_t offset = offset_;
    offset_ += stride_;
    stride_ = both_ - stride_;
    return offset;
  }

 private:
  uint32_t offset_ = 0;
  uint32_t stride_ = 0;
  uint32_t both_ = 0;
};

// B in FP4, widened in registers while the tensor cores work. Each thread copies its own pieces
// some turns early into a queue in shared memory, so they need neither registers nor barriers
// meanwhile.
template <typename Reader, int TileN, int MostWays>
class RegisterSide {
 public:
  using Format = Reader;
  static constexpr bool kFp4 = true;
  static constexpr bool kPaired = TileN == kGroupRows;
  static constexpr int kMathWarps = kPaired ? 8 : TileN / 16;
  static constexpr int kMostBlocks = kPaired ? 1 : MostWays;
  static constexpr int kBytes = 0;
  static constexpr int kPhases = 2;  // one turn of a quad's four pieces
  static constexpr bool kStepwise = false;
  static constexpr int kTurns = 4;

  struct Slot {
    uint4 codes[2][32 * kMathWarps];
    uint8_t scales[2][32 * kMathWarps][4];  // the aligned words that hold them
  };
  struct Queue {
    Slot slots[kTurns];
  };

  __device__ RegisterSide(int way, int ways, Queue& queue)
      : queue_(queue), way_(way), ways_(ways) {}

  // Sets the first turns of a tile on their way.
  __device__ void Start(const Product& p, const Tile& warp_tile) {
    const int lane = threadIdx.x % 32;
    const int row = warp_tile.n + lane / 4;
    const auto place =
        Reader::Advance(p.b, Reader::At(p.b, warp_tile.batch, row, lane % 4), 4 * way_);
    codes_ = Walk(p.b.codes.pieces, way_, ways_);
    scales_ = Walk(p.b.scales.pieces, way_, ways_);
    taken_ = scales_;
    first_piece_ = 4 * way_;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      places_[h] = PlaceInB<Reader>(p, place, h);
      const bool exists = row + RowOfB(p.out, h) < p.out.n;
      bytes_[h] = reinterpret_cast<uintptr_t>(places_[h].scales) % 4;
      if (kSteadyBytes) places_[h].scales -= bytes_[h];
      ends_[h] = exists ? CeilDiv(p.k, Reader::kWidth) - lane % 4 : 0;
      largest_scales_[h] = 0;
    }
    WaitForCopies<0>();  // of zeros, beyond the end of the last tile
#pragma unroll 1
    for (int turn = 0; turn < kTurns - 1; ++turn) Enqueue();
  }

  // Takes the pieces of the next turn, and refills the slot of the turn before it.
  __device__ void Refill() {
    WaitForCopies<kTurns - 2>();
    const Slot& slot = queue_.slots[(slot_ + 1) % kTurns];
    const uint32_t offset = taken_.Next();
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const uint32_t byte = kSteadyBytes ? bytes_[h] : (bytes_[h] + offset) % 4;
      now_[h].codes = slot.codes[h][threadIdx.x];
      asm volatile("ld.shared.u%2 %0, [%1];"
                   : "=r"(now_[h].scales)
                   : "r"(SharedAddress(slot.scales[h][threadIdx.x]) + byte),
                     "n"(8 * Reader::kScales)
                   : "memory");
    }
    Enqueue();
  }

  __device__ void Prepare(int phase) {
    const bool moderate = Reader::IsModerate(now_[0]) & Reader::IsModerate(now_[1]);
    WithQuickest<Reader>(moderate, [&]<typename Quick>(Quick) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        if (Reader::kE8m0 || phase == 0) scales_now_[h] = ScaleOf<Quick>(h);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int q = 4 * phase + i;
          const uint2 pairs = Quick::Scaled(CrossedTiny(now_[h].codes, q), scales_now_[h], q);
          fragments_[phase][i][h] = pairs.x;
          fragments_[phase][i][h + 2] = pairs.y;
        }
      }
    });
#pragma unroll
    for (auto& fragment : fragments_[phase]) {
#pragma unroll
      for (uint32_t& pair : fragment) asm volatile("" : "+r"(pair));  // ready before the fence
    }
  }

  template <int I, int N>
  __device__ void Multiply(float (&d)[N], int phase, uint32_t, uint64_t a) const {
    Wgmma<2 * N>::template Bf16<true>(d, fragments_[phase][I], a);
  }

  // Whether the row of that half of the fragment had a NaN scale that was read as a number. All its
  // sums are then NaN. The whole warp must ask.
  __device__ bool SawNan(int h) const {
    if (Reader::kE8m0) return false;
    const uint32_t nans = (largest_scales_[h] + Twice(0x10)) & Twice(0x800);
    return (__ballot_sync(~0U, nans != 0) >> (threadIdx.x % 32 / 4 * 4) & 15) != 0;
  }

 private:
  // Whether a lane's scales lie at the same place in their word in every turn. WgmmaFp4 checks it.
  static constexpr bool kSteadyBytes = Reader::kScales == 2;

  // Reader::Tiny in fewer instructions, but as the pairs of elements (0, 2) and (1, 3). The order
  // within one wgmma changes no bit. Each byte of codes becomes 16 bits, in which its high code
  // lies where bf16 wants it, and its low code 4 bits below.
  __device__ static uint2 CrossedTiny(const uint4& codes, int q) {
    const uint32_t word = Word(codes, q / 2);
    uint32_t high_bytes;  // those of `word`, with bit 6 in place of bit 0
    asm("lop3.b32 %0, %1, %2, 0x01010101, 0xD8;" : "=r"(high_bytes) : "r"(word), "r"(word >> 6));
    const uint32_t both = Permute(word << 2, high_bytes, q % 2 == 0 ? 0x5140 : 0x7362);
    return {both << 4 & Twice(0x81C0), both & Twice(0x81C0)};
  }

  // Reader::ScaleOf, except that it only notes a NaN of ue4m3.
  template <typename Quick>
  __device__ Scale ScaleOf(int h) {
    if constexpr (Reader::kE8m0) return Quick::ScaleOf(now_[h]);
    const uint32_t placed = Permute(now_[h].scales, 0, 0x4140) << 4 & Twice(0x7F0);
    largest_scales_[h] = __vmaxu2(largest_scales_[h], placed);
    return Reader::FromPlaced(placed);
  }

  __device__ void Enqueue() {
    const uint32_t codes = codes_.Next();
    const uint32_t scales = scales_.Next();
    Slot& slot = queue_.slots[slot_];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      auto word = reinterpret_cast<uintptr_t>(places_[h].scales + scales);
      if (!kSteadyBytes) word -= word % 4;
      const bool inside = first_piece_ < ends_[h];
      Copy<16>(&slot.codes[h][threadIdx.x], places_[h].codes + codes, inside);
      Copy<4>(slot.scales[h][threadIdx.x], reinterpret_cast<const void*>(word), inside);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    first_piece_ += 4 * ways_;
    slot_ = (slot_ + 1) % kTurns;
  }

  Queue& queue_;
  int way_;
  int ways_;
  // For the two halves of a fragment.
  typename Reader::Place places_[2] = {};  // in the first turn
  uint32_t bytes_[2] = {};                 // of the first scales in their word
  int ends_[2] = {};                       // of first_piece_
  uint32_t largest_scales_[2] = {};
  // Of the next turn to be copied.
  unsigned slot_ = 0;
  int first_piece_ = 0;
  Walk codes_;
  Walk scales_;
  Walk taken_;  // the scales of the next turn to be taken
  typename Reader::Piece now_[2];
  Scale scales_now_[2];
  uint32_t fragments_[kPhases][4][4];  // per phase: wgmma reads one while the next is made
};

}  // namespace fpemu::cuda
