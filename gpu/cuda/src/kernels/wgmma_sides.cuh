// A side is one way for B to reach wgmma. A pipeline stage is four instructions. The main loop
// calls Prepare before it waits for the stage's data, Multiply for each instruction, and Refill
// while the instructions run. The loop takes kPhases stages at a time, so `phase` is known at
// compile time. rows.cuh defines pieces and turns.
#pragma once

#include "hopper.cuh"
#include "kernels/tensor_map.h"
#include "rows.cuh"
#include "tiles.cuh"

namespace fpemu::cuda {

inline constexpr int kRowBytes = 2 * kDepth;
inline constexpr int kGroupRows = 64;
inline constexpr int kMathWarps = 8;

__device__ inline uint64_t Swizzled(uint32_t address) {
  return Describe(address, 8 * kRowBytes, true);
}

// B in 16 bits, copied into the stage behind A.
template <bool Transposed>
struct SharedSide {
  static constexpr bool kFp4 = false;
  static constexpr int kBytes = kWgmmaTileN * kRowBytes;
  static constexpr int kPhases = 1;
  static constexpr bool kStepwise = false;
  static constexpr bool kTransposed = Transposed;

  struct Queue {};

  __device__ SharedSide(int, int, Queue&) {}
  __device__ void Start(const Product&, const Tile&) {}
  __device__ void Refill() {}
  __device__ void Prepare(int) {}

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

// The offsets of a warp's turns along K. With two ways the turns are 8 pieces apart. With one way
// they are 4 pieces apart, and two strides alternate, since a layout repeats only every 8 pieces.
class Walk {
 public:
  Walk() = default;
  __device__ Walk(const PieceAxis& axis, int ways)
      : stride_(ways == 1 ? axis.strides[2] : axis.strides[3]), both_(ways * axis.strides[3]) {}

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
template <typename Reader>
class RegisterSide {
 public:
  using Format = Reader;
  static constexpr bool kFp4 = true;
  static constexpr int kBytes = 0;
  static constexpr int kPhases = 2;  // one turn of a quad's four pieces
  static constexpr bool kStepwise = false;
  static constexpr int kTurns = 4;

  struct Queue {
    uint4 codes[kTurns][2][32 * kMathWarps];
    uint32_t scales[kTurns][2][32 * kMathWarps];  // the aligned words that hold them
  };

  __device__ RegisterSide(int way, int ways, Queue& queue)
      : queue_(queue), way_(way), ways_(ways) {}

  // Sets the first turns of a tile on their way.
  __device__ void Start(const Product& p, const Tile& warp_tile) {
    const int lane = threadIdx.x % 32;
    const int row = warp_tile.n + lane / 4;
    const auto place =
        Reader::Advance(p.b, Reader::At(p.b, warp_tile.batch, row, lane % 4), 4 * way_);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      places_[h] = PlaceInB<Reader>(p, place, h);
      const bool exists = row + RowOfB(p.out, h) < p.out.n;
      left_[h] = exists ? CeilDiv(p.k, Reader::kWidth) - 4 * way_ - lane % 4 : 0;
    }
    codes_ = Walk(p.b.codes.pieces, ways_);
    scales_ = Walk(p.b.scales.pieces, ways_);
    WaitForCopies<0>();  // of zeros, beyond the end of the last tile
#pragma unroll
    for (int turn = 0; turn < kTurns - 1; ++turn) Enqueue();
  }

  // Takes the pieces of the next turn, and refills the slot of the turn before it.
  __device__ void Refill() {
    WaitForCopies<kTurns - 2>();
    const unsigned slot = (slot_ + 1) % kTurns;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const uint32_t scales =
          __funnelshift_r(queue_.scales[slot][h][threadIdx.x], 0, 8 * low_bytes_[h]);
      now_[h] = {queue_.codes[slot][h][threadIdx.x], Reader::kScales == 1 ? scales & 0xFF : scales};
    }
    Enqueue();
  }

  __device__ void Prepare(int phase) {
    const bool moderate = Reader::IsModerate(now_[0]) & Reader::IsModerate(now_[1]);
    WithQuickest<Reader>(moderate, [&]<typename Quick>(Quick) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const Scale scale = Quick::ScaleOf(now_[h]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint2 pairs = Quick::Widen(now_[h], scale, 4 * phase + i);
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

 private:
  __device__ void Enqueue() {
    const RowStep step = {codes_.Next(), scales_.Next()};
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const auto [codes, scales] = Reader::Beside(places_[h], step);
      const auto address = reinterpret_cast<uintptr_t>(scales);
      Copy<16>(&queue_.codes[slot_][h][threadIdx.x], codes, left_[h] > 0);
      Copy<4>(&queue_.scales[slot_][h][threadIdx.x], reinterpret_cast<const void*>(address / 4 * 4),
              left_[h] > 0);
      low_bytes_[h] = Permute(low_bytes_[h], address, 0x0421);
      left_[h] -= 4 * ways_;
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    slot_ = (slot_ + 1) % kTurns;
  }

  Queue& queue_;
  int way_;
  int ways_;
  // Of the next turn to be copied, for the two halves of a fragment.
  unsigned slot_ = 0;
  Walk codes_;
  Walk scales_;
  typename Reader::Place places_[2] = {};
  int left_[2] = {};  // pieces
  // The low byte of the scales' address in each of the three turns under way, the oldest lowest.
  uint32_t low_bytes_[2] = {};
  typename Reader::Piece now_[2];
  uint32_t fragments_[kPhases][4][4];  // per phase: wgmma reads one while the next is made
};

}  // namespace fpemu::cuda
