// One call of y = x W^T + bias, as every back end receives it.
#pragma once

#include "quant/input.h"

namespace humming {

struct GemmProblem {
  PackedWeight weight;
  int m;             // at least 1
  Inputs x;          // [m, k]
  const void* bias;  // [n], or null. It is in Marlin's order if the weight is.
  void* y;           // [m, n], with adjacent columns; any alignment
  int64_t y_stride;
  bool y_is_float32;  // and so not rounded. Only the CPU back end takes this.
};

}  // namespace humming
