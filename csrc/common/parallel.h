// The CPU back end owns no threads: its caller lends them.
#pragma once

#include <cstdint>
#include <functional>

namespace humming {

using RangeBody = std::function<void(int64_t begin, int64_t end)>;

// Covers [0, count) with calls of `body`, on ranges of about `grain` items or more.
using ParallelFor = void (*)(int64_t count, int64_t grain, const RangeBody& body);

}  // namespace humming
