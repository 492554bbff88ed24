// Stands in for the driver's header: the one kind of tensor map that is emulated, with the driver's limits.
#pragma once

#include "machine.h"

using cuuint32_t = uint32_t;
using cuuint64_t = uint64_t;

enum CUresult { CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_INVALID_CONTEXT };
enum { CU_TENSOR_MAP_DATA_TYPE_UINT16, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B };
enum { CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE };

inline CUresult cuTensorMapEncodeTiled(CUtensorMap* map, int, int rank, void* data, const cuuint64_t* sizes,
                                       const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t* steps, int,
                                       int, int, int) {
  bool legal = rank == 3 && reinterpret_cast<uintptr_t>(data) % 16 == 0 && box[0] == 64 && sizes[0] == 64;
  for (int i = 0; i < 3; ++i) {
    legal &= sizes[i] > 0 && sizes[i] <= 1ull << 32 && box[i] > 0 && box[i] <= 256 && steps[i] == 1;
    if (i < 2) legal &= strides[i] % 16 == 0 && strides[i] < 1ull << 40;
  }
  *map = {static_cast<char*>(data), {sizes[0], sizes[1], sizes[2]}, {strides[0], strides[1]}, {box[0], box[1], box[2]}};
  return legal ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
