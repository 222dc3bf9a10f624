// The loop that all the engine's kernels on tensor cores share. A block makes 64 x 64
// outputs, and each of its four warps 16 of those rows. The kernels differ in their `Method`:
//
//   Method(job, lane, wanted)
//   kBlocks                   how many blocks share a multiprocessor, which limits the registers
//   kTakesUnproven            it computes only the sums that an earlier kernel has left
//   kWgmma                    it reads the stages with wgmma
//   hopeless                  a bit for each of the lane's outputs that the method cannot prove
//   Begin(segment)            starts an accumulator
//   Add(stage, index)         adds the products of kStageBytes of each row
//   End(segment, partials)    yields the accumulator's sums; it may raise bits of `hopeless`
#pragma once

#include "engine/jobs.h"
#include "hopper.cuh"
#include "tiles.cuh"

namespace fpemu::cuda {

inline constexpr int kTileThreads = 128;
inline constexpr int kLaneOutputs = 32;
inline constexpr int kTileStages = 4;
inline constexpr int kOperandBytes = kTileSide * kStageBytes;  // in a stage

// Where a lane's outputs are. They come in 8 fragments of four: (m, n), (m, n + 1), (m + 8, n) and
// (m + 8, n + 1), with n rising by 8 from one fragment to the next.
struct Lane {
  int batch;
  int m;
  int n;

  __device__ int Row(int i) const { return m + i / 2 % 2 * 8; }
  __device__ int Column(int i) const { return n + i / 4 * 8 + i % 2; }
  // Rows of the wide operands. An output beyond the matrix's edge repeats one at the edge.
  __device__ int64_t LineOfA(const SumsJob& job, int i) const {
    return int64_t{batch} * job.m + min(Row(i), job.m - 1);
  }
  __device__ int64_t LineOfB(const SumsJob& job, int i) const {
    return int64_t{batch} * job.n + min(Column(i), job.n - 1);
  }
  __device__ float Acc(const SumsJob& job, int i) const {
    const Strided<const float>& acc = job.acc;
    return acc.data == nullptr
               ? 0
               : acc.data[acc.Offset(batch, min(Row(i), job.m - 1), min(Column(i), job.n - 1))];
  }
};

// The accumulator that a segment starts from. A promotion adds `acc` to its total instead.
__device__ inline bool StartsFromAcc(const SumsJob& job, int segment) {
  return job.acc.data != nullptr && segment == 0 && job.promotion.block == 0;
}

// One stage in shared memory. Its pieces of 16 bytes are swizzled as wgmma expects, which also
// keeps ldmatrix free of bank conflicts.
struct Stage {
  uint32_t a;
  uint32_t b;

  __device__ static uint32_t Place(int row, int piece) {
    return row * kStageBytes + (piece ^ row % 8) * 16;
  }

  // For mma.sync: positions 16j to 16j + 15 of the warp's rows...
  __device__ uint4 OfA(int j) const {
    return Matrices(a +
                    Place(threadIdx.x / 32 * 16 + threadIdx.x % 16, 2 * j + threadIdx.x / 16 % 2));
  }
  // ...and positions 32h to 32h + 31 of a fragment's columns.
  __device__ uint4 OfB(int fragment, int h) const {
    return Matrices(b + Place(8 * fragment + threadIdx.x % 8, 4 * h + threadIdx.x / 8 % 4));
  }

  // Calls use(fragment, multiply) for each fragment. multiply(c, j) adds to c the products at the
  // positions 16j to 16j + 15.
  template <bool Bf16, typename Use>
  __device__ void ForEachFragment(Use use) const {
    const uint4 rows[] = {OfA(0), OfA(1), OfA(2), OfA(3)};
#pragma unroll
    for (int f = 0; f < kLaneOutputs / 4; ++f) {
      const uint4 columns[] = {OfB(f, 0), OfB(f, 1)};
      use(f, [&](float4& c, int j) {
        const uint4& both = columns[j / 2];
        Mma<Bf16>(c, {rows[j].x, rows[j].z}, {rows[j].y, rows[j].w},
                  j % 2 == 0 ? uint2{both.x, both.y} : uint2{both.z, both.w});
      });
    }
  }

