// The pass over activations of quant/input.h, on the CPU.
#pragma once

#include <memory>

#include "common/parallel.h"
#include "quant/input.h"

namespace humming {

// Widened 4-bit results have no padding here: `padded_columns` must be `columns`.
void process_inputs_cpu(const InputPass& pass, ParallelFor parallel_for);

// Runs that pass into memory of its own. The arguments are those of InputPass.
class ProcessedInputs {
 public:
  ProcessedInputs(const InputFormat& format, FloatType dtype, const Activation& activation, int rows, int columns,
                  const Inputs& x, ParallelFor parallel_for);

  const Inputs& inputs() const { return inputs_; }  // marked `quantized` even if they are only normalized or rotated

 private:
  std::unique_ptr<char[]> data_;
  std::unique_ptr<float[]> scales_;
  Inputs inputs_;
};

}  // namespace humming
