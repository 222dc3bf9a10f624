// The loop that all the engine's kernels on tensor cores share. A block makes 64 or 128 rows of 64
// outputs, and each of its warps 16 of those rows. The kernels differ in their `Method`:
//
//   Method(job, lane)
//   hopeless                  a bit for each of the lane's outputs that the method cannot prove
//   Begin(segment)            starts an accumulator
//   Add(stage, index)         adds the products of kStageBytes of each row
//   End(segment, partials)    yields the accumulator's sums; it may raise bits of `hopeless`
#pragma once

#include "engine/jobs.h"
#include "hopper.cuh"
#include "tiles.cuh"

namespace fpemu::cuda {

inline constexpr int kTileColumns = 64;
inline constexpr int kLaneOutputs = 32;
inline constexpr int kTileStages = 4;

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

__device__ __noinline__ inline float JoinNarrow(const Path& path, int segment, float total,
                                                float partial) {
  return Join(path, segment, total, partial);
}

// Adds a segment's sums to the totals, as the path or the promotion does.
__device__ inline void JoinSegment(const TileJob& job, const Lane& lane, int segment,
                                   const float (&partials)[kLaneOutputs],
                                   float (&totals)[kLaneOutputs]) {
  if (job.promotion.block != 0) {
    const int first = segment * job.order.length;
    const auto scale_of_a = [&](int i) {
      return job.FloatScale(0, lane.batch, min(lane.Row(i), job.m - 1), first);
    };
    const float of_a[] = {scale_of_a(0), scale_of_a(2)};
#pragma unroll
    for (int i = 0; i < kLaneOutputs; ++i) {
      if (i % 4 >= 2) continue;
      const float of_b = job.FloatScale(1, lane.batch, min(lane.Column(i), job.n - 1), first);
      totals[i] = job.promotion.Add(totals[i], partials[i], of_a[0], of_b);
      totals[i + 2] = job.promotion.Add(totals[i + 2], partials[i + 2], of_a[1], of_b);
    }
  } else if (IsF32(job.path.partial) && IsF32(job.path.total)) {
#pragma unroll
    for (int i = 0; i < kLaneOutputs; ++i)
      totals[i] = segment == 0 ? partials[i] : totals[i] + partials[i];
  } else {
#pragma unroll
    for (int i = 0; i < kLaneOutputs; ++i)
      totals[i] = JoinNarrow(job.path, segment, totals[i], partials[i]);
  }
}

// Keeps a ring of stages full with cp.async.
class StageRing {
 public:
  __device__ StageRing(const TileJob& job, const Tile& tile, uint8_t* memory)
      : job_(job), tile_(tile), memory_(memory), rows_(blockDim.x / 2) {
    for (int index = 0; index < kTileStages - 1; ++index) Request(index);
  }

  // All threads have finished with the stage before it.
  template <bool ForWgmma>
  __device__ Stage Take(int index) const {
    WaitForCopies<kTileStages - 2>();
    if constexpr (ForWgmma) FenceAsyncProxy();
    __syncthreads();
    Request(index + kTileStages - 1);
    const uint32_t a = SharedAddress(Slot(index));
    return {a, a + rows_ * kStageBytes};
  }

 private:
  __device__ uint8_t* Slot(int index) const {
    return memory_ + index % kTileStages * (rows_ + kTileColumns) * kStageBytes;
  }

  __device__ void Request(int index) const {
    if (index < job_.a.pitch / kStageBytes) {
      RequestRows(job_.a, index, tile_.m, rows_, job_.m, Slot(index));
      RequestRows(job_.b, index, tile_.n, kTileColumns, job_.n, Slot(index) + rows_ * kStageBytes);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  __device__ void RequestRows(const WideOperand& from, int index, int first, int count, int all,
                              uint8_t* to) const {
    const int piece = threadIdx.x % 8;
    const uint8_t* start = from.values + int64_t{tile_.batch} * all * from.pitch +
                           (int64_t{index} * kStageBytes + 16 * piece);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = threadIdx.x / 8 + i * (blockDim.x / 8);
      const uint32_t line = min(first + row, all - 1);
      if (row < count)
        Copy<16>(to + Stage::Place(row, piece), start + uint64_t{line} * from.pitch, true);
    }
  }

  const TileJob& job_;
  Tile tile_;
  uint8_t* memory_;
  int rows_;
};

template <typename Method>
__global__ void __launch_bounds__(256)
    TileKernel(const __grid_constant__ TileJob job, const Tiling tiling) {
  extern __shared__ __align__(1024) uint8_t memory[];  // the period of the swizzle
  const Tile tile = tiling[blockIdx.x];
  const int thread = threadIdx.x;
  const Lane lane = {tile.batch, tile.m + thread / 32 * 16 + thread % 32 / 4,
                     tile.n + thread % 4 * 2};
  const auto sum_at = [&](int i) -> uint32_t& {
    return reinterpret_cast<uint32_t*>(
        job.sums)[(int64_t{lane.batch} * job.m + lane.Row(i)) * job.n + lane.Column(i)];
  };
  uint32_t wanted = 0;
#pragma unroll 1
  for (int i = 0; i < kLaneOutputs; ++i) {
    if (lane.Row(i) < job.m && lane.Column(i) < job.n &&
        (!job.only_unproven || sum_at(i) == kUnproven))
      wanted |= 1U << i;
  }
  Method method(job, lane, wanted);
  float totals[kLaneOutputs] = {};
  if (job.promotion.block != 0 && job.acc.data != nullptr) {
#pragma unroll
    for (int i = 0; i < kLaneOutputs; ++i) totals[i] = lane.Acc(job, i);
  }
  if (__syncthreads_or((wanted & ~method.hopeless) != 0) != 0) {
    const StageRing ring(job, tile, memory);
    const int stages = job.a.pitch / kStageBytes / job.order.segments;
#pragma unroll 1
    for (int segment = 0; segment < job.order.segments; ++segment) {
      method.Begin(segment);
#pragma unroll 1
      for (int index = segment * stages; index < (segment + 1) * stages; ++index)
        method.Add(ring.Take<Method::kWgmma>(index), index);
      float partials[kLaneOutputs];
      method.End(segment, partials);
      JoinSegment(job, lane, segment, partials, totals);
    }
  }
  if ((wanted & method.hopeless) != 0) *job.unproven = 1;
#pragma unroll
  for (int i = 0; i < kLaneOutputs; ++i) {
    if ((wanted >> i & 1) == 0) continue;
    sum_at(i) = (method.hopeless >> i & 1) != 0 ? kUnproven : __float_as_uint(Canonical(totals[i]));
  }
}

template <typename Method>
void LaunchTiles(const TileJob& job, cudaStream_t stream) {
  // The taller tile reads less, but a small product needs the shorter one to fill the card.
  const Output shape = {job.batches, job.m, job.n};
  const bool tall =
      job.m > 64 && Tiling(shape, 128, kTileColumns).count >= 2 * CurrentCard().multiprocessors;
  const int rows = tall ? 128 : 64;
  const Tiling tiling(shape, rows, kTileColumns);
  constexpr int kMostBytes = kTileStages * (128 + kTileColumns) * kStageBytes;
  Check(cudaFuncSetAttribute(TileKernel<Method>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             kMostBytes),
        "reserving shared memory");
  TileKernel<Method>
      <<<tiling.count, 2 * rows, kTileStages*(rows + kTileColumns) * kStageBytes, stream>>>(job,
                                                                                            tiling);
  Check(cudaGetLastError(), "launching the emulation");
}

// What the methods share that leave the whole sum to one of the card's instructions.
struct NativeMethod {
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
