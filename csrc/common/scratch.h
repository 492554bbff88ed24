// Temporary device memory, which a CUDA entry point asks its caller for.
#pragma once

#include <cstddef>
#include <functional>

namespace humming {

// Returns device memory, 256-byte aligned, that stays valid for the work which the call puts on its stream.
using AllocateScratch = std::function<void*(size_t bytes)>;

}  // namespace humming
