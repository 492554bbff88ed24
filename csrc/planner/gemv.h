// The planner's part for the GEMV kernel, which has a grid and pipelines of its own kind.
#pragma once

#include "planner/plan.h"

namespace humming {

// Completes a launch that has its plan, config and threads. Returns false if the plan is not legal.
bool plan_gemv(Launch& launch, const GemmShape& shape, const DeviceProfile& device, const Plan& request);

}  // namespace humming
