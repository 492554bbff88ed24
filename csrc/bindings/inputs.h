// The activations of an operator, with their scales and zero point.
#pragma once

#include "bindings/arguments.h"
#include "quant/input.h"

namespace humming {

// x is [..., columns], of the format's 16-bit type or already of its 8-bit type. Or it is rows of 4-bit codes.
class InputArguments {
 public:
  InputArguments(const Argument& x, const std::optional<Tensor>& scale, const std::optional<Tensor>& zero_point,
                 const Format& format, int64_t columns, const Argument& on_device_of);

  // For a back end, if there are rows. Copies what it could not read in place.
  Inputs resolve(Temporaries& temporaries) const;

  Argument x;
  std::optional<Argument> scale, zero_point;
  int64_t rows;
  bool quantized;

 private:
  Inputs in_place(Temporaries& temporaries) const;
  Inputs widened(const Inputs& codes, Temporaries& temporaries) const;

  InputFormat format_;
  FloatType dtype_;
  int columns_;
  bool has_row_scales_;
};

// `function` is an ActivationKind and `gating` a Gating.
Activation checked_activation(int64_t function, int64_t gating, double limit, double alpha, double beta);

}  // namespace humming
