// The planner's estimate of a launch's time. It only has to rank launches of the same product.
#pragma once

#include "gemm/plan.h"

namespace humming {

// In microseconds. Loads overlap with arithmetic, and memory with everything.
struct Cost {
  float memory;      // reading the weights from DRAM
  float loads;       // bringing weights and activations from L2 into the busiest SM
  float arithmetic;  // decoding and multiplying there
  float epilogue;    // adding up a split, and storing
  float start;       // launching and filling the rings

  float total_us() const;
};

Cost estimate_cost(const Launch& launch, const GemmShape& shape, const DeviceProfile& device);

}  // namespace humming
