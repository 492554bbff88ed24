// What the dense and the expert launchers share: from a shape to its kernel, and that kernel's operands.
#pragma once

#include "gemm/plan.h"
#include "quant/prepare.h"

namespace humming {

struct PreparedLaunch : Launch {
  const void* kernel;

  Grid grid(int blocks) const { return {dim3(blocks, grid_y), threads, shared_bytes, cluster}; }
};

// The result holds until this thread's next call.
const PreparedLaunch& cached_launch(const GemmShape& shape, int64_t plan, int device);

void set_operands(GemmParams& p, const PackedWeight& weight, const PreparedInputs& x, const void* bias, void* y,
                  int64_t y_stride);

}  // namespace humming
