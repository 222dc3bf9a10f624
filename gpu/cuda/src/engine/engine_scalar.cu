// The engine's general path: the scalar definition itself, one output a thread.
#include <algorithm>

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

__global__ void __launch_bounds__(kThreads)
    SumKernel(const __grid_constant__ Datapath datapath, const __grid_constant__ Path path,
              const uint2* a, const uint2* b, int rows, int columns, int k,
              const Strided<const float> acc, const Tiling tiling, float* sums) {
  const Tile tile = tiling[blockIdx.x];
  const int m = tile.m + threadIdx.y;
  const int n = tile.n + threadIdx.x;
  if (m >= rows || n >= columns) return;
  const int64_t batch = tile.batch;
  sums[(batch * rows + m) * columns + n] =
      Dot(datapath, path, FactorRow{a + batch * k * rows + m, rows},
          FactorRow{b + batch * k * columns + n, columns}, k,
          acc.data != nullptr ? acc.data[acc.Offset(tile.batch, m, n)] : 0);
}

__global__ void FinishKernel(const float* sums, const float* sums2,
                             const __grid_constant__ Output out, const Tiling tiling) {
  const Tile tile = tiling[blockIdx.x];
  const int n = tile.n + threadIdx.x;
  if (n >= out.n) return;
  const int end = min(tile.m + tiling.size_m, out.m);
#pragma unroll 1
  for (int m = tile.m + threadIdx.y; m < end; m += blockDim.y) {
    const int64_t at = (int64_t{tile.batch} * out.m + m) * out.n + n;
    EpilogueInputs in = {sums[at], sums2[at]};
    const auto read = [&](const Strided<const float>& from, float& value) {
      if (from.data != nullptr) value = from.data[from.Offset(tile.batch, m, n)];
    };
    read(out.alpha1, in.alpha1);
    read(out.alpha2, in.alpha2);
    read(out.alpha, in.alpha);
    read(out.bias, in.bias);
    const uint32_t code = Finish(out.epilogue, in);
    const int64_t offset = out.codes.Offset(tile.batch, m, n);
    if (out.item_bytes == 2) {
      static_cast<uint16_t*>(out.codes.data)[offset] = code;
    } else {
      static_cast<uint32_t*>(out.codes.data)[offset] = code;
    }
  }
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

// At most `widest` wide, and otherwise as wide as the output.
dim3 ThreadsFor(const Output& out, int widest) {
  const unsigned width = std::min(out.n, widest);
  return {width, kThreads / width};
}

}  // namespace

void ScalarSums(const Datapath& datapath, const Path& path, const RawOperand& a,
                const RawOperand& b, int k, const Strided<const float>& acc, const Output& shape,
                float* sums, Scratch& scratch) {
  const uint2* a_factors = ReadFactors(datapath.a, a, shape.batches, k, scratch);
  const uint2* b_factors = ReadFactors(datapath.b, b, shape.batches, k, scratch);
  const dim3 threads = ThreadsFor(shape, 32);
  const Tiling tiling(shape, threads.y, threads.x);
  SumKernel<<<tiling.count, threads, 0, scratch.stream()>>>(datapath, path, a_factors, b_factors,
                                                            shape.m, shape.n, k, acc, tiling, sums);
  Check(cudaGetLastError(), "launching the emulation");
}

void FinishSums(const float* sums, const float* sums2, const Output& out, cudaStream_t stream) {
  const dim3 threads = ThreadsFor(out, kThreads);
  const Tiling tiling(out, 8 * threads.y, threads.x);
  FinishKernel<<<tiling.count, threads, 0, stream>>>(sums, sums2, out, tiling);
  Check(cudaGetLastError(), "launching the epilogue");
}

}  // namespace fpemu::cuda
