// Stands in for the driver's header: the tensor maps that are emulated, with the driver's limits.
#pragma once

#include "machine.h"

using cuuint32_t = uint32_t;
using cuuint64_t = uint64_t;

enum CUresult { CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_INVALID_CONTEXT };
enum { CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_INTERLEAVE_NONE };
enum { CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_SWIZZLE_128B };
enum { CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE };

inline CUresult cuTensorMapEncodeTiled(CUtensorMap* map, int, int rank, void* data, const cuuint64_t* sizes,
                                       const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t* steps, int,
                                       int swizzle, int, int) {
  *map = {static_cast<char*>(data), {1, 1, 1, 1}, {}, {1, 1, 1, 1}, swizzle == CU_TENSOR_MAP_SWIZZLE_128B};
  bool legal = rank <= 4 && reinterpret_cast<uintptr_t>(data) % 16 == 0 && box[0] == sizes[0] && box[0] % 4 == 0;
  for (int i = 0; legal && i < rank; ++i) {
    legal &= sizes[i] > 0 && sizes[i] <= 1ull << 32 && box[i] > 0 && box[i] <= 256 && steps[i] == 1;
    map->sizes[i] = sizes[i];
    map->box[i] = box[i];
    if (i > 0) {
      map->strides[i - 1] = strides[i - 1];
      legal &= strides[i - 1] % 16 == 0 && strides[i - 1] < 1ull << 40;
    }
  }
  legal &= !map->swizzled || box[0] == 32;
  return legal ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
