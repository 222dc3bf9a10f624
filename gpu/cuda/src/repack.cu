#include "launch.h"

namespace fpemu::cuda {
namespace {

constexpr int kThreads = 256;

__device__ __noinline__ int64_t DigitsOffset(const Axis& axis, int64_t index) {
  return axis.Offset(index);
}

__device__ int64_t OffsetOf(const Axis& axis, int64_t index) {
  return axis.rank == 1 ? index * axis.modes[0].stride : DigitsOffset(axis, index);
}

// A thread writes 16 bytes. Neighbouring threads follow the direction in which the source is dense.
template <int ItemBytes>
__global__ void RepackKernel(const __grid_constant__ Region from, uint4* to, int64_t units,
                             bool down_columns) {
  const int64_t index = blockIdx.x * int64_t{kThreads} + threadIdx.x;
  const int64_t batch = index / (units * from.rows);
  if (batch >= from.batches) return;
  const int64_t within = index % (units * from.rows);
  const int64_t row = down_columns ? within % from.rows : within / units;
  const int64_t unit = down_columns ? within / from.rows : within % units;
  const uint8_t* source = from.At(batch, row, 0);
  constexpr int kItems = 16 / ItemBytes;
  unsigned __int128 bytes = 0;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int64_t column = unit * kItems + i;
    if (column >= from.columns) continue;
    const uint8_t* item = source + OffsetOf(from.placement.column, column) * ItemBytes;
    const uint32_t code = ItemBytes == 1 ? item[0] : item[0] | item[1] << 8;
    bytes |= static_cast<unsigned __int128>(code) << (8 * ItemBytes * i);
  }
  to[(batch * from.rows + row) * units + unit] = std::bit_cast<uint4>(bytes);
}

}  // namespace

void Repack(const Region& from, uint8_t* to, int64_t pitch, cudaStream_t stream) {
  const int64_t units = pitch / 16;
  const bool down_columns = from.placement.row.Offset(1) < from.placement.column.Offset(1);
  const auto kernel = from.item_bytes == 1 ? RepackKernel<1> : RepackKernel<2>;
  kernel<<<Blocks(CeilDiv(units * from.rows * from.batches, kThreads)), kThreads, 0, stream>>>(
      from, reinterpret_cast<uint4*>(to), units, down_columns);
  Check(cudaGetLastError(), "repacking an operand");
}

}  // namespace fpemu::cuda
