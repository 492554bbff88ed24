// Compares a device's result with the CPU back end's.
#pragma once

#include "bench/cases.h"

namespace humming::bench {

// Stages a batch of `m` tokens, and runs its first job. Throws std::runtime_error, naming an element, if that is wrong.
Staged stage_and_check(const Case& source, Device& device, int m, bool rotate);

}  // namespace humming::bench