 private:
  __device__ static uint4 Matrices(uint32_t row) {
    uint4 pairs;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs.x), "=r"(pairs.y), "=r"(pairs.z), "=r"(pairs.w)
                 : "r"(row)
                 : "memory");
    return pairs;
  }
};

__device__ inline float Part(const float4& four, int i) {
  return i == 0 ? four.x : i == 1 ? four.y : i == 2 ? four.z : four.w;
}

// A segment's float scales for a lane's rows and columns. They are loaded before the segment is
// summed.
struct LaneScales {
  float rows[2];
  float2 columns[kLaneOutputs / 4];

  __device__ void Load(const TileJob& job, const Lane& lane, int segment) {
    const int64_t block = int64_t{lane.batch} * job.order.segments + segment;
    const float* of_a = job.a.float_scales + block * InWholeTiles(job.m) + lane.m;
    const float* of_b = job.b.float_scales + block * InWholeTiles(job.n) + lane.n;
    rows[0] = __ldg(of_a);
    rows[1] = __ldg(of_a + 8);
#pragma unroll
    for (int f = 0; f < kLaneOutputs / 4; ++f)
      columns[f] = __ldg(reinterpret_cast<const float2*>(of_b + 8 * f));
  }
};

// Adds a segment's sums to the totals, as the path or the promotion does.
__device__ inline void JoinSegment(const TileJob& job, const LaneScales& scales, int segment,
                                   const float (&partials)[kLaneOutputs],
                                   float (&totals)[kLaneOutputs]) {
  const auto promote = [&](const Promotion& promotion) {
#pragma unroll
    for (int i = 0; i < kLaneOutputs; ++i) {
      const float2 columns = scales.columns[i / 4];
      totals[i] = promotion.Add(totals[i], partials[i], scales.rows[i / 2 % 2],
                                i % 2 == 0 ? columns.x : columns.y);
    }
  };
  if (job.promotion.block != 0 && job.promotion.order == ScaleOrder::kProduct &&
      job.promotion.fused) {
    promote({});  // the usual kind, as constants
  } else if (job.promotion.block != 0) {
    promote(job.promotion);
  } else if (IsF32(job.path.partial) && IsF32(job.path.total)) {
#pragma unroll
    for (int i = 0; i < kLaneOutputs; ++i)
      totals[i] = segment == 0 ? partials[i] : totals[i] + partials[i];
  } else {
#pragma unroll
    for (int i = 0; i < kLaneOutputs; ++i)
      totals[i] = Join(job.path, segment, totals[i], partials[i]);
  }
}

// Keeps a ring of stages full with cp.async. A thread copies one piece of every 16th row.
class StageRing {
 public:
  __device__ StageRing(const TileJob& job, const Tile& tile, uint8_t* memory)
      : memory_(SharedAddress(memory)),
        place_(memory_ + Stage::Place(threadIdx.x / 8, threadIdx.x % 8)),
        left_(job.stages * job.order.segments) {
    const auto source = [&](const WideOperand& from, int row, int rows) {
      return from.values + (int64_t{tile.batch} * rows + min(row, rows - 1)) * from.pitch +
             threadIdx.x % 8 * 16;
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sources_[i] = source(job.a, tile.m + threadIdx.x / 8 + 16 * i, job.m);
      sources_[i + 4] = source(job.b, tile.n + threadIdx.x / 8 + 16 * i, job.n);
    }
    for (int index = 0; index < kTileStages - 1; ++index) Request(index);
  }

  // All threads have finished with the stage before it.
  template <bool ForWgmma>
  __device__ Stage Take(unsigned index) {
    WaitForCopies<kTileStages - 2>();
    if constexpr (ForWgmma) FenceAsyncProxy();
    __syncthreads();
    Request(index + kTileStages - 1);
    return {memory_ + Slot(index), memory_ + Slot(index) + kOperandBytes};
  }

 private:
  __device__ static uint32_t Slot(unsigned index) {
    return index % kTileStages * 2 * kOperandBytes;
  }

  __device__ void Request(unsigned index) {
    if (left_-- > 0) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(place_ + Slot(index) +
                                                                       16 * i * kStageBytes),
                     "l"(sources_[i])
                     : "memory");
        sources_[i] += kStageBytes;
      }
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  uint32_t memory_;
  uint32_t place_;
  int left_;  // stages that have not been requested
  const uint8_t* sources_[8];
};

