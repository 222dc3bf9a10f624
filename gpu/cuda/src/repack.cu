#include "launch.h"

namespace fpemu::cuda {
namespace {

constexpr int kThreads = 256;

// A thread writes 16 bytes. Neighbouring threads follow the direction in which the source is dense.
__global__ void RepackKernel(const __grid_constant__ Region from, uint4* to, int64_t units,
                             bool down_columns) {
  const int64_t index = blockIdx.x * int64_t{kThreads} + threadIdx.x;
  const int64_t batch = index / (units * from.rows);
  if (batch >= from.batches) return;
  const int64_t within = index % (units * from.rows);
  const int64_t row = down_columns ? within % from.rows : within / units;
  const int64_t unit = down_columns ? within / from.rows : within % units;
  const uint8_t* source = from.At(batch, row, 0);
  const int items = 16 / from.item_bytes;
  unsigned __int128 bytes = 0;
  for (int i = 0; i < items && unit * items + i < from.columns; ++i) {
    const uint8_t* item = source + from.placement.column.Offset(unit * items + i) * from.item_bytes;
    const uint32_t code = from.item_bytes == 1 ? item[0] : item[0] | item[1] << 8;
    bytes |= static_cast<unsigned __int128>(code) << (8 * from.item_bytes * i);
  }
  to[(batch * from.rows + row) * units + unit] = std::bit_cast<uint4>(bytes);
}

}  // namespace

void Repack(const Region& from, uint8_t* to, int64_t pitch, cudaStream_t stream) {
  const int64_t units = pitch / 16;
  const bool down_columns = from.placement.row.Offset(1) < from.placement.column.Offset(1);
  RepackKernel<<<Blocks(CeilDiv(units * from.rows * from.batches, kThreads)), kThreads, 0,
                 stream>>>(from, reinterpret_cast<uint4*>(to), units, down_columns);
  Check(cudaGetLastError(), "repacking an operand");
}

}  // namespace fpemu::cuda
