// One call of y = x W^T + bias, as every back end receives it.
#pragma once

#include "quant/layout.h"

namespace humming {

struct GemmProblem {
  PackedWeight weight;
  int m;             // at least 1
  const void* x;     // [m, k] of format.dtype, with adjacent columns; any alignment
  int64_t x_stride;  // in elements, 0 or more
  const void* bias;  // [n], or null
  void* y;           // [m, n], with adjacent columns; any alignment
  int64_t y_stride;
};

}  // namespace humming
