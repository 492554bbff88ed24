// The two small kernels that may run before and after a GEMM.
#pragma once

#include "common/pair.cuh"
#include "gemm/params.h"

namespace humming {

constexpr int kPassThreads = 256;

struct StagingParams {
  const uint16_t* x;
  int64_t x_stride;
  const int32_t* order;  // or null
  uint16_t* staged;
  int m, k, columns;
};

// Copies activations that the GEMM cannot load as they are: unaligned, ragged, or wanted in another column order.
__global__ void __launch_bounds__(kPassThreads) stage_activations(const StagingParams p) {
  ptx::start_next_kernel();
  ptx::wait_for_previous_kernel();
  const int first = 2 * (blockIdx.x * kPassThreads + threadIdx.x);
  if (first >= p.columns) return;
  const uint32_t low = p.order ? __ldcg(p.order + first) : first,
                 high = p.order ? __ldcg(p.order + first + 1) : first + 1;
#pragma unroll 4
  for (int64_t token = blockIdx.y; token < p.m; token += gridDim.y) {
    const auto value = [&](uint32_t column) -> uint32_t {
      return column < p.k ? __ldca(p.x + token * p.x_stride + column) : 0;
    };
    *reinterpret_cast<uint32_t*>(p.staged + token * p.columns + first) = value(low) | value(high) << 16;
  }
}

// Finishes a split on a GPU without clusters.
template <FloatType kType>
__global__ void __launch_bounds__(kPassThreads) add_partial_sums(const GemmParams p) {
  if constexpr (ptx::kHasType<kType>) {
    const int row = blockIdx.x * kPassThreads + threadIdx.x;
    if (row >= p.n) return;
    const float bias = p.bias ? ptx::Pair<kType>::widen(p.bias[row]) : 0;
    for (int64_t token = blockIdx.y; token < p.m; token += gridDim.y) {
      float sum = 0;
      for (int64_t part = 0; part < p.split; ++part) {
        sum += p.partial_sums[(part * p.m + token) * (p.row_blocks * kBlockRows) + row];
      }
      p.y[token * p.y_stride + row] = ptx::Pair<kType>::round(sum + bias, 0);
    }
  }
}

}  // namespace humming