template <typename Method>
__global__ void __launch_bounds__(kTileThreads, Method::kBlocks)
    TileKernel(const __grid_constant__ TileJob job, const Tiling tiling) {
  extern __shared__ __align__(1024) uint8_t memory[];  // the period of the swizzle
  const Tile tile = tiling[blockIdx.x];
  const int thread = threadIdx.x;
  const Lane lane = {tile.batch, tile.m + thread / 32 * 16 + thread % 32 / 4,
                     tile.n + thread % 4 * 2};
  uint32_t* corner = reinterpret_cast<uint32_t*>(job.sums) +
                     (int64_t{lane.batch} * job.m + lane.m) * job.n + lane.n;
  const auto sum_at = [&](int i) -> uint32_t& {
    return corner[Lane{}.Row(i) * int64_t{job.n} + Lane{}.Column(i)];
  };
  uint32_t wanted = 0;
#pragma unroll
  for (int i = 0; i < kLaneOutputs; ++i) {
    if (lane.Row(i) < job.m && lane.Column(i) < job.n &&
        (!Method::kTakesUnproven || sum_at(i) == kUnproven))
      wanted |= 1U << i;
  }
  Method method(job, lane, wanted);
  float totals[kLaneOutputs] = {};
  if (job.promotion.block != 0 && job.acc.data != nullptr) {
#pragma unroll
    for (int i = 0; i < kLaneOutputs; ++i) totals[i] = lane.Acc(job, i);
  }
  if (__syncthreads_or((wanted & ~method.hopeless) != 0) != 0) {
    StageRing ring(job, tile, memory);
    const int stages = job.stages;
#pragma unroll 1
    for (int segment = 0; segment < job.order.segments; ++segment) {
      LaneScales scales;
      if (job.promotion.block != 0) scales.Load(job, lane, segment);
      method.Begin(segment);
#pragma unroll 1
      for (int index = segment * stages; index < (segment + 1) * stages; ++index)
        method.Add(ring.Take<Method::kWgmma>(index), index);
      float partials[kLaneOutputs];
      method.End(segment, partials);
      JoinSegment(job, scales, segment, partials, totals);
    }
  }
  // Or the compiler keeps all 32 addresses and conditions in registers through the loop.
  asm volatile("" : "+l"(corner), "+r"(wanted));
  if ((wanted & method.hopeless) != 0) *job.unproven = 1;
#pragma unroll
  for (int i = 0; i < kLaneOutputs; ++i) {
    if ((wanted >> i & 1) == 0) continue;
    sum_at(i) = (method.hopeless >> i & 1) != 0 ? kUnproven : __float_as_uint(Canonical(totals[i]));
  }
}

template <typename Method>
void LaunchTiles(const TileJob& job, cudaStream_t stream) {
  const Tiling tiling({job.batches, job.m, job.n}, kTileSide, kTileSide);
  constexpr int kBytes = kTileStages * 2 * kOperandBytes;
  Check(
      cudaFuncSetAttribute(TileKernel<Method>, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes),
      "reserving shared memory");
  TileKernel<Method><<<tiling.count, kTileThreads, kBytes, stream>>>(job, tiling);
  Check(cudaGetLastError(), "launching the emulation");
}

// What the methods share that leave the whole sum to one of the card's instructions.
struct NativeMethod {
  static constexpr int kBlocks = 3;
  static constexpr bool kTakesUnproven = false;
  static constexpr uint32_t hopeless = 0;

  __device__ NativeMethod(const TileJob& job, const Lane& lane, uint32_t /*wanted*/)
      : job(job), lane(lane) {}

  __device__ void Begin(int segment) {
#pragma unroll
    for (float& sum : sums) sum = 0;
    if (!StartsFromAcc(job, segment)) return;
#pragma unroll
    for (int i = 0; i < kLaneOutputs; ++i) sums[i] = lane.Acc(job, i);
  }

  __device__ void End(int /*segment*/, float (&partials)[kLaneOutputs]) const {
#pragma unroll
    for (int i = 0; i < kLaneOutputs; ++i) partials[i] = sums[i];
  }

  const TileJob& job;
  Lane lane;
  float sums[kLaneOutputs];
};

}  // namespace fpemu::cuda
