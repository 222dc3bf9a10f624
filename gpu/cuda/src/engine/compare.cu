// A kernel's output beside an emulated one, without either leaving the device.
#include "engine/jobs.h"

namespace fpemu::cuda {
namespace {

constexpr int kCompareThreads = 256;

// Calls visit(index, inside) for each of a thread's outputs in a chunk, and for all threads at
// once.
template <typename Visit>
__device__ void ForEachOutput(const Compared& compared, int chunk, Visit visit) {
#pragma unroll 4
  for (int i = threadIdx.x; i < kChunk; i += kCompareThreads) {
    const unsigned index = chunk * kChunk + i;
    visit(index, index < compared.out.size());
  }
}

__device__ uint32_t WrittenCode(const Output& out, unsigned index) {
  const unsigned line = index / out.n;
  const unsigned batch = out.batches == 1 ? 0 : line / out.m;
  const int64_t offset = out.codes.Offset(batch, line - batch * out.m, index % out.n);
  return out.item_bytes == 2 ? static_cast<const uint16_t*>(out.codes.data)[offset]
                             : static_cast<const uint32_t*>(out.codes.data)[offset];
}

// With the format as a constant, decoding and casting take a few instructions each.
__device__ Grade GradeAt(const Compared& compared, unsigned index, const FloatFormat& format) {
  const uint32_t code = WrittenCode(compared.out, index);
  const float exact = compared.emulated[index];
  return compared.out.epilogue.rounding == Rounding::kNearestEven
             ? Grade(format, Rounding::kNearestEven, code, exact)
             : Grade(format, Rounding::kTowardZero, code, exact);
}

// Every thread gets the result, which does not depend on the order in which threads run.
template <typename T, typename Join>
__device__ T OfBlock(T own, Join join) {
  __shared__ uint32_t words[kCompareThreads / 32][sizeof(T) / 4];
  using Words = std::array<uint32_t, sizeof(T) / 4>;
  for (int distance = 16; distance > 0; distance /= 2) {
    auto other = std::bit_cast<Words>(own);
#pragma unroll
    for (uint32_t& word : other) word = __shfl_down_sync(~0U, word, distance);
    own = join(own, std::bit_cast<T>(other));
  }
  __syncthreads();
  if (threadIdx.x % 32 == 0) memcpy(words[threadIdx.x / 32], &own, sizeof own);
  __syncthreads();
#pragma unroll 1
  for (int warp = 0; warp < kCompareThreads / 32; ++warp) {
    T other;
    memcpy(&other, words[warp], sizeof other);
    own = warp == 0 ? other : join(own, other);
  }
  return own;
}

template <int MantissaBits>
__global__ void __launch_bounds__(kCompareThreads)
    GradeKernel(const __grid_constant__ Compared compared, ChunkGrades* chunks, UlpCounts* ulps,
                uint32_t* inexact) {
  __shared__ unsigned counts[kUlpBuckets][2];  // away from zero, and toward it
  if (threadIdx.x < 2 * kUlpBuckets) counts[threadIdx.x / 2][threadIdx.x % 2] = 0;
  __syncthreads();
  constexpr FloatFormat kFormat = MantissaBits == 23 ? kF32 : MantissaBits == 10 ? kF16 : kBf16;
  ChunkGrades own;
  ForEachOutput(compared, blockIdx.x, [&](unsigned index, bool inside) {
    bool differs = false;
    if (inside) {
      const Grade grade = GradeAt(compared, index, kFormat);
      own.sums.Add(grade);
      differs = !grade.equal;
      if (differs) own.worst = fmax(own.worst, Badness(grade.got, grade.exact));
      if (grade.finite && grade.ulps != 0)
        atomicAdd(&counts[BucketOf(grade.ulps)][grade.toward_zero], 1);
    }
    const uint32_t word = __ballot_sync(~0U, differs);
    if (index % 32 == 0) inexact[index / 32] = word;
  });
  own = OfBlock(own, [](ChunkGrades x, const ChunkGrades& y) {
    x.sums.Add(y.sums);
    return ChunkGrades{x.sums, fmax(x.worst, y.worst)};
  });
  if (threadIdx.x == 0) chunks[blockIdx.x] = own;
  if (threadIdx.x >= kUlpBuckets) return;
  const auto add = [](int64_t& total, unsigned count) {
    if (count != 0) atomicAdd(reinterpret_cast<unsigned long long*>(&total), count);
  };
  add(ulps->all[threadIdx.x], counts[threadIdx.x][0] + counts[threadIdx.x][1]);
  add(ulps->toward_zero[threadIdx.x], counts[threadIdx.x][1]);
}

struct Suspect {
  double badness = -1;
  int64_t index = -1;

