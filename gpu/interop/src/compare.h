#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace fpemu::cuda {

// Of two arrays with items of 2 or 4 bytes. Adds the number of those that differ to summary[0], and
// lowers summary[1] to the index of each.
cudaError_t LaunchCompare(const void* found, const void* expected, int64_t items, int item_bytes,
                          uint64_t* summary, cudaStream_t stream);

}  // namespace fpemu::cuda
