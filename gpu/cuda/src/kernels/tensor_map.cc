#include "kernels/tensor_map.h"

#include <cudaTypedefs.h>

namespace fpemu::cuda {

CUtensorMap MapOf(const Dense& matrix, int batches, int rows, int columns, int box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    Check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "looking up the copy engine");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const bool broadcast = matrix.batch_stride == 0;
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(rows),
                              cuuint64_t(broadcast ? 1 : batches)};
  const cuuint64_t strides[] = {cuuint64_t(matrix.row_stride),
                                cuuint64_t(broadcast ? matrix.row_stride : matrix.batch_stride)};
  const cuuint32_t box[] = {kDepth, cuuint32_t(box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<void*>(matrix.data), sizes,
             strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  Check(static_cast<cudaError_t>(status), "describing an operand to the copy engine");
  return map;
}

}  // namespace fpemu::cuda
