// The engine's general path: the scalar definition itself, one output a thread.
#include <algorithm>

#include "engine/jobs.h"
#include "fpemu/emu/dot.h"
#include "tiles.cuh"

namespace fpemu::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 32;  // the elements that one thread reads

// Factors lie with K slowest, so that neighbouring threads read neighbours.
struct FactorRow {
  const uint2* first;
  int64_t stride;

  __device__ Unpacked operator[](int64_t k) const {
    return std::bit_cast<Unpacked>(__ldg(first + k * stride));
  }
};

__device__ uint32_t LoadCode(const Region& region, int batch, int row, int column) {
  const uint8_t* item = region.At(batch, row, column);
  uint32_t code = 0;
  for (int i = 0; i < region.item_bytes; ++i) code |= uint32_t{item[i]} << (8 * i);
  return code;
}

__global__ void ReadKernel(const __grid_constant__ Reading reading,
                           const __grid_constant__ RawOperand from, int batches, int k,
                           Unpacked* factors) {
  const int rows = from.codes.rows;
  const int64_t index = blockIdx.x * int64_t{kThreads} + threadIdx.x;
  const int row = index % rows;
  const int first = index / rows % CeilDiv(k, kRun) * kRun;
  const int64_t batch = index / rows / CeilDiv(k, kRun);
  if (batch >= batches) return;
  const BlockFormat& format = reading.format;
  const int pair = format.elements_per_item() - 1;
#pragma unroll 1
  for (int i = first; i < min(first + kRun, k); ++i) {
    const uint32_t code = LoadCode(from.codes, batch, row, i >> pair) >> (4 * (i & pair));
    const uint32_t scale =
        format.scaled() ? LoadCode(from.scales, batch, row, i / format.block) : 0;
    factors[(batch * k + i) * rows + row] = ReadFactor(reading, code, scale);
  }
}

__device__ __noinline__ float DotOf(const Datapath& datapath, const Path& path, FactorRow a,
                                    FactorRow b, int k, float acc) {
  return Dot(datapath, path, a, b, k, acc);
}

__global__ void __launch_bounds__(kThreads)
    SumKernel(const __grid_constant__ SumsJob job, const __grid_constant__ Path within,
              const __grid_constant__ Path across, const uint2* a, const uint2* b,
              const Tiling tiling) {
  const Tile tile = tiling[blockIdx.x];
  const int m = tile.m + threadIdx.y;
  const int n = tile.n + threadIdx.x;
  if (m >= job.m || n >= job.n) return;
  const int64_t batch = tile.batch;
  float& sum = job.sums[(batch * job.m + m) * job.n + n];
  if (job.only_unproven && __float_as_uint(sum) != kUnproven) return;
  const auto dot = [&](int64_t first, int64_t count, float acc) {
    return DotOf(job.datapath, within, {a + (batch * job.k + first) * job.m + m, job.m},
                 {b + (batch * job.k + first) * job.n + n, job.n}, count, acc);
  };
  const float acc = job.acc.data != nullptr ? job.acc.data[job.acc.Offset(tile.batch, m, n)] : 0;
  if (job.promotion.block == 0) {
    sum = Canonical(dot(0, job.k, acc));
    return;
  }
  const int64_t length = job.promotion.Length(job.path);
  sum = Canonical(Promotion::Sum(across, length, job.k, acc, 1, [&](float total, int64_t first) {
    return job.promotion.Add(total, dot(first, min(length, job.k - first), 0),
                             job.FloatScale(0, tile.batch, m, first),
                             job.FloatScale(1, tile.batch, n, first));
  }));
}

const uint2* ReadFactors(const Reading& reading, const RawOperand& from, int batches, int k,
                         Scratch& scratch) {
  const int64_t rows = int64_t{batches} * from.codes.rows;
  Unpacked* factors = scratch.Take<Unpacked>(rows * k);
  ReadKernel<<<Blocks(CeilDiv(rows * CeilDiv(k, kRun), kThreads)), kThreads, 0, scratch.stream()>>>(
      reading, from, batches, k, factors);
  Check(cudaGetLastError(), "reading an operand");
  return reinterpret_cast<const uint2*>(factors);
}

}  // namespace

void ScalarSums(const SumsJob& job, const RawOperand& a, const RawOperand& b, Scratch& scratch) {
  const uint2* a_factors = ReadFactors(job.datapath.a, a, job.batches, job.k, scratch);
  const uint2* b_factors = ReadFactors(job.datapath.b, b, job.batches, job.k, scratch);
  const unsigned width = std::min(job.n, 32);
  const dim3 threads = {width, kThreads / width};
  const Tiling tiling({job.batches, job.m, job.n}, threads.y, threads.x);
  const Path within = job.promotion.block == 0 ? job.path : Promotion::Within(job.path);
  SumKernel<<<tiling.count, threads, 0, scratch.stream()>>>(
      job, within, job.promotion.Across(job.path), a_factors, b_factors, tiling);
  Check(cudaGetLastError(), "launching the emulation");
}

}  // namespace fpemu::cuda
