// What a tensor-core instruction multiplies. Each takes 32 bytes of k, a *fragment*, from 16 rows a warp.
#pragma once

#include <cstdint>

namespace humming {

// Weights by activations. Sums are int32 for kInt8, and fp32 otherwise. The first two are as in FloatType.
enum class Operands : uint8_t { kFloat16, kBfloat16, kInt8, kE4m3, kE4m3ByE5m2, kE5m2ByE4m3, kE5m2 };

constexpr int kFragmentBytes = 32;

}  // namespace humming
