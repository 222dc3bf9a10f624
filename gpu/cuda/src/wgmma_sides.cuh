// The ways in which B reaches wgmma. A stage is four instructions, each with its Prepare and its
// Multiply. The main loop takes kPhases stages at a time, so `phase` is known at compile time.
#pragma once

#include "hopper.cuh"
#include "rows.cuh"
#include "tiles.cuh"

namespace fpemu::cuda {

inline constexpr int kDepth = 64;  // of a stage: one row is the 128 bytes that the swizzle spans
inline constexpr int kRowBytes = 2 * kDepth;
inline constexpr int kGroupRows = 64;
inline constexpr int kMathWarps = 8;

__device__ inline uint64_t Swizzled(uint32_t address) {
  return Describe(address, 8 * kRowBytes, true);
}

// B in 16 bits, copied into the stage behind A.
template <bool Transposed>
struct SharedSide {
  static constexpr int kBytes = kWgmmaTileN * kRowBytes;
  static constexpr int kPhases = 1;
  static constexpr bool kStepwise = false;
  static constexpr bool kTransposed = Transposed;

  struct Queue {};

  __device__ SharedSide(const Product&, const Tile&, int, int, Queue&) {}
  template <int I>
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

// B in FP4, widened in registers while the tensor cores work. Each thread copies its own pieces
// some turns early into a queue in shared memory, so they need neither registers nor barriers
// meanwhile.
template <typename Reader>
class RegisterSide {
 public:
  static constexpr int kBytes = 0;
  static constexpr int kPhases = 2;  // one turn of a quad's four pieces
  static constexpr bool kStepwise = false;
  static constexpr int kTurns = 4;

  struct Queue {
    uint4 codes[kTurns][2][32 * kMathWarps];
    uint32_t scales[kTurns][2][32 * kMathWarps];  // the aligned words that hold them
  };

  __device__ RegisterSide(const Product& p, const Tile& warp_tile, int way, int ways, Queue& queue)
      : rows_(p.b),
        queue_(queue),
        pieces_(CeilDiv(p.k, Reader::kWidth) - threadIdx.x % 4),
        first_(4 * way),
        stride_(4 * ways) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      places_[h] = PlaceInB<Reader>(p, warp_tile.batch, warp_tile.n + threadIdx.x % 32 / 4, h,
                                    threadIdx.x % 32);
    }
#pragma unroll 1
    for (int turn = 0; turn < kTurns - 1; ++turn) Enqueue(turn, first_ + turn * stride_);
    Dequeue();
  }

  __device__ ~RegisterSide() { asm volatile("cp.async.wait_all;" ::: "memory"); }

  template <int I>
  __device__ void Prepare(int phase) {
    const int q = 4 * phase + I;
    uint32_t(&fragment)[4] = fragments_[phase][I];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (q == 0) scales_[h] = Reader::ScaleOf(now_[h]);
      const uint2 pairs = Reader::Widen(now_[h], scales_[h], q);
      fragment[h] = pairs.x;
      fragment[h + 2] = pairs.y;
    }
#pragma unroll
    for (uint32_t& pair : fragment) asm volatile("" : "+r"(pair));  // ready before the fence
    if (q == 7) Dequeue();
  }

  template <int I, int N>
  __device__ void Multiply(float (&d)[N], int phase, uint32_t, uint64_t a) const {
    Wgmma<2 * N>::template Bf16<true>(d, fragments_[phase][I], a);
  }

 private:
  // Copies `bytes` of Size bytes, and fills the rest with zeros.
  template <int Size>
  __device__ static void Copy(void* to, const uint8_t* from, int bytes) {
    if constexpr (Size == 16) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(to)),
                   "l"(from), "r"(bytes)
                   : "memory");
    } else {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(SharedAddress(to)),
                   "l"(from), "r"(bytes)
                   : "memory");
    }
  }

  __device__ static int Misalignment(const uint8_t* address) {
    return reinterpret_cast<uintptr_t>(address) % 4;
  }

  __device__ void Enqueue(unsigned slot, int first) {
    const bool inside = first < pieces_;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const auto [codes, scales] = Reader::Advance(rows_, places_[h], first);
      const int skipped = Misalignment(scales);
      Copy<16>(&queue_.codes[slot][h][threadIdx.x], codes, inside ? 16 : 0);
      Copy<4>(&queue_.scales[slot][h][threadIdx.x], scales - skipped,
              inside ? skipped + Reader::kScales : 0);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // Takes the pieces of the turn `first_`, and refills the slot of the turn before it.
  __device__ void Dequeue() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kTurns - 2) : "memory");
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int skipped = Misalignment(Reader::Advance(rows_, places_[h], first_).scales);
      now_[h] = {queue_.codes[slot_][h][threadIdx.x],
                 queue_.scales[slot_][h][threadIdx.x] >> (8 * skipped)};
    }
    Enqueue((slot_ + kTurns - 1) % kTurns, first_ + (kTurns - 1) * stride_);
    slot_ = (slot_ + 1) % kTurns;
    first_ += stride_;
  }

  const Rows& rows_;
  Queue& queue_;
  int pieces_;
  int first_;
  int stride_;
  unsigned slot_ = 0;
  typename Reader::Place places_[2];  // of the halves of a fragment
  typename Reader::Piece now_[2];
  Scale scales_[2];
  uint32_t fragments_[kPhases][4][4];  // a stage's stay untouched while the next are made
};

}  // namespace fpemu::cuda
