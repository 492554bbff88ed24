// A dense product by bands, as planner/bands.h describes it.
#pragma once

#include "bindings/arguments.h"
#include "gemm/problem.h"

namespace humming {

// Returns false, having done nothing, if a kernel should run instead. `weight` tells the device.
bool gemm_by_bands(const GemmProblem& problem, int64_t plan, const Argument& weight);

}  // namespace humming