  // Of two equally bad outputs, the earlier is the worse.
  __device__ bool IsWorseThan(const Suspect& other) const {
    return badness > other.badness || (badness == other.badness && index < other.index);
  }
};

__global__ void __launch_bounds__(kCompareThreads)
    WorstKernel(const __grid_constant__ Compared compared,
                const __grid_constant__ std::array<int, kWorstKept> chunks, Survey::Output* worst) {
  __shared__ double badness[kChunk];
  const int chunk = chunks[blockIdx.x];
  ForEachOutput(compared, chunk, [&](unsigned index, bool inside) {
    badness[index % kChunk] = -1;
    if (!inside) return;
    const Grade grade = GradeAt(compared, index, compared.out.epilogue.output);
    if (!grade.equal) badness[index % kChunk] = Badness(grade.got, grade.exact);
  });
#pragma unroll 1
  for (int place = 0; place < kWorstKept; ++place) {
    Suspect found;
    const auto worse = [](const Suspect& x, const Suspect& y) { return y.IsWorseThan(x) ? y : x; };
    ForEachOutput(compared, chunk, [&](unsigned index, bool) {
      found = worse(found, {badness[index % kChunk], index});
    });
    found = OfBlock(found, worse);
    Survey::Output& output = worst[blockIdx.x * kWorstKept + place];
    if (found.index < 0) {
      if (threadIdx.x == 0) output = {};
    } else if (found.index % kCompareThreads == threadIdx.x) {
      output = {found.index, WrittenCode(compared.out, found.index),
                compared.emulated[found.index]};
      badness[found.index % kChunk] = -1;
    }
  }
}

template <int MantissaBits>
__global__ void __launch_bounds__(kCompareThreads)
    MissKernel(const __grid_constant__ Compared compared, ChunkMisses* chunks) {
  constexpr FloatFormat kFormat = MantissaBits == 23 ? kF32 : MantissaBits == 10 ? kF16 : kBf16;
  const auto join = [](const ChunkMisses& x, const ChunkMisses& y) {
    return ChunkMisses{x.count + y.count, min(x.first, y.first)};
  };
  ChunkMisses own;
  ForEachOutput(compared, blockIdx.x, [&](unsigned index, bool inside) {
    if (inside && !GradeAt(compared, index, kFormat).equal) own = join(own, {1, index});
  });
  own = OfBlock(own, join);
  if (threadIdx.x == 0) chunks[blockIdx.x] = own;
}

__global__ void GatherKernel(const Strand* strands) {
  const Strand& strand = strands[blockIdx.x];
  const int bytes = strand.item_bytes;
  for (int64_t i = threadIdx.x; i < strand.count; i += blockDim.x) {
    const uint8_t* item = strand.first + strand.columns.Offset(i) * bytes;
    for (int byte = 0; byte < bytes; ++byte) strand.to[i * bytes + byte] = item[byte];
  }
}

unsigned ChunksOf(const Compared& compared) { return Blocks(CeilDiv(compared.out.size(), kChunk)); }

}  // namespace

void GradeChunks(const Compared& compared, ChunkGrades* chunks, UlpCounts* ulps, uint32_t* inexact,
                 cudaStream_t stream) {
  const FloatFormat& format = compared.out.epilogue.output;
  const auto kernel = format == kF32   ? GradeKernel<23>
                      : format == kF16 ? GradeKernel<10>
                                       : GradeKernel<7>;
  kernel<<<ChunksOf(compared), kCompareThreads, 0, stream>>>(compared, chunks, ulps, inexact);
  Check(cudaGetLastError(), "comparing the outputs");
}

void FindWorst(const Compared& compared, const std::array<int, kWorstKept>& chunks, int count,
               Survey::Output* worst, cudaStream_t stream) {
  WorstKernel<<<count, kCompareThreads, 0, stream>>>(compared, chunks, worst);
  Check(cudaGetLastError(), "comparing the outputs");
}

void FindMisses(const Compared& compared, ChunkMisses* chunks, cudaStream_t stream) {
  const FloatFormat& format = compared.out.epilogue.output;
  const auto kernel = format == kF32   ? MissKernel<23>
                      : format == kF16 ? MissKernel<10>
                                       : MissKernel<7>;
  kernel<<<ChunksOf(compared), kCompareThreads, 0, stream>>>(compared, chunks);
  Check(cudaGetLastError(), "comparing the outputs");
}

void GatherStrands(const Strand* strands, int count, cudaStream_t stream) {
  GatherKernel<<<count, 1024, 0, stream>>>(strands);
  Check(cudaGetLastError(), "copying rows from the GPU");
}

}  // namespace fpemu::cuda
