// The route for GPUs whose best tensor core instructions no kernel here uses: a weight is decoded one band of rows at a
// time, and torch multiplies each band.
#pragma once

#include <optional>

#include "planner/plan.h"

namespace humming {

struct Bands {
  int rows;    // of a band: whole row blocks
  int tokens;  // whose fp32 sums with a band are held at once
};

// A quick test that every call can afford. If it fails, plan_bands() has no bands either.
bool may_use_bands(int m, int64_t plan);

// Nothing if a kernel should run instead. `arch` is a DeviceProfile's, or 0 for the CPU. Throws std::invalid_argument
// if the request forces bands and cannot have them.
std::optional<Bands> plan_bands(const GemmShape& shape, int arch, const Plan& request);

}  // namespace humming
