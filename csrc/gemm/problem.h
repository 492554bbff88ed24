// One call of y = activation(x W^T + bias) + residual, as every back end receives it.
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

  // At most one of these two is set. A gated activation function takes adjacent rows, and leaves y with n / 2 columns.
  Activation activation;
  const uint16_t* residual;  // like y, or null. It may be y itself.
  int64_t residual_stride;

  bool is_fused() const { return residual || !activation.is_identity(); }
};

}  // namespace humming
