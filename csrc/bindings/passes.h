// Runs a job of passes, such as those of quant/packing.h, on the device of a tensor.
#pragma once

#include "bindings/arguments.h"
#include "quant/packing.h"

namespace humming {

template <class Job>
void run_job(const Job& job, const Argument& on_device_of) {
  if (!on_device_of.device.is_cuda()) return run_on_cpu(job, parallel_for);
  const CudaScope scope(on_device_of);
  if constexpr (kWithCuda) run_on_cuda(job, scope.stream());
}

}  // namespace humming
