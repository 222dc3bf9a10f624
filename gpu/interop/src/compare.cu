#include "compare.h"

namespace fpemu::cuda {
namespace {

using Counter = unsigned long long;  // as the atomics spell it

template <typename Item>
__global__ void Compare(const void* found, const void* expected, int64_t items, Counter* summary) {
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < items; i += stride) {
    if (static_cast<const Item*>(found)[i] == static_cast<const Item*>(expected)[i]) continue;
    atomicAdd(summary, 1);
    atomicMin(summary + 1, static_cast<Counter>(i));
  }
}

}  // namespace

cudaError_t LaunchCompare(const void* found, const void* expected, int64_t items, int item_bytes,
                          uint64_t* summary, cudaStream_t stream) {
  const auto kernel = item_bytes == 2 ? Compare<uint16_t> : Compare<uint32_t>;
  kernel<<<1024, 256, 0, stream>>>(found, expected, items, reinterpret_cast<Counter*>(summary));
  return cudaGetLastError();
}

}  // namespace fpemu::cuda
